"""Acting in a session does what was meant, and does it once."""

import asyncio

import pytest
from playwright.async_api import expect

from tests.inspector.support import Wire, answers, button, composer, say
from tests.support.waiting import until
from turnstream import Agent, tool
from turnstream.testing import Call, Hold, ModelError, ScriptedModel

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]

LONG = 9007199254740993


@pytest.fixture
def refunded():
    return []


@pytest.fixture
def refund(refunded):
    @tool(approval=True)
    def refund(order: int, note: str = "") -> None:
        refunded.append(order)

    return refund


async def centre(locator):
    box = await locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


async def test_a_write_whose_reply_is_lost_takes_effect_once(site):
    await site.serve("One.", "Two.", "Three.")
    session = await site.api.create()
    async with Wire.to(site) as wire:
        page = await site.open(session, through=wire)
        wire.losing, wire.limit = b"/prompt ", 1
        await say(page, "The browser sends this again by itself.")
        await expect(page.locator(".settled")).to_have_count(1)
        assert wire.lost == 1

        wire.limit = float("inf")
        await composer(page).fill("No reply comes.")
        await composer(page).press("Enter")
        await expect(composer(page)).to_have_value("")  # The log shows that it has arrived.
        wire.losing = None
        assert len(await site.logged(session, "input_accepted")) == 2
        await say(page, "No reply comes.")  # Typed anew, it is a new input.
        await expect(page.locator(".settled")).to_have_count(3)

        wire.losing = b"/fork "
        await button(page, "Fork").click()
        await expect(page.get_by_role("alert")).to_contain_text("does not answer")
        wire.losing = None
        await button(page, "Fork").click()
        await expect(page.locator(".note")).to_contain_text("Forked from")
        assert len((await site.api.request("list", {"parent": session}))["sessions"]) == 1
        await page.close()


async def test_a_send_is_pending_until_the_log_has_it_and_is_not_sent_twice_meanwhile(site):
    await site.serve(["Working", Hold()])
    session = await site.api.create()
    await site.api.call(session, "prompt", message="Plan it.")
    await site.context.route("**/events?*", lambda _: None)  # The stream never opens.
    async with Wire.to(site) as wire:
        page = await site.open(session, through=wire)
        wire.losing = b"/prompt "
        await composer(page).fill("By train.")
        await button(page, "Steer").click()
        await expect(page.locator(".sends")).to_contain_text("By train.No reply came")
        wire.losing = None
        await page.reload()

        for key in "x", "Backspace":
            await composer(page).press(key)
        await button(page, "Follow up").click()

        await expect(composer(page)).to_have_value("")
        await expect(page.locator(".sends")).to_have_count(0)
        assert len(await site.logged(session, "input_accepted")) == 2
        await page.close()


async def test_a_lost_create_is_repeated_only_from_its_own_dialog(site):
    await site.serve()
    async with Wire.to(site) as wire:
        page = await site.open(through=wire)
        for gives_up, amount in (False, 1), (True, 3):
            await button(page, "New session").click()
            wire.losing = b"POST /v1/sessions "
            await button(page, "Create").click()
            await expect(page.get_by_role("dialog")).to_contain_text("does not answer")
            wire.losing = None
            if gives_up:
                await button(page, "Cancel").click()
                await button(page, "New session").click()
            await button(page, "Create").click()
            await expect(page.get_by_role("dialog")).to_be_hidden()
            assert len((await site.api.request("list", {}))["sessions"]) == amount
        await page.close()


async def test_a_slow_double_click_forks_once_and_refusals_do_not_prolong_the_pause(site):
    await site.serve()
    page = await site.open(await site.api.create())
    await expect(button(page, "Fork")).to_be_enabled()
    spot = await centre(button(page, "Fork"))
    await page.mouse.click(*spot)
    await expect(page.locator(".note")).to_contain_text("Forked from")

    await page.mouse.click(*spot)
    await expect(page.get_by_role("alert")).to_contain_text("moved under the pointer")
    assert len((await site.api.request("list", {}))["sessions"]) == 2

    async def is_taken():
        await page.mouse.click(*spot)
        return len((await site.api.request("list", {}))["sessions"]) > 2

    await until(is_taken)


async def test_an_edit_outlives_its_input_and_a_dropped_input_can_still_be_read(site):
    await site.serve("Done.", "Done.")
    session = await site.api.create()
    taken, dropped = [await site.api.call(session, "follow_up", message=text) for text in ("Taken.", "Dropped.")]
    page = await site.open(session)
    await button(page, "Edit").first.press("Enter")
    await page.get_by_label("Queued text").fill("Mine.")

    await site.api.call(session, "clear_queue", inputIds=[dropped["inputId"]])
    await site.api.call(session, "run_input", inputId=taken["inputId"], wait=True)

    await expect(page.locator(".note")).to_have_text("Dropped from the queueDropped.")
    await expect(page.locator(".queues")).to_contain_text("your edit was not saved")
    await expect(page.get_by_label("Queued text")).to_be_focused()
    await button(page, "Use as a new message").click()
    await expect(composer(page)).to_have_value("Mine.")
    await expect(page.locator(".queues")).to_have_count(0)


async def test_no_press_reaches_a_call_that_it_was_not_aimed_at(site, refund, refunded):
    await site.serve([Call("refund", order=order) for order in (7, 8, 9)], "Done.", tools=[refund])
    session = await site.api.create()
    page = await site.open(session)
    await say(page, "Refund them.")
    await expect(page.locator(".approval")).to_have_count(3)
    await page.reload()
    lowest = page.locator(".card").last
    await expect(lowest).to_contain_text('"order": 9')
    spot = await centre(button(lowest, "Approve"))
    await page.mouse.move(*spot)

    approvals = {one["args"]["order"]: one["approvalId"] for one in await site.logged(session, "approval_requested")}
    await site.api.call(session, "approve", approvalId=approvals[9], allow=False)
    await expect(lowest).to_contain_text("No longer waiting")
    assert await centre(button(lowest, "Approve")) == spot
    await page.mouse.click(*spot)

    await expect(lowest).to_contain_text('"order": 8')  # In time it does slide under the pointer.
    assert await centre(button(lowest, "Approve")) == spot
    await page.mouse.click(spot[0] + 1, spot[1])
    await expect(page.get_by_role("alert")).to_contain_text("moved under the pointer")
    assert len(await site.logged(session, "approval_resolved")) == 1

    await page.mouse.move(0, 0)
    await page.mouse.click(*spot)
    await expect(lowest).to_contain_text("Approved")
    await asyncio.sleep(0.7)  # Too long for the browser to take the two for a double click.
    await page.mouse.click(*spot)
    await page.locator(".approval").get_by_label("Reason").fill("Paid already.")
    await button(page.locator(".approval"), "Deny").press("Enter")

    await expect(answers(page)).to_have_text(["Done."])
    await expect(page.locator(".verdict")).to_contain_text(["denied by inspector", "approved by inspector", "denied"])
    assert refunded == [8]
    assert (await site.logged(session, "approval_resolved"))[-1]["reason"] == "Paid already."


async def test_a_second_tap_does_not_drop_the_input_that_takes_the_place_of_the_first(site, browser):
    await site.serve()
    session = await site.api.create()
    for text in "Keep this.", "Drop this.":
        await site.api.call(session, "follow_up", message=text)
    async with await browser.new_context(has_touch=True, viewport={"width": 375, "height": 700}) as phone:
        page = await phone.new_page()
        await page.add_init_script("performance.now = () => 0")  # However slow this machine is, the taps are close.
        await page.goto(f"http://{site.address}/#session={session}")
        await expect(page.locator(".queues li")).to_have_count(2)
        spot = await centre(button(page, "Drop").last)

        await page.touchscreen.tap(*spot)
        await expect(page.locator(".queues li")).to_have_count(1)
        await page.touchscreen.tap(*spot)

        await expect(page.get_by_role("alert")).to_contain_text("moved under the pointer")
    assert (await site.api.call(session, "get_state"))["followUp"] == ["Keep this."]


async def test_the_approver_sees_and_edits_exactly_what_the_tool_gets(site, refund, refunded):
    await site.serve(Call("refund", order=LONG, note="a\u202eb"), "Done.", tools=[refund])
    page = await site.open(await site.api.create())
    await say(page, "Refund it.")
    card = page.locator(".approval")

    await expect(card.locator("pre")).to_have_text(f'{{ "order": {LONG}, "note": "a\\u202eb" }}')
    await expect(page.locator(".call summary")).to_contain_text(str(LONG))
    await button(card, "Edit").click()
    editor = card.get_by_label("Arguments")
    await expect(editor).to_be_focused()
    text = await editor.input_value()
    for wrong, complaint in (text[:-1], "not JSON"), ("[]", "JSON object"), ('{"order": "x"}', "order"):
        await editor.fill(wrong)
        await button(card, "Approve").click()
        await expect(page.get_by_role("alert")).to_contain_text(complaint)
    await editor.fill(text.replace(str(LONG), str(LONG + 2)))
    await page.reload()
    await button(card, "Approve").click()

    await expect(answers(page)).to_have_text(["Done."])
    await expect(page.locator(".call summary")).to_contain_text(f'{LONG + 2},"note":"a\\u202eb"}}edited')
    assert refunded == [LONG + 2]


async def test_each_session_keeps_a_draft_of_its_own(site):
    await site.serve("Noted.")
    first, _ = await site.api.create(name="First"), await site.api.create(name="Second")
    page = await site.open(first)
    await composer(page).fill("For the first.")

    await page.get_by_role("link", name="Second").click()
    await expect(page.locator("#heading h1")).to_have_text("Second")
    await expect(composer(page)).to_have_value("")
    await say(page, "For the second.")
    await page.reload()
    await expect(composer(page)).to_have_value("")
    await page.go_back()
    await expect(composer(page)).to_have_value("For the first.")


async def test_what_an_abort_leaves_queued_is_announced_and_can_be_run_edited_or_dropped(site):
    await site.serve(["Working", Hold()], "Booked.")
    page = await site.open(await site.api.create())
    await say(page, "Plan it.")
    await expect(answers(page)).to_have_text(["Working"])
    await say(page, "By plane.", "Steer")
    await say(page, "Then book it.", "Follow up")
    await say(page, "And pay.", "Follow up")
    await button(page, "Abort").click()
    rows = page.locator(".queues li")

    await expect(rows.locator("small")).to_contain_text(["Goes with the next prompt", *["Runs once the next"] * 2])
    await expect(page.locator("#hint")).to_have_text("3 queued inputs will follow this prompt")
    spot = await centre(button(rows.last, "Drop"))
    await page.mouse.click(*spot)
    await expect(rows).to_have_count(2)
    await page.mouse.click(*spot)
    await expect(page.get_by_role("alert")).to_contain_text("moved under the pointer")
    await button(rows.first, "Edit").click()
    await page.get_by_label("Queued text").fill("By train.")
    await button(page, "Save").click()
    await expect(rows.first).to_contain_text("By train.Goes")
    await button(rows.last, "Run").click()

    await expect(answers(page)).to_have_text(["Working", "Booked."])
    await expect(page.locator(".bubble")).to_have_text(["Plan it.", "Then book it.", "By train."])
    assert [message.text for message in site.model.requests[-1].messages[-2:]] == ["Then book it.", "By train."]


async def test_a_lost_reply_does_not_swallow_a_later_retry_or_fork(site):
    await site.serve(ModelError("final", "First."), ModelError("final", "Second."), "Done.")
    session = await site.api.create()
    await site.api.call(session, "prompt", message="Go.", wait=True)
    async with Wire.to(site) as wire:
        page = await site.open(session, through=wire)
        for wire.losing, name in (b"/fork ", "Fork"), (b"/retry ", "Retry"):
            await button(page, name).click()
            await expect(page.get_by_role("alert")).to_contain_text("does not answer")
        wire.losing = None
        await expect(page.locator(".failure")).to_contain_text("Second.")

        await button(page, "Retry").press("Enter")
        await expect(answers(page)).to_have_text(["Done."])
        await button(page, "Fork").click()

        await expect(page.locator(".note").last).to_contain_text("Forked from")
        await expect(answers(page)).to_have_text(["Done."])
        await page.close()


async def test_a_press_for_follow_up_does_not_reach_abort_when_a_question_moves_it_there(site):
    hold = Hold()
    await site.serve(["Working", hold, Call("ask_user", question="When?")], ask_user=True)
    page = await site.open(await site.api.create())
    await say(page, "Plan it.")
    await expect(button(page, "Follow up")).to_be_visible()
    spot = await centre(button(page, "Follow up"))
    await page.mouse.move(*spot)

    hold.release()
    await expect(button(page, "Follow up")).to_be_hidden()
    await page.mouse.click(*spot)

    await expect(page.get_by_role("alert")).to_contain_text("moved under the pointer")
    await expect(page.locator(".question")).to_be_visible()


@pytest.mark.parametrize(("background", "offer"), [(False, "Answer the question"), (True, "Send a prompt")])
async def test_the_composer_offers_to_answer_only_a_question_that_its_message_would_answer(site, background, offer):
    asks = ScriptedModel(Call("ask_user", question="When?"))
    clerk = Agent(name="clerk", description="Books.", model=asks, ask_user=True)
    script = Call("clerk", task="Book it.", background=background), "Under way."
    await site.serve(*script, subagents=["clerk"], others=[clerk])
    session = await site.api.create()
    await site.api.call(session, "prompt", message="Go.", wait=background)
    page = await site.open(session)

    await expect(page.locator(".question")).to_contain_text("When?")
    await expect(composer(page)).to_have_attribute("placeholder", offer)


async def test_arguments_of_any_name_can_be_edited_and_hide_no_character(site):
    @tool(approval=True)
    def enter(constructor: str) -> str:
        return f"Entered {constructor}."

    await site.serve(Call("enter", constructor="a\u3164\U000e0100\x7f"), "Done.", tools=[enter])
    page = await site.open(await site.api.create())
    await say(page, "Enter it.")

    await expect(page.locator(".approval pre")).to_contain_text(r'"a\u3164\udb40\udd00\u007f"')
    await button(page, "Edit").click()
    await page.get_by_label("Arguments").fill('{"constructor": "Lotus"}')
    await button(page, "Approve").click()
    await expect(page.locator(".said")).to_have_text("Entered Lotus.")


async def test_a_queued_input_names_its_files_and_the_log_says_who_edited_it(site):
    await site.serve()
    session = await site.api.create()
    receipt = {"name": "receipt.txt", "mimeType": "text/plain", "data": "NDg="}
    await site.api.call(session, "follow_up", message="", files=[receipt])
    page = await site.open(session)
    gist = page.locator(".gist span")

    await expect(gist).to_have_text("receipt.txt")
    await button(page, "Edit").click()
    await page.get_by_label("Queued text").fill("Read this.")
    await button(page, "Save").click()

    await expect(gist).to_have_text("receipt.txt · Read this.")
    assert [event.get("actor") for event in await site.logged(session, "input_edited")] == ["inspector"]
