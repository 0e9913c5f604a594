import asyncio
import os
from pathlib import Path

import pytest

import turnstream
from turnstream.protocol.messages import TextContent, Usage, UserMessage, text_of
from turnstream.protocol.tools import ToolContext
from turnstream.providers import Draft, ModelRequest
from turnstream.testing import Call, Hold, ModelError, MovableClock, RecordingContext, ScriptedModel, Think


async def ask(model, text="hello", draft=None):
    draft = draft or Draft()
    message = UserMessage(timestamp=0, input_id="i", content=[TextContent(text=text)])
    await model.answer(ModelRequest(messages=[message], max_tokens=100), draft)
    draft._finish()
    return draft


async def test_a_script_answers_in_order_records_its_requests_and_says_when_it_runs_out():
    model = ScriptedModel([Think("hm"), Call("add", name=1), Call("add")], ModelError("transient", "busy"))
    model.add(["five", Usage(input=9, total_tokens=9)])

    first = await ask(model, "one")
    thought, call, other = first.content()
    assert (thought.thinking, call.name, call.arguments, first.stop_reason) == ("hm", "add", {"name": 1}, "toolUse")
    assert call.id != other.id
    assert first.usage.total_tokens > 0
    with pytest.raises(ModelError, match="busy"):
        await ask(model, "two")
    last = await ask(model, "three")
    assert (text_of(last.content()), last.usage.input) == ("five", 9)
    assert [request.messages[-1].text for request in model.requests] == ["one", "two", "three"]
    with pytest.raises(ModelError, match="no answer for request 4"):
        await ask(model)


async def test_an_answer_can_depend_on_the_request_and_repeat_for_ever():
    async def echo(request):
        return request.messages[-1].text

    model = ScriptedModel(lambda request: "first", then=echo, context_window=500)
    assert [text_of((await ask(model, text)).content()) for text in "abc"] == ["first", "b", "c"]
    assert model.context_window == 500


async def test_a_hold_stops_an_answer_half_way_until_released():
    hold, draft = Hold(), Draft()
    answering = asyncio.create_task(ask(ScriptedModel(["before ", hold, "after"]), draft=draft))
    await hold.reached()
    assert text_of(draft.content()) == "before "
    hold.release()
    assert text_of((await answering).content()) == "before after"


async def test_the_context_records_what_a_tool_and_its_nested_calls_do():
    async def inner(n: int, ctx: ToolContext):
        await ctx.append_entry("inner", ctx.idempotency_key)
        return n + 1

    async def outer(ctx: ToolContext):
        await ctx.progress("working")
        return [(await ctx.call("inner", n=1)).text, (await ctx.call("missing")).is_error]

    ctx = RecordingContext(tools=[inner])
    assert (await ctx.run(outer)).text == '["2",true]'
    assert [update.text for update in ctx.updates] == ["working"]
    assert ctx.calls == [("inner", {"n": 1}), ("missing", {})]
    assert ctx.entries == [("inner", "test-key/1")]


@pytest.mark.parametrize(("model", "options"), [(ScriptedModel(), {}), (None, {"clock": MovableClock()})])
async def test_a_test_leaves_the_users_data_folder_alone(model, options):
    async with turnstream.serve([turnstream.Agent(name="default", model=model)], **options) as client:
        await client.create_session()

    assert not Path(os.environ["XDG_DATA_HOME"]).exists()
