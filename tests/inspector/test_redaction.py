"""A page that is open when its session is redacted."""

import pytest
from playwright.async_api import expect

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
