"""How long the inspector takes to show things, with a session of 10,000 turns and among 100,000 sessions."""

import statistics
import tempfile
import time
from contextlib import asynccontextmanager

from playwright.async_api import async_playwright

from tests.benchmarks.seeding import seed
from tests.inspector.support import Site, find_browser
from tests.support.nats import NatsServer
from tests.support.stack import caller
from turnstream import Compaction
from turnstream.testing import ScriptedModel

TURNS = 10_000
SESSIONS = 100_000
TIMEOUT_MS = 300_000


@asynccontextmanager
async def site_in(folder):
    with NatsServer(folder) as server:
        async with async_playwright() as playwright, caller(server.url, "turnstream") as api:
            browser = await playwright.chromium.launch(executable_path=find_browser(), args=["--disable-gpu"])
            site = Site(await browser.new_context(viewport={"width": 1440, "height": 900}), api)
            site.context.set_default_timeout(TIMEOUT_MS)
            site.model = ScriptedModel(then="It is **done**. " + "More words. " * 20, context_window=8_000)
            async with site.services, site.context:
                await site.serve(compaction=Compaction(reserve_tokens=2_000, keep_recent_tokens=500))
                yield site


async def long_session(site):
    session = await site.api.create(key="long")
    for turn in range(1, TURNS + 1):
        await site.api.call(session, "prompt", message=f"Turn {turn}.", streamingBehavior="followUp", wait=True)
        site.model.requests.clear()
    return session


class Stopwatch:
    def __init__(self):
        self._seconds = {}

    async def time(self, what, action, *shown):
        """From the start of the action until all of these are visible."""
        began = time.perf_counter()
        await action
        for locator in shown:
            await locator.first.wait_for()
        self._seconds.setdefault(what, []).append(time.perf_counter() - began)

    def report(self):
        for what, seconds in self._seconds.items():
            print(f"{what}: median {statistics.median(seconds):.2f} s, worst {max(seconds):.2f} s", flush=True)


async def browse_long_session(site, session, watch):
    page = await site.context.new_page()
    finder, last = page.get_by_label("Filter, or go to a number"), page.get_by_text(f"Turn {TURNS}.", exact=True)
    await watch.time("open it", page.goto(f"http://{site.address}/#session={session}"), last, page.locator(".markdown"))
    to_top = page.get_by_role("listbox").evaluate("list => list.scrollTo(0, 0)")
    await watch.time("scroll to its first event", to_top, page.get_by_role("option", name="session_created"))
    for run in 20, TURNS // 2:
        await finder.fill(f"run {run}")
        await watch.time(f"go to run {run}", finder.press("Enter"), page.locator(".bubble", has_text=f"Turn {run}."))
    await page.get_by_role("link", name="Back to live").click()
    await page.reload()
    runs = page.get_by_role("radio", name="Runs").check()
    await watch.time("list all its runs", runs, page.get_by_text(f"{TURNS:,} runs", exact=True))
    await page.close()


async def browse_many_sessions(site, watch):
    page = await site.context.new_page()
    await watch.time("list the sessions", page.goto(f"http://{site.address}/"), page.locator("#sessions a"))
    for view, card in ("Inbox", ".question"), ("Failed", ".failure"):
        await watch.time(f"open {view}", page.locator("#views a", has_text=view).click(), page.locator(card).nth(29))
    found = page.locator("#sessions b").get_by_text("Order 12345", exact=True)
    await watch.time("search by a part of a key", page.get_by_label("Search", exact=True).fill("ER-12345"), found)
    await watch.time("open what was found", found.click(), page.locator(".settled"))
    await page.close()


async def main(rounds):
    with tempfile.TemporaryDirectory(prefix="turnstream-benchmark-") as folder:
        async with site_in(folder) as site:
            await seed(site.api.nc.connected_url.geturl(), range(SESSIONS))
            watch, session = Stopwatch(), await long_session(site)
            for _ in range(rounds):
                await browse_long_session(site, session, watch)
                await browse_many_sessions(site, watch)
            watch.report()
