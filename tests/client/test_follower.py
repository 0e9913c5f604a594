import asyncio
from contextlib import aclosing

import pytest

from tests.client.stand_in import SESSION, answer
from turnstream import CommandError, events


def delta(after, index, text=None, type="text_delta", at=0, **fields):
    step = {"type": type, "contentIndex": at, **fields} | ({"delta": text} if text else {})
    return {
        "type": "message_update",
        "sessionId": SESSION,
        "after": after,
        "index": index,
        "assistantMessageEvent": step,
    }


async def take(events, count):
    async with asyncio.timeout(10):
        return [await anext(events) for _ in range(count)]


@pytest.fixture
async def followed(api, client):
    """The untyped events after the first, which shows that the follower is listening."""
    api.commit()
    async with aclosing(client.follow(SESSION)) as events:
        await take(events, 1)
        yield events


@pytest.fixture
async def watched(api, client):
    """The typed events after the start of an answer, whose seq is 1."""
    api.commit("message_start", message=answer())
    async with aclosing((await client.open_session(SESSION)).watch()) as events:
        await take(events, 1)
        yield events


async def test_lost_repeated_and_reordered_announcements_come_once_and_in_order(api, followed):
    log = [api.commit() for _ in range(9)]

    await api.announce(log[1], log[0], log[1], log[7], log[3], log[8])

    assert await take(followed, 9) == log


async def test_an_event_that_nobody_announced_is_found(api, followed, short_silence):
    unannounced = api.commit()

    assert await take(followed, 1) == [unannounced]


async def test_a_delta_that_overtakes_its_start_comes_between_start_and_end(api, followed):
    start, end = api.commit("message_start"), api.commit("message_end")

    await api.announce(delta(2, 0), start, delta(2, 1), end)

    assert await take(followed, 4) == [start, delta(2, 0), delta(2, 1), end]


@pytest.mark.parametrize(
    ("update", "ending"),
    [
        ("message_update", "message_end"),
        ("tool_execution_update", "tool_execution_end"),
        ("tool_execution_update", "turn_end"),
        ("bash_execution_update", "bash_finished"),
    ],
)
async def test_an_update_passes_other_events_but_never_its_own_end(api, followed, update, ending):
    live = {"type": update, "after": 1, "toolCallId": "c1"}
    other = api.commit("tool_execution_end", toolCallId="c2")
    end, last = api.commit(ending, toolCallId="c1"), api.commit()

    await api.announce(other, live, end, live, last)

    assert await take(followed, 4) == [other, live, end, last]


async def test_stubs_are_made_whole_and_unknown_types_and_fields_are_kept(api, followed):
    large, novel = dict(api.commit("entry_appended", novel="x" * 200)), api.commit("from_the_future")
    api.log[1] = api.stub(large)

    await api.announce(api.log[1], novel)

    assert await take(followed, 2) == [large, novel]


async def test_what_is_not_an_event_is_passed_over(api, followed):
    for data in (b"", b"[1]", b'{"type": "turn_start"}', b'{"type": "turn_start", "seq": 99}'):
        await api.nc.publish(api.subjects.live(SESSION, "turn_start"), data)
    await api.announce(api.commit())

    assert await take(followed, 1) == api.log[1:]


async def test_a_reader_that_falls_behind_loses_deltas_and_no_logged_event(api, client, followed, monkeypatch):
    monkeypatch.setattr("turnstream.client.following.live.MAX_BUFFERED_EVENTS", 3)
    log = [api.commit() for _ in range(8)]

    await api.announce(delta(1, 0), *log)
    await client.request("get_state", {}, SESSION)  # Its reply comes behind them.

    assert await take(followed, 8) == log


async def test_following_ends_with_the_deletion_of_the_session(api, followed):
    deleted = {"type": "session_deleted", "sessionId": SESSION, "seq": 9}
    api.replies["get_events"] = [{"events": [deleted], "head": 9}]

    await api.announce(deleted)

    assert [event async for event in followed] == [deleted]


async def test_following_from_past_the_head_is_refused(api, client):
    with pytest.raises(CommandError, match="past the session's head"):
        await anext(client.follow(SESSION, after=5))


async def test_each_update_carries_the_answer_so_far(api, watched):
    steps = [
        {"type": "thinking_start"},
        {"type": "thinking_delta", "text": "Hm"},
        {"type": "thinking_end"},
        {"type": "text_start", "at": 1},
        {"text": "He", "at": 1},
        {"text": "llo", "at": 1},
        {"type": "toolcall_start", "at": 2, "id": "c1", "toolName": "add"},
        {"type": "toolcall_delta", "at": 2, "text": '{"a":'},
        {"type": "toolcall_delta", "at": 2, "text": "1}"},
        {"type": "toolcall_end", "at": 2},
    ]

    await api.announce(*[delta(1, index, **step) for index, step in enumerate(steps)])

    messages = [update.message for update in await take(watched, 10)]
    assert [message.text for message in messages[3:6]] == ["", "He", "Hello"]
    assert messages[-1].content[0].thinking == "Hm"
    assert [(call.id, call.name, call.arguments) for call in messages[-1].tool_calls] == [("c1", "add", {"a": 1})]


async def test_after_a_lost_delta_both_the_message_and_the_joined_deltas_are_right(api, watched):
    api.state["partial"] = answer("abcd", after=1, nextIndex=5)

    await api.announce(delta(1, 0, type="text_start"), delta(1, 1, "a"), delta(1, 3, "c"), delta(1, 4, "d"))
    await api.announce(delta(1, 5, "e"))

    updates = (await take(watched, 4))[1:]
    assert [update.message.text for update in updates] == ["a", "abcd", "abcde"]
    assert [update.assistant_message_event.delta for update in updates] == ["a", "bcd", "e"]


async def test_joining_in_the_middle_of_a_call_gives_its_whole_arguments(api, watched):
    call = {"type": "toolCall", "id": "c1", "name": "add", "arguments": {}}
    api.state["partial"] = answer(content=[call], after=1, nextIndex=2, openArguments='{"a":')

    await api.announce(delta(1, 2, "1}", "toolcall_delta"), delta(1, 3, type="toolcall_end"))

    assert (await take(watched, 2))[-1].message.tool_calls[0].arguments == {"a": 1}


@pytest.mark.parametrize("state", [{}, {"partial": answer("another answer", after=7, nextIndex=3)}])
async def test_updates_are_held_back_while_the_answer_so_far_is_unknown(api, watched, state):
    api.state = state

    await api.announce(delta(1, 2, "b"), delta(1, 3, "c"), api.commit("message_end", message=answer("abc")))

    assert [event.type for event in await take(watched, 1)] == ["message_end"]


async def test_newer_events_and_kinds_of_block_are_passed_on_and_the_text_goes_on(api, watched):
    live = {"type": "timer_tick", "sessionId": SESSION, "after": 2}
    steps = [{"type": "audio_start"}, {"type": "audio_delta", "text": "AA"}, {"type": "text_start", "at": 1}]
    steps += [{"type": "text_citation", "at": 1, "text": "[1]"}, {"text": "Hi", "at": 1}]

    await api.announce(api.commit("timer_set"), live, *[delta(1, index, **step) for index, step in enumerate(steps)])

    logged, tick, *updates = await take(watched, 7)
    assert isinstance(logged, events.UnknownEvent) and isinstance(tick, events.UnknownLiveEvent)
    assert [update.assistant_message_event.type for update in updates][::3] == ["audio_start", "text_citation"]
    assert ([block.type for block in updates[-1].message.content], updates[-1].message.text) == (
        ["audio", "text"],
        "Hi",
    )


@pytest.mark.parametrize(("new_events", "announced"), [(0, None), (1, 2), (2, 3), (5, 6), (5, None)])
async def test_a_follower_whose_log_goes_back_says_so_and_never_joins_two_histories(
    api, followed, short_silence, new_events, announced
):
    await api.announce(api.commit(), api.commit())
    await take(followed, 2)

    del api.log[1:]
    for _ in range(new_events):
        api.commit(time=2)
    if announced:
        await api.announce(api.log[announced - 1])

    with pytest.raises(CommandError, match="restore") as refusal:
        await take(followed, 1)
    assert refusal.value.code == "conflict"
