"""The example page, with the stock useChat, in real Chromium. The gateway is on another origin."""

import runpy
import shutil
import subprocess
from contextlib import AsyncExitStack

import pytest
from playwright.async_api import async_playwright, expect

from tests.gateway.support import SECRET, serving
from tests.inspector.conftest import BROWSERS, TIMEOUT_MS
from tests.support import npm
from tests.support.stack import ROOT, caller, replica
from turnstream import Agent
from turnstream.agents import Config
from turnstream.runtime import running
from turnstream.testing import Call, Hold, ScriptedModel

pytestmark = pytest.mark.slow

EXAMPLE = ROOT / "examples" / "chat"


@pytest.fixture
async def page():
    if not (path := next(filter(None, map(shutil.which, BROWSERS)), None)):
        pytest.skip(f"The chat page needs one of {', '.join(BROWSERS)} on PATH.")
    npm.install(EXAMPLE, "The packages of the chat page")
    subprocess.run(["npm", "run", "--silent", "build"], cwd=EXAMPLE, check=True, timeout=60)
    expect.set_options(timeout=TIMEOUT_MS)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])
        page, faults = await browser.new_page(), []
        page.on("pageerror", faults.append)
        yield page
    assert faults == []


async def test_send_reload_approve_outlive_a_gateway_and_stop(page, nats_url, namespace, monkeypatch):
    backend, model = runpy.run_path(str(EXAMPLE / "backend.py")), ScriptedModel()
    answers = page.locator("article.assistant")
    gateways, address, site_app = AsyncExitStack(), "127.0.0.1:0", None

    async def site(scope, receive, send):
        await site_app(scope, receive, send)

    async def say(text, *script):
        model.add(*script)
        await expect(page.get_by_role("button", name="Send")).to_be_enabled()
        await page.get_by_label("Message").fill(text)
        await page.get_by_role("button", name="Send").click()

    async def start_gateway():
        services = running(Config.of([]), bus.nc, namespace=namespace, only=["fanout"], http=address)
        return (await gateways.enter_async_context(services)).http

    async with (
        replica(nats_url, namespace, Agent(name="default", model=model, tools=[backend["refund"]])),
        caller(nats_url, namespace) as bus,
        serving(site) as origin,
        gateways,
    ):
        monkeypatch.setenv("TURNSTREAM_HTTP_TOKEN", SECRET)
        monkeypatch.setenv("TURNSTREAM_HTTP_ORIGINS", str(origin.base_url))
        address = await start_gateway()
        site_app = backend["application"](f"http://{address}")
        await page.goto(str(origin.base_url))

        await say("Hello.", ["Half ", hold := Hold(), "and whole."])
        await expect(answers).to_have_text(["Half"])
        await page.reload()
        await expect(page.get_by_role("button", name="Stop")).to_be_enabled()
        await expect(answers).to_have_text(["Half"])
        hold.release()
        await expect(page.locator("article")).to_have_text(["Hello.", "Half and whole."])

        await say("Refund it.", Call("refund", order=7), ["It is ", hold := Hold(), "done."])
        await expect(page.get_by_role("button", name="Approve")).to_be_visible()
        await page.reload()
        await page.get_by_role("button", name="Approve").click()
        await expect(answers.last).to_contain_text("It is")
        await gateways.aclose()
        hold.release()
        await expect(page.get_by_role("alert")).to_be_visible()
        await start_gateway()
        await expect(answers.last).to_have_text('refund {"order":7}: output-available It is done.')

        await say("Go on.", ["For ever ", Hold()])
        await expect(answers.last).to_have_text("For ever")
        await page.get_by_role("button", name="Stop").click()
        await expect(page.get_by_role("button", name="Send")).to_be_enabled()

        await expect(answers).to_have_count(3)
        await expect(page.get_by_role("alert")).to_have_count(0)
        [session] = (await bus.request("list", {}))["sessions"]
        outcomes = [e["outcome"] for e in await bus.events(session["sessionId"]) if e["type"] == "input_finished"]
        assert outcomes == ["completed", "completed", "aborted"]
