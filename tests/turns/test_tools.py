"""Tools, and the context that they are given."""

import asyncio
import threading

import pytest

from tests.support.desk import seen, text_of
from turnstream import ImageContent, TextContent, ToolContext, ToolResult, tool
from turnstream.testing import Call


def add(a: int, b: int) -> int:
    return a + b


async def test_the_calls_of_one_answer_run_at_once_even_if_they_block(desk):
    both = threading.Barrier(2, timeout=15)

    def meet(name: str) -> str:
        both.wait()
        return name

    session = await desk.start([Call("meet", name="Ann"), Call("meet", name="Bo")], tools=[meet])
    await session.run()

    assert seen(desk.model.requests[1])[-2:] == ["Ann", "Bo"]


async def test_each_way_that_a_call_fails_is_a_result_for_the_model(desk):
    def fail() -> str:
        raise ValueError("boom")

    @tool(timeout_s=0.05)
    async def hang() -> str:
        await asyncio.Event().wait()

    async def cancel_itself() -> str:
        raise asyncio.CancelledError

    def leave() -> str:
        raise SystemExit(1)

    made = [Call("fail"), Call("hang"), Call("add", a="x"), Call("nothing"), Call("cancel_itself"), Call("leave")]
    session = await desk.start(made, tools=[add, fail, hang, cancel_itself, leave])

    assert (await session.run())["outcome"] == "completed"
    results = desk.model.requests[1].messages[2:]
    assert [result.is_error for result in results] == [True] * 6
    for result, cause in zip(results, ("boom", "0.05 s", "a:", "The tools are: add"), strict=False):
        assert cause in result.text


async def test_a_result_may_hold_an_image_for_the_model_and_details_for_programs(desk):
    content = [TextContent(text="A chart."), ImageContent(data="iVBORw0KGgo=", mime_type="image/png")]

    def chart() -> ToolResult:
        return ToolResult(content=content, details={"rows": 3})

    session = await desk.start(Call("chart"), tools=[chart])
    await session.run()

    sent = desk.model.requests[1].messages[-1]
    assert (sent.content, sent.details) == (content, None)
    assert (await session.logged("tool_execution_end"))["result"]["details"] == {"rows": 3}


async def test_a_tool_reports_progress_calls_others_and_appends_entries(desk):
    async def outer(ctx: ToolContext):
        await ctx.progress("Adding.")
        await ctx.append_entry("note", ctx.metadata)
        missing, first, second = await asyncio.gather(
            ctx.call("nothing"), ctx.call("add", a=1, b=2), ctx.call("add", a=1, b=2)
        )
        assert missing.is_error and first == second
        return first

    await desk.start(Call("outer"), tools=[outer, add])
    session = await desk.session(metadata={"plan": "gold"})
    updates = await desk.listen("live.*.tool_execution_update")
    await session.run()

    assert [text_of(update["partialResult"]) for update in updates] == ["Adding."]
    assert (await session.logged("entry_appended"))["entry"]["data"] == {"plan": "gold"}
    parent, *nested = await session.events("tool_execution_start")
    assert [event["toolCallId"] for event in nested] == [f"{parent['toolCallId']}/{number}" for number in (1, 2, 3)]
    assert {event["parentToolCallId"] for event in nested} == {parent["toolCallId"]}
    assert seen(desk.model.requests[1]) == ["Go.", "", "3"]


async def test_every_call_has_an_idempotency_key_of_its_own_in_forks_too(desk):
    keys = []

    async def key(ctx: ToolContext) -> None:
        keys.append(ctx.idempotency_key)

    session = await desk.start(*[[Call("key"), Call("key")], "Done."] * 2, tools=[key])
    fork = await desk.fork(session)
    await session.run()
    await fork.run()

    assert len(set(keys)) == 4


@pytest.mark.parametrize("name", ["hang", "outer"])
async def test_an_abort_cancels_a_tool_mid_call_and_keeps_finished_results(desk, name):
    started, cancelled = asyncio.Event(), asyncio.Event()

    async def hang() -> None:
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    async def outer(ctx: ToolContext):
        return await ctx.call("hang")

    session = await desk.start([Call("add", a=1, b=2), Call(name)], tools=[add, hang, outer])
    await session.prompt(message="Go.")
    await started.wait()
    await session.logged("tool_execution_end")
    await session.abort(wait=True)
    assert cancelled.is_set()

    await session.run("Next.")
    assert seen(desk.model.requests[1])[2:] == ["3", "Aborted. The call did not finish.", "Next."]


async def test_a_context_kept_past_its_call_writes_nothing(desk):
    kept = []

    async def keep(ctx: ToolContext) -> None:
        kept.append(ctx)

    session = await desk.start(Call("keep"), tools=[keep])
    await session.run()
    await asyncio.gather(kept[0].append_entry("late", None), kept[0].call("keep"), return_exceptions=True)

    assert (await session.events())[-1]["type"] == "agent_settled"
