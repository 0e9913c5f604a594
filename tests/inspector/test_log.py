"""The timeline, a run's totals and its waterfall."""

import re

import pytest
from playwright.async_api import expect

from tests.inspector.support import answers, button, fact, say
from turnstream import Agent, Compaction, Retry, tool
from turnstream.protocol.messages import Usage
from turnstream.testing import Call, ModelError, ScriptedModel

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]

PRICE = {"input": 1_000, "output": 2_000}


def used(read, written):
    return Usage(input=read, output=written, total_tokens=read + written)


async def test_a_runs_total_is_the_logs_with_its_summaries_and_its_cost(site):
    def look() -> str:
        return "Seen. " * 300

    site.model = ScriptedModel(context_window=4_000, price=PRICE)
    script = [Call("look"), used(3_000, 7)], ["In brief.", used(1_000, 10)], ["Done.", used(3_100, 10)]
    compaction = Compaction(reserve_tokens=1_500, keep_recent_tokens=1)
    await site.serve(*script, ["Briefer.", used(500, 5)], tools=[look], compaction=compaction)
    session = await site.api.create()
    page = await site.open(session)
    await say(page, "Look. " * 300)

    await expect(page.locator(".settled")).to_contain_text(
        "7,632 tokens (7,600 in, 32 out; 1,515 for summaries) · cost 7.66"
    )
    await expect(fact(page, "Tokens")).to_have_text("7,632 (7,600 in, 32 out)")
    await expect(fact(page, "Cost")).to_have_text("7.66")
    assert (await site.api.call(session, "get_state"))["usage"]["totalTokens"] == 7_632


async def test_a_waterfall_has_the_queueing_the_model_the_tools_the_waits_and_the_retries(site):
    @tool(approval=True)
    def refund() -> None:
        pass

    script = ModelError("transient", "Overloaded."), Call("refund"), "Done."
    await site.serve(*script, tools=[refund], retry=Retry(base_delay_ms=300))
    session = await site.api.create()
    page = await site.open(session)
    await say(page, "Refund it.")
    await button(page, "Approve").click()
    await page.get_by_role("link", name="Waterfall").click()

    rows = page.locator(".waterfall li")
    steps = ["Queued", "scripted", "Retry 1", "scripted", "refund", "Approval", "scripted"]
    await expect(rows.locator(".preview")).to_have_text(steps)
    await expect(page.locator(".waterfall [data-failed]")).to_have_count(1)
    [asked], [answered] = (
        await site.logged(session, "approval_requested"),
        await site.logged(session, "approval_resolved"),
    )
    [began], [ended] = await site.logged(session, "input_accepted"), await site.logged(session, "agent_settled")
    bar, track = await rows.nth(5).locator("rect").bounding_box(), await rows.nth(5).locator("svg").bounding_box()
    share = (answered["time"] - asked["time"]) / (ended["time"] - began["time"])
    assert bar["width"] / track["width"] == pytest.approx(share, abs=0.02)
    await rows.nth(2).get_by_role("link").click()
    await expect(page.locator("#details")).to_contain_text('"type": "auto_retry_start"')


async def test_a_long_log_is_reached_anywhere_and_its_totals_do_not_depend_on_what_is_loaded(site):
    def many_calls(_):
        return [*[Call("missing")] * 700, used(100, 0)]

    await site.serve(*[[f"Answer {run}.", used(run, 0)] for run in range(1, 31)], compaction=Compaction(enabled=False))
    site.model.add(["First.", used(1_000, 0)], many_calls, many_calls, ["Last.", used(10, 0)])
    session = await site.api.create()
    large = await site.context.request.post(  # Above max_payload, so that a page of events has only a stub for it.
        f"http://{site.address}/v1/sessions/{session}/append_entry", data={"customType": "large", "data": "é" * 600_000}
    )
    assert large.ok
    for run in range(1, 31):
        await site.api.call(session, "prompt", message=f"Prompt {run}.", wait=True)
    await site.api.call(session, "follow_up", message="And then this.")
    await site.api.call(session, "prompt", message="A long run.")
    last = (await site.state_with(session, lambda state: state["status"] == "idle"))["seq"]
    assert last > 5_500
    page = await site.open(session)
    timeline, finder = page.get_by_role("listbox"), page.get_by_label("Filter, or go to a number")

    await expect(page.locator(".seq").last).to_have_text(str(last))
    await expect(page.locator(".settled")).to_contain_text(re.compile(r"completed · [\d.]+ \w+ · 1,210 tokens"))
    assert await timeline.get_by_role("option").count() < 40
    await timeline.evaluate("list => list.scrollTo(0, 0)")
    await expect(timeline.get_by_role("option").first).to_contain_text("session_created")
    await expect(timeline.get_by_role("option").nth(1)).to_have_text("2entry_appendedlarge")

    await finder.fill("run 20")
    await finder.press("Enter")
    await expect(answers(page).last).to_have_text("Answer 20.")
    await expect(timeline.get_by_role("option", selected=True)).to_have_text(
        re.compile(r"^20completedAnswer 20\. · \w+20$")
    )
    await expect(page.locator("#event-count")).to_have_text("31 runs")
    await page.keyboard.press("ArrowUp")
    await expect(page.locator("#details")).to_contain_text("19 tokens")

    await finder.fill("#5")
    await finder.press("Enter")
    await expect(page.locator(".bubble")).to_have_text(["Prompt 1."])
    await finder.fill("accepted")
    await expect(page.locator("#event-count")).to_have_text("32 events")
    await finder.fill("answer 7.")
    await expect(timeline.get_by_role("option")).to_contain_text(["message_endAnswer 7."])

    await page.get_by_role("link", name="Back to live").click()
    await expect(answers(page)).to_have_text(["Last."])
    while await page.locator(".bubble").count() < 32:
        drawn = await page.locator(".call, .bubble").count()
        await button(page, "Show earlier").click()
        await page.wait_for_function("drawn => document.querySelectorAll('.call, .bubble').length > drawn", arg=drawn)


async def test_a_wait_is_under_its_own_call_in_the_waterfall(site):
    @tool(approval=True)
    def refund() -> None:
        pass

    def look() -> None:
        pass

    await site.serve([Call("refund"), Call("look")], tools=[refund, look])
    page = await site.open(await site.api.create(), tab="run")
    await say(page, "Go.")

    await expect(page.locator(".waterfall .preview")).to_have_text(["Queued", "scripted", "refund", "Approval", "look"])


async def test_a_past_point_has_no_later_relatives_and_one_that_cannot_be_read_says_so(site):
    clerk = Agent(name="clerk", description="Pays.", model=ScriptedModel(["Paid.", used(2, 0)], price=PRICE))
    site.model = ScriptedModel(Call("clerk", task="Pay.", background=True), then=["Ok.", used(1, 0)], price=PRICE)
    await site.serve(subagents=["clerk"], others=[clerk])
    session = await site.api.create()
    await site.api.call(session, "prompt", message="Go.", wait=True)
    await site.state_with(session, lambda state: state["boundary"] and state["usage"]["input"] >= 4)
    await site.api.call(session, "rewind", seq=1, summarize=True, wait=True)
    await site.api.call(session, "fork")
    page = await site.open(session)
    await expect(fact(page, "Sub-agents")).to_contain_text("cost 0.002")
    await expect(page.locator(".note").last).to_contain_text(re.compile(r"Rewound to #1 · .* cost 0.001"))
    await expect(fact(page, "Forks")).to_be_visible()

    await page.goto(f"http://{site.address}/#session={session}&seq=1")
    await expect(page.locator("#banner")).to_contain_text("as it was at #1")
    await expect(fact(page, "Sub-agents").or_(fact(page, "Forks"))).to_have_count(0)

    await page.goto(f"http://{site.address}/#session={session}&seq=999")
    await expect(page.locator("#banner")).to_contain_text("#999 cannot be shown")
    await expect(page.locator("#reader")).to_be_hidden()
    await expect(fact(page, "Point")).to_have_count(0)


async def test_show_earlier_and_back_keep_the_place(site):
    await site.serve()
    history = [{"role": ("user", "assistant")[at % 2], "content": f"Line {at}."} for at in range(300)]
    session, _ = await site.api.create(messages=history), await site.api.create(name="Other")
    page = await site.open(session)
    line = page.get_by_label("Conversation", exact=True).get_by_text

    await button(page, "Show earlier").click()
    await expect(line("Line 60.")).to_be_attached()
    await expect(line("Line 180.")).to_be_in_viewport()

    await line("Line 100.").scroll_into_view_if_needed()
    await page.get_by_role("link", name="Other").click()
    await expect(page.locator("#heading h1")).to_have_text("Other")
    await page.go_back()
    await expect(line("Line 100.")).to_be_in_viewport()
