"""While the server is away, each pane says that it is stale. Afterwards each recovers by itself."""

import pytest
from playwright.async_api import expect

from tests.gateway.support import serving
from tests.inspector.support import Wire, answers, button, composer, fact
from turnstream.gateway import gateway

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]


def stale_panes(page):
    return page.get_by_role("status").filter(has_text="Stale since")


async def test_a_page_catches_up_after_a_restart_and_says_when_its_session_is_gone(site):
    await site.serve("Before.", "After.")
    session = await site.api.create()
    await site.api.call(session, "prompt", message="One.", wait=True)
    page, inbox = await site.open(session), await site.open(view="inbox")
    await expect(answers(page)).to_have_text(["Before."])
    await expect(page.locator("#sessions a")).to_have_count(1)
    await expect(inbox.locator("#desk")).to_contain_text("Nothing waits")

    await site.services.aclose()
    await expect(stale_panes(page)).to_have_count(3)
    await expect(stale_panes(inbox)).to_have_count(2)
    await expect(page.locator("#sessions a")).to_have_count(1)
    await composer(page).fill("Kept.")
    await button(page, "Send").click()
    await expect(page.get_by_role("alert")).to_contain_text("does not answer")
    await page.get_by_role("radio", name="Messages").check()

    await site.serve()
    await expect(stale_panes(page)).to_have_count(0)
    await expect(stale_panes(inbox)).to_have_count(0)
    await expect(page.locator("#details")).to_contain_text("Before.")
    await button(page, "Send").click()
    await expect(page.locator("article .text")).to_have_text(["One.", "Before.", "Kept.", "After."])

    await site.api.call(session, "delete")
    await expect(page.locator("#banner")).to_contain_text("deleted")
    await expect(page.locator("#composer")).to_be_hidden()


async def test_a_server_that_hangs_is_noticed_too(site):
    await site.serve("Meanwhile.")
    session = await site.api.create()
    async with Wire.to(site) as wire:
        page = await site.context.new_page()
        await page.add_init_script("{ const after = AbortSignal.timeout; AbortSignal.timeout = (ms) => after(ms / 4) }")
        await page.goto(f"http://{wire.address}/#session={session}")
        await expect(fact(page, "Status")).to_have_text("idle")

        wire.flowing.clear()
        await site.api.call(session, "prompt", message="Go.", wait=True)
        await expect(stale_panes(page)).to_have_count(3)
        wire.flowing.set()

        await expect(answers(page)).to_have_text(["Meanwhile."])
        await expect(stale_panes(page)).to_have_count(0)
        await page.close()


async def test_a_gateway_with_no_api_service_behind_it_gets_to_name_the_cause(site):
    async with gateway(site.api.nc, site.api.namespace, "127.0.0.1", 0) as app, serving(app) as http:
        site.address = http.base_url.netloc.decode()
        page = await site.open("lone-owl")

        await expect(page.locator("#main-pane .stale")).to_contain_text("No turnstream service answers")
        await page.close()
