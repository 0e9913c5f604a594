"""A page that is open when its session is redacted."""

import pytest
from playwright.async_api import expect

from tests.inspector.support import button
from turnstream.testing import Call

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]


async def test_an_open_page_drops_what_is_redacted_and_goes_on_following(site):
    await site.serve("Noted.", "Again.")
    session = await site.api.create()
    await site.api.call(session, "prompt", message="Card 4111.", wait=True)
    page = await site.open(session)
    await expect(page.locator("article .text")).to_have_text(["Card 4111.", "Noted."])

    await site.api.call(session, "redact", text="Card 4111", actor="dana")
    await site.api.call(session, "prompt", message="More.", wait=True)

    await expect(page.locator("article .text")).to_have_text(["[redacted].", "Noted.", "More.", "Again."])
    await expect(page.locator("body")).not_to_contain_text("Card 4111")


async def test_a_card_that_is_open_drops_what_is_redacted_in_the_session_and_the_inbox(site):
    await site.serve(Call("ask_user", question="Is it card 4111?"), ask_user=True)
    session = await site.api.create()
    await site.api.call(session, "prompt", message="Pay.")
    pages = await site.open(session), await site.open(view="inbox")
    for page in pages:
        await page.get_by_label("Your answer").fill("Yes")

    await site.api.call(session, "redact", text="card 4111", wait=True)

    for page in pages:
        await expect(page.locator(".card .text")).to_have_text("Is it [redacted]?")
        await expect(page.get_by_label("Your answer")).to_have_value("Yes")


async def test_a_request_that_is_on_show_is_closed_by_a_redaction(site):
    await site.serve("Noted.", record_requests=True)
    session = await site.api.create()
    await site.api.call(session, "prompt", message="Card 4111.", wait=True)
    page = await site.open(session)
    await button(page, "Request").click()
    await expect(page.get_by_role("dialog")).to_contain_text("Card 4111")

    await site.api.call(session, "redact", text="Card 4111", wait=True)

    await expect(page.get_by_role("dialog")).to_be_hidden()
    await expect(page.locator("body")).not_to_contain_text("Card 4111")
