"""The page in real Chromium, on real services. One browser, and so one event loop, serves a whole module."""

import shutil
from contextlib import AsyncExitStack

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect

from tests.support.stack import caller
from turnstream import Agent
from turnstream.agents import Config
from turnstream.runtime import running
from turnstream.testing import ScriptedModel

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
TIMEOUT_MS = 20_000


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    if not (path := next(filter(None, map(shutil.which, BROWSERS)), None)):
        pytest.skip(f"The inspector's tests need one of {', '.join(BROWSERS)} on PATH.")
    expect.set_options(timeout=TIMEOUT_MS)
    async with async_playwright() as playwright:
        yield await playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


class Site:
    def __init__(self, context, api):
        self.context, self.api = context, api
        self.model = ScriptedModel()
        self.services = AsyncExitStack()
        self.address = "127.0.0.1:0"
        self.faults = []
        context.set_default_timeout(TIMEOUT_MS)
        context.on("weberror", lambda error: self.faults.append(error.error.stack))
        context.on("console", lambda line: "Content Security Policy" in line.text and self.faults.append(line.text))

    async def serve(self, *answers, others=(), **settings):
        """Start the services, or start them again on the same port."""
        await self.services.aclose()
        self.model.add(*answers)
        config = Config.of([Agent(name="default", model=self.model, **settings), *others])
        services = running(config, self.api.nc, namespace=self.api.namespace, http=self.address)
        self.address = (await self.services.enter_async_context(services)).http

    async def open(self, session=None):
        page = await self.context.new_page()
        await page.goto(f"http://{self.address}/#session={session}" if session else f"http://{self.address}/")
        return page


@pytest_asyncio.fixture(loop_scope="module")
async def site(browser, nats_url, namespace):
    """Fails its test if a page throws, or breaks the content security policy."""
    async with caller(nats_url, namespace) as api:
        site = Site(await browser.new_context(), api)
        async with site.services, site.context:
            yield site
    assert site.faults == []
