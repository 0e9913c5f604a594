"""What a client makes of values that only a later version knows."""

import json
import pickle

import msgspec
import pytest

from tests.client.stand_in import SESSION, USAGE, answer, error
from turnstream import CommandError, RunFailed, events, messages
from turnstream.cli.output.terminal import Screen
from turnstream.cli.output.transcript import Transcript
from turnstream.protocol.events import typed_event

STAMP = {"sessionId": SESSION, "time": 1, "seq": 1}
AUDIO = {"type": "audio", "sampleRate": 8_000, "text": {"not": "prose"}}
NOTICE = {"role": "notice", "timestamp": 1, "content": "Not a list."}
HELLO = {"type": "text", "text": "Hello."}


@pytest.mark.parametrize(
    ("fields", "kind"),
    [
        ({"type": "timer_set", "dueAt": 5, "result": "ok", "args": [5, 6], "class": None}, events.UnknownEvent),
        ({"type": "agent_settled", "aborted": False, "outcome": "handed_over"}, events.AgentSettled),
        ({"type": "message_end", "message": NOTICE}, events.MessageEnd),
        ({"type": "turn_end", "message": answer(content=[AUDIO, HELLO]), "toolResults": [NOTICE]}, events.TurnEnd),
        ({"type": "agent_end", "messages": [answer(stopReason="paused")], "willRetry": False}, events.AgentEnd),
        ({"type": "entry_appended", "entry": {"type": "label"}}, events.UnknownEvent),
        ({"type": "agent_settled", "outcome": 5}, events.UnknownEvent),
    ],
)
def test_an_event_with_newer_values_encodes_and_pickles_as_it_came(fields, kind):
    event = typed_event(STAMP | fields)

    assert isinstance(event, kind) and (event.type, event.seq) == (fields["type"], 1)
    assert json.loads(msgspec.json.encode(event)) == event.raw == STAMP | fields
    assert pickle.loads(pickle.dumps(event)) == event


def test_a_newer_field_leaves_a_known_event_as_it_was_and_is_in_raw():
    event = typed_event(STAMP | {"type": "turn_start", "lane": 2})

    assert event == events.TurnStart(session_id=SESSION, time=1, seq=1)
    assert event.raw["lane"] == 2


def test_a_field_that_cannot_be_an_attribute_is_still_in_raw():
    fields = STAMP | {"type": "odd", "raw": 1, 'a "b"': 2, "__class__": 3, "session_id": 4}

    assert (typed_event(fields).raw, typed_event(fields).session_id) == (fields, SESSION)


async def test_replies_with_newer_values_are_read(api, client):
    api.state = {"status": "sleeping", "thinkingLevel": "deep", "moods": [1]}
    listed = {"sessionId": SESSION, "agent": "a", "head": 1, "closed": False, "archived": False}
    listed |= {"createdAt": 1, "updatedAt": 1, "status": "sleeping", "tenant": "acme"}
    api.replies["list"] = [{"sessions": [listed]}]
    api.replies["get_messages"] = [{"messages": [NOTICE, answer(content=[AUDIO, HELLO], cost=3)], "seq": 1}]
    api.replies["steer"] = [error("over_quota", "No more today.")]
    session = await client.open_session(SESSION)

    state = await session.get_state()
    assert (state.status, state.thinking_level, state.raw["moods"]) == ("sleeping", "deep", [1])
    assert [(info.status, info.raw) async for info in client.sessions()] == [("sleeping", listed)]
    notice, said = await session.messages()
    assert isinstance(notice, messages.UnknownMessage) and notice.role == "notice"
    assert (said.text, said.content[0].raw, said.raw["cost"]) == ("Hello.", AUDIO, 3)
    with pytest.raises(CommandError) as refusal:
        await session.steer("Hi.")
    assert refusal.value.code == "over_quota"


async def test_a_run_with_a_newer_outcome_fails_with_its_code(api, client):
    api.replies["prompt"] = [{"inputId": "i", "seq": 0, "disposition": "handed_over", "runId": "r"}]
    api.commit("input_finished", inputIds=["i"], outcome="expired", errorCode="too_late", usage=USAGE)
    api.commit("agent_settled", runId="r", aborted=False, outcome="expired")

    with pytest.raises(RunFailed, match="expired") as failure:
        await (await client.open_session(SESSION)).run("Hi.", request_id="again")
    assert failure.value.code == "too_late"


def test_the_transcript_names_what_it_does_not_know(capsys):
    transcript = Transcript(Screen())
    ended = {"type": "agent_end", "messages": [NOTICE, answer(content=[AUDIO, HELLO])], "willRetry": False}

    for message in typed_event(STAMP | ended).messages:
        transcript.show_message(message)
    transcript.show_event(typed_event(STAMP | {"type": "timer_set", "dueAt": 5}))

    notice, said, event = capsys.readouterr().out.splitlines()
    assert notice.startswith("[notice]") and "Not a list." in notice
    assert (said, event) == ("Hello. [audio]", "[timer_set dueAt=5]")
