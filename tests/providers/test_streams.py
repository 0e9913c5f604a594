"""What each dialect makes of a stream, well formed or not."""

import asyncio
import json

import pytest

from tests.providers.helpers import (
    ANTHROPIC,
    CHAT,
    RESPONSES,
    Watched,
    answer,
    body,
    call,
    chunk,
    request,
    result,
    user,
)
from tests.support.model_server import frame
from turnstream.protocol.messages import TextContent, ThinkingContent, Usage, text_of

CALLS = [{"id": "c1", "name": "add", "args": {"a": 1}}, {"id": "c2", "name": "add", "args": {"a": 2}}]
DONE = "data: [DONE]\n\n"
TEXT = {
    ANTHROPIC: lambda text: {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}},
    CHAT: lambda text: chunk(content=text),
    RESPONSES: lambda text: {"type": "response.output_text.delta", "output_index": 0, "delta": text},
}
END = {ANTHROPIC: {"type": "message_stop"}, CHAT: chunk("stop"), RESPONSES: {"type": "response.completed"}}


def piece(arguments=None, name=None, **fields):
    return chunk(tool_calls=[fields | {"function": {"name": name, "arguments": arguments}}])


def block(index, **start):
    return [
        {"type": "content_block_start", "index": index, "content_block": start},
        {"type": "content_block_stop", "index": index},
    ]


def stopped(reason):
    return [{"type": "message_delta", "delta": {"stop_reason": reason}}, END[ANTHROPIC]]


async def test_every_dialect_gives_the_same_updates_joined_by_network_read(caller, api):
    reply = {"thinking": "Let me see.", "text": "It is four.", "tool_calls": CALLS, "usage": {"input": 7, "output": 3}}
    draft = await caller.ask(api, reply)
    written = [("thinking", "Let me see."), ("text", "It is four."), ("toolcall", '{"a": 1}'), ("toolcall", '{"a": 2}')]
    assert draft.steps() == [
        step
        for index, (kind, text) in enumerate(written)
        for step in [(f"{kind}_start", index), (f"{kind}_delta", index, text), (f"{kind}_end", index)]
    ]
    assert len(draft.batches) == 1
    assert (draft.updates[6].id, draft.updates[6].tool_name) == ("c1", "add")
    assert draft.content()[1:] == [TextContent(text="It is four."), call("c1", a=1), call("c2", a=2)]
    assert (draft.stop_reason, draft.usage) == ("toolUse", Usage(input=7, output=3, total_tokens=10))


async def test_a_call_cut_off_by_the_output_limit_says_so(caller, api):
    draft = await caller.ask(api, {"tool_calls": [{"id": "c", "name": "add", "args": '{"a": 1'}], "stop": "length"})
    assert (draft.stop_reason, draft.content()[0].invalid_arguments) == ("length", '{"a": 1')


async def test_cancelling_keeps_the_text_so_far_ends_nothing_and_closes_the_connection(caller, server, api):
    draft = Watched()
    asking = asyncio.create_task(caller.ask(api, {"text": "First answer here.", "hold": "A"}, draft=draft))
    await draft.published.wait()
    asking.cancel()
    with pytest.raises(asyncio.CancelledError):
        await asking
    assert draft.steps() == [("text_start", 0), ("text_delta", 0, "First ")]
    assert draft.content() == [TextContent(text="First ")]
    await server.until(lambda: not server.open_connections)


async def test_content_is_in_step_with_the_updates_at_every_await(caller, api):
    draft = Watched()
    asking = asyncio.create_task(caller.ask(api, {"text": "a b c d e f", "delay": 0.001}, draft=draft))
    seen = set()
    while not asking.done():
        seen.add(text := text_of(draft.content()))
        assert text == "".join(update.delta or "" for update in draft.updates)
        await asyncio.sleep(0)
    assert len(seen) > 1


async def test_comments_pings_unknown_events_nulls_and_no_usage_are_tolerated(caller, api):
    noise = [
        ": keep-alive\r\n\r\n",
        "event: ping\ndata: ping\n\n",
        "data: null\n\ndata: keep-alive\n\n",
        {"type": "novelty", "delta": 7, "choices": 7},
        {"choices": [], "usage": None, "error": None},
        {"choices": [{"delta": None}]},
        chunk(content=None, tool_calls=None),
    ]
    raw = [*noise, frame(TEXT[api]("a\u2028")).replace(b"\n", b"\r\n"), *noise, TEXT[api]("b"), frame(END[api]).strip()]
    draft = await caller.ask(api, {"raw": raw})
    assert draft.content() == [TextContent(text="a\u2028b")]
    assert draft.usage.estimated and draft.usage.input > 0 and draft.usage.output == 2
    assert draft.updates[-1].type == "text_end"


async def test_characters_split_across_reads_and_frames_arrive_whole(caller, api):
    head, _, tail = frame(TEXT[api]("é")).partition(b"\xa9")
    broken = frame(TEXT[api]("?")).replace(b"?", b"\xff")
    raw = [head, b"\xa9" + tail, TEXT[api]("\ud83d"), TEXT[api]("\ude00"), broken, END[api]]
    assert text_of((await caller.ask(api, {"raw": raw, "delay": 0.001})).content()) == "é😀�"


async def test_an_answer_larger_than_the_read_ahead_arrives_whole(caller, api):
    draft = await caller.ask(api, {"raw": [*[TEXT[api]("x" * 50_000)] * 20, END[api]]})
    assert text_of(draft.content()) == "x" * 1_000_000


@pytest.mark.parametrize("ending", ["dropped", "closed", "garbled"])
async def test_a_stream_that_does_not_finish_its_answer_is_a_failed_attempt(caller, api, ending):
    more = {"garbled": ['data: {"choi\n\n', END[api]]}.get(ending, [])
    draft = Watched()
    reply = {"raw": [TEXT[api]("Half"), *more]} | ({"cut": 1} if ending == "dropped" else {})
    assert (await caller.fail(api, reply, draft=draft)).kind == "transient"
    assert draft.steps() == [("text_start", 0), ("text_delta", 0, "Half")]


async def test_a_whole_answer_stands_when_the_connection_then_drops_or_hangs(caller, api, monkeypatch):
    monkeypatch.setattr("turnstream.providers.http.calls.TRAILER_WAIT_S", 0.01)
    for fault in ({"cut": 1}, {"hold": "never"}):
        draft = await caller.ask(api, {"raw": [frame(TEXT[api]("Hi")) + frame(END[api])]} | fault)
        assert draft.steps() == [("text_start", 0), ("text_delta", 0, "Hi"), ("text_end", 0)]


async def test_keep_alives_do_not_hold_off_the_deadline(caller, api):
    error = await caller.fail(api, {"raw": [{"type": "ping"}] * 500, "delay": 0.01}, stall_timeout_s=0.1)
    assert error.kind == "transient"
    assert "stall_timeout_s" in str(error)


async def test_an_answer_may_take_longer_than_the_deadline_while_it_makes_progress(caller):
    draft = await caller.ask(CHAT, {"text": "word " * 60, "delay": 0.02}, stall_timeout_s=1)
    assert text_of(draft.content()) == "word " * 60


@pytest.mark.parametrize(
    ("api", "raw", "kind"),
    [
        (ANTHROPIC, [{"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}], "transient"),
        (ANTHROPIC, [{"type": "error", "error": {"type": "permission_error", "message": "No"}}], "final"),
        (ANTHROPIC, stopped("model_context_window_exceeded"), "overflow"),
        (ANTHROPIC, stopped("refusal"), "rejected"),
        (CHAT, [chunk("error")], "transient"),
        (CHAT, [chunk("abort")], "transient"),
        (CHAT, [chunk("insufficient_system_resource")], "transient"),
        (CHAT, [chunk("model_context_window_exceeded")], "overflow"),
        (CHAT, [chunk("content_filter")], "rejected"),
        (CHAT, [chunk("error") | {"error": {"code": 502, "message": "Upstream"}}], "transient"),
        (CHAT, [{"choices": [{"error": {"code": 403, "message": "Flagged"}}]}], "final"),
        (CHAT, ['error: {"code": 400, "message": "exceeds the available context size"}\n\n'], "overflow"),
        (RESPONSES, [{"type": "error", "code": "context_length_exceeded", "message": "x"}], "overflow"),
        (RESPONSES, [{"type": "error", "error": {"type": "insufficient_quota"}}], "final"),
        (RESPONSES, [{"type": "response.failed", "response": {"error": {"code": "server_error"}}}], "transient"),
        (RESPONSES, [{"type": "response.failed", "response": {"error": {"code": "invalid_image"}}}], "rejected"),
    ],
)
async def test_an_error_inside_a_stream_is_classified_like_any_other(caller, api, raw, kind):
    assert (await caller.fail(api, {"raw": [TEXT[api]("Half"), *raw, END[api]]})).kind == kind


ONE, TWO = '{"a": 1}', '{"a": 2}'


@pytest.mark.parametrize(
    ("pieces", "calls"),
    [
        ([piece(ONE, "add", id="x"), piece("", "sub", id="y"), piece(TWO)], [call("x", a=1), call("y", "sub", a=2)]),
        ([piece(ONE, "add", id="x", index=0), piece(TWO, "add", id="y", index=0)], [call("x", a=1), call("y", a=2)]),
        ([piece(ONE, "add", id=""), piece(TWO, "add", id="")], [call("", a=1), call("", a=2)]),
        ([piece(ONE, "add", id="x", index=0), piece(TWO, "add", id="x", index=1)], [call("x", a=1), call("x", a=2)]),
        ([piece('{"a"', "add", id="x", index=0), piece(": 1}", id="y", index=0)], [call("x", a=1)]),
        ([piece(part, "add", id="x", index=0) for part in ('{"a": ', "{}", "}", "")], [call("x", a={})]),
        ([piece(id="x", index=0), piece(ONE, "add", index=0)], [call("x", a=1)]),
        ([piece({"a": 1}, "add", id="x", index=0)], [call("x", a=1)]),
        (
            [piece('{"a"', "add", id="x", index=0), piece(TWO, "add", id="y", index=1), piece(": 1}", index=0)],
            [call("x", a=1), call("y", a=2)],
        ),
        (
            [piece('{"a"', "add", id="x", index=0), piece(TWO, "add", id="y", index=0), piece(":1}", id="x", index=0)],
            [call("x", a=1), call("y", a=2)],
        ),
        ([piece(ONE, "add", id=7, index=0)], [call("7", a=1)]),
    ],
)
async def test_chat_calls_are_told_apart_however_they_are_numbered(caller, pieces, calls):
    draft = await caller.ask(CHAT, {"raw": [*pieces, chunk("stop"), DONE]})
    assert (draft.content(), draft.stop_reason) == (calls, "toolUse")
    assert [step[:2] for step in draft.steps()] == [
        (f"toolcall_{step}", index) for index in range(len(calls)) for step in ("start", "delta", "end")
    ]
    assert [update.tool_name for update in draft.updates[::3]] == [made.name for made in calls]


async def test_a_finish_reason_does_not_make_a_call(caller):
    assert (await caller.ask(CHAT, {"raw": [chunk("tool_calls", content="Hi")]})).stop_reason == "stop"


@pytest.mark.parametrize(
    ("reason", "read_as"),
    [
        ("stop_sequence", "stop"),
        ("EOS", "stop"),
        ("MAX_TOKENS", "length"),
        ("pause_turn", "paused"),
        ("compaction", "paused"),
    ],
)
async def test_stop_reasons_that_end_the_call(caller, reason, read_as):
    assert (await caller.ask(ANTHROPIC, {"raw": [TEXT[ANTHROPIC]("Hi"), *stopped(reason)]})).stop_reason == read_as


@pytest.mark.parametrize(
    ("reason", "kind"),
    [
        ("schema_enforcement_failed", "transient"),
        ("server_timeout", "transient"),
        ("SAFETY", "rejected"),
        ("never_seen_before", "final"),
    ],
)
async def test_stop_reasons_that_fail_the_call(caller, reason, kind):
    error = await caller.fail(ANTHROPIC, {"raw": [TEXT[ANTHROPIC]("Hi"), *stopped(reason)]})
    assert (error.kind, reason.lower() in error.message) == (kind, True)


async def test_a_response_that_used_its_whole_allowance_was_cut_off_whatever_its_status(caller):
    reply = {"text": "Once upon", "usage": {"input": 5, "output": 16}}
    assert (await caller.ask(RESPONSES, reply, asked=request(max_tokens=16))).stop_reason == "length"


async def test_input_leaves_out_cached_tokens(caller, api):
    cached = {"cached_tokens": 30, "cache_write_tokens": 6}
    anthropic = {"input_tokens": 1, "cache_read_input_tokens": 30, "cache_creation_input_tokens": 6}
    responses = {"input_tokens": 37, "output_tokens": 5, "input_tokens_details": cached}
    raw = {
        ANTHROPIC: [
            {"type": "message_start", "message": {"usage": anthropic}},
            {"type": "message_delta", "usage": {"output_tokens": 5, "input_tokens": None}},
            END[ANTHROPIC],
        ],
        CHAT: [END[CHAT], {"usage": {"prompt_tokens": 37, "completion_tokens": 5, "prompt_tokens_details": cached}}],
        RESPONSES: [END[RESPONSES] | {"response": {"usage": responses}}],
    }
    draft = await caller.ask(api, {"raw": [*raw[api], {"usage": {}}], "delay": 0.001})
    assert draft.usage == Usage(input=1, output=5, cache_read=30, cache_write=6, total_tokens=42)


async def test_a_prompt_that_ollama_cut_silently_is_an_overflow(caller):
    def reply(prompt_tokens):
        return {"raw": [END[CHAT], {"system_fingerprint": "fp_ollama", "usage": {"prompt_tokens": prompt_tokens}}]}

    asked = request(user("word " * 10_000))
    assert (await caller.fail(CHAT, reply(4_096), asked=asked)).kind == "overflow"
    assert (await caller.ask(CHAT, reply(10_020), asked=asked)).usage.input == 10_020


def replayed(api, draft):
    return body(api, request(user("Hi"), answer(*draft.content()), result("c1", "1")))


async def test_anthropic_thinking_goes_back_unchanged_and_in_order(caller):
    sent = [
        {"type": "thinking", "thinking": "", "signature": "omitted"},
        {"type": "redacted_thinking", "data": "opaque"},
        {"type": "thinking", "thinking": "So.", "signature": "signed"},
        {"type": "tool_use", "id": "c1", "name": "add", "input": {"a": 1}},
    ]
    skipped = [{"type": "text", "text": ""}, {"type": "server_tool_use", "id": "s", "name": "search"}]
    raw = [part for index, start in enumerate(skipped + sent) for part in block(index, **start)]
    draft = await caller.ask(ANTHROPIC, {"raw": [*raw, *stopped("tool_use")]})
    assert replayed(ANTHROPIC, draft)["messages"][1]["content"] == sent


async def test_responses_reasoning_goes_back_as_it_was_when_done(caller):
    draft = await caller.ask(RESPONSES, {"thinking": "So.", "tool_calls": CALLS[:1]})
    assert replayed(RESPONSES, draft)["input"][1] == {
        "type": "reasoning",
        "id": "item_0",
        "summary": [{"type": "summary_text", "text": "So."}],
        "encrypted_content": "c2ln",
    }


async def test_responses_items_that_come_whole_are_read(caller):
    items = [
        {"type": "reasoning", "id": "r", "summary": []},
        {"type": "message", "id": "m", "content": [{"type": "refusal", "refusal": "No."}]},
        {"type": "function_call", "call_id": "c1", "name": "add", "arguments": ONE},
    ]
    raw = [{"type": "response.output_item.done", "item": item} for item in items]
    draft = await caller.ask(RESPONSES, {"raw": [*raw, END[RESPONSES]]})
    assert draft.content() == [ThinkingContent(thinking=""), TextContent(text="No."), call("c1", a=1)]


@pytest.mark.parametrize("name", ["reasoning_content", "reasoning"])
async def test_chat_reasoning_goes_back_with_its_calls_in_the_field_it_came_in(caller, name):
    raw = [chunk(**{name: "So"}), chunk(**{name: "."}), piece(ONE, "add", id="c1"), END[CHAT]]
    message = replayed(CHAT, await caller.ask(CHAT, {"raw": raw}))["messages"][1]
    assert {field: value for field, value in message.items() if "reasoning" in field} == {name: "So."}


async def test_chat_reasoning_details_go_back_whole(caller):
    text, secret = {"type": "reasoning.text", "index": 0}, {"type": "reasoning.encrypted", "data": "opaque"}
    raw = [
        chunk(reasoning="So", reasoning_details=[text | {"text": "So"}]),
        chunk(reasoning_details=[text | {"text": ".", "signature": "signed"}]),
        piece(ONE, "add", id="c1"),
        chunk("tool_calls", reasoning_details=[secret]),
    ]
    draft = await caller.ask(CHAT, {"raw": raw})
    assert draft.content()[0].thinking == "So."
    details = replayed(CHAT, draft)["messages"][1]["reasoning_details"]
    assert details == [text | {"text": "So.", "signature": "signed"}, secret]


async def test_a_gemini_thought_signature_goes_back_with_its_call(caller):
    extra = {"google": {"thought_signature": "signed"}}
    draft = await caller.ask(CHAT, {"raw": [piece(ONE, "add", id="c1", extra_content=extra), END[CHAT]]})
    [sent] = replayed(CHAT, draft)["messages"][1]["tool_calls"]
    assert (sent["extra_content"], json.loads(sent["function"]["arguments"])) == (extra, {"a": 1})


async def test_done_alone_ends_a_chat_answer_but_not_an_empty_one_or_another_dialects(caller):
    assert text_of((await caller.ask(CHAT, {"raw": [chunk(content="Whole."), DONE]})).content()) == "Whole."
    assert (await caller.fail(CHAT, {"raw": [DONE]})).kind == "transient"
    for api in (ANTHROPIC, RESPONSES):
        assert (await caller.fail(api, {"raw": [TEXT[api]("Half"), DONE]})).kind == "transient"


async def test_chat_content_may_be_a_list_of_parts(caller):
    parts = [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, {"type": "reference"}]
    frames = [chunk(content=parts), chunk(content=[{"type": "text", "text": "Hel"}]), chunk("stop", content="lo")]
    draft = await caller.ask(CHAT, {"raw": frames})
    assert draft.content() == [ThinkingContent(thinking="Hm."), TextContent(text="Hello")]


@pytest.mark.parametrize(("details", "counts"), [({}, (10, 502)), ({"audio_tokens": 500}, (510, 2))])
async def test_tokens_that_are_only_in_the_total_are_counted(caller, details, counts):
    usage = {"prompt_tokens": 10, "completion_tokens": 2, "total_tokens": 512, "prompt_tokens_details": details}
    draft = await caller.ask(CHAT, {"raw": [chunk("stop", content="Hi") | {"usage": usage}]})
    assert draft.usage == Usage(input=counts[0], output=counts[1], total_tokens=512)


async def test_null_arguments_are_no_arguments(caller, api):
    draft = await caller.ask(api, {"tool_calls": [{"id": "c", "name": "add", "args": "null"}]})
    assert draft.content() == [call("c")]


async def test_a_call_that_the_server_could_not_read_is_asked_for_again(caller):
    reply = {"raw": [chunk("function_call_filter: MALFORMED_FUNCTION_CALL")]}
    assert (await caller.fail(CHAT, reply)).kind == "transient"
