"""The page of `turnstream rehearse --html`."""

import pytest
from playwright.async_api import expect

from turnstream.cli.output.rehearsal_page import report_page
from turnstream.rehearsal.report import Change, Decision, RehearsalReport

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]


@pytest.mark.parametrize(("width", "side_by_side"), [(1280, True), (375, False)])
async def test_it_gives_the_outcome_first_and_long_answers_fit_the_screen(browser, width, side_by_side):
    before, after = Decision(calls=[], text="x" * 500), Decision(calls=[], text="A line.\n" * 200)
    change = Change(session_id="calm-otter-3f9a2c71be", seq=6, kind="text", before=before, after=after)
    page = await browser.new_page(viewport={"width": width, "height": 800})

    await page.set_content(report_page(RehearsalReport(answers=1, changed=[change]), "https://ops", judged=True))

    await expect(page.locator("p").first).to_have_text("Failed. A decision has changed.")
    old, new = [await one.bounding_box() for one in await page.locator("pre").all()]
    assert (old["y"] == new["y"], new["width"] > 300, new["height"] < 400) == (side_by_side, True, True)
    assert await page.evaluate("document.documentElement.scrollWidth") == width
