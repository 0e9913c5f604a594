import json

import msgspec
import pytest

from tests.support.desk import Session, refusal
from turnstream.protocol import limits
from turnstream.protocol.commands import SESSION_COMMANDS

IMAGE = {"type": "image", "data": "aGk=", "mimeType": "image/png"}
BAD = [
    ("prompt", b"{", "invalid_request", "JSON"),
    ("prompt", b"\xff\xfe\xfd", "invalid_request", "UTF-8"),
    ("prompt", b"[]", "invalid_request", "object"),
    ("prompt", b"", "invalid_request", "message"),
    ("prompt", {"message": 7}, "invalid_request", "message"),
    ("prompt", {"message": " \n"}, "invalid_request", "empty"),
    ("prompt", {"message": "Hi.", "colour": "red"}, "invalid_request", "colour"),
    ("prompt", {"message": "Hi.", "agent": "nobody"}, "unknown_agent", "default"),
    ("prompt", {"message": "Hi.", "agent": "a.>"}, "unknown_agent", "default"),
    ("prompt", {"message": "Hi.", "model": "nothing"}, "invalid_request", "scripted"),
    ("prompt", {"message": "Hi.", "thinkingLevel": "deep"}, "invalid_request", "thinkingLevel"),
    ("prompt", {"message": "Hi.", "streamingBehavior": "follow_up"}, "invalid_request", "followUp"),
    ("prompt", {"message": "Hi.", "images": [IMAGE | {"detail": "high"}]}, "invalid_request", "detail"),
    ("prompt", {"message": "Hi.", "agent": "default", "streamingBehavior": "steer"}, "invalid_request", "one run"),
    ("prompt", {"message": "Hi.", "images": [IMAGE | {"data": "!"}]}, "invalid_request", "base64"),
    ("prompt", {"message": "Hi.", "images": [IMAGE | {"mimeType": "image/tiff"}]}, "invalid_request", "image/png"),
    ("prompt", {"message": "Hi.", "images": [IMAGE] * (limits.MAX_IMAGES + 1)}, "too_large", "images"),
    ("prompt", {"message": "Hi.", "metadata": {"a": "x" * limits.MAX_METADATA_BYTES}}, "too_large", "metadata"),
    ("prompt", {"message": "Hi.", "expectedSeq": 9}, "conflict", "head is 1"),
    ("prompt", {"ref": "gone"}, "not_found", "blob"),
    ("prompt", {"ref": "a.>"}, "invalid_request", "ref"),
    ("steer", {"message": ""}, "invalid_request", "empty"),
    ("follow_up", {"message": "Hi.", "wait": True}, "invalid_request", "wait"),
    ("abort", {"queue": "drop"}, "invalid_request", "keep, clear, continue"),
    ("append_entry", b'{"customType": "a", "data": NaN}', "invalid_request", "NaN"),
    ("append_entry", b'{"customType": "a", "data": 1e999}', "invalid_request", "1e999"),
    ("append_entry", b'{"customType": "a", "data": %s}' % (b"[" * 99 + b"]" * 99), "too_large", "nests"),
    ("append_entry", b"[" * 100_000, "too_large", "nests"),
    ("set_session_name", {"name": "x" * (limits.MAX_NAME_CHARS + 1)}, "too_large", "name"),
    ("set_model", {"model": "nothing"}, "invalid_request", "scripted"),
    ("approve", {"approvalId": "none", "allow": True}, "not_found", "get_state"),
    ("bash", {"command": "ls"}, "forbidden", "shell = true"),
    ("bash", {"command": "ls\0"}, "invalid_request", "NUL"),
    ("rewind", {"seq": 9}, "invalid_request", "past the head"),
    ("rewind", {"seq": 0}, "not_a_boundary", "agent_settled"),
    ("fork", {"seq": 9}, "invalid_request", "past the head"),
    ("fork", {"seq": 0}, "not_a_boundary", "agent_settled"),
    ("get_messages", {"seq": 9}, "invalid_request", "past the head"),
    ("get_events", {"after": -1}, "invalid_request", "after"),
    ("get_events", {"after": 10**30}, "invalid_request", "after"),
    ("get_events", {"limit": 0}, "invalid_request", "limit"),
    ("get_blob", {"ref": "reply-a-1-0"}, "not_found", "blob"),
    ("put_blob", {"data": ""}, "invalid_request", "data"),
    ("put_blob", {"data": "aGk=", "ref": "a", "offset": limits.MAX_REQUEST_BYTES}, "too_large", "bytes"),
    ("execute_command", {"name": "nothing"}, "unknown_command", "nothing"),
    ("dance", {}, "unknown_command", "prompt"),
]


async def test_bad_input_is_refused_by_its_cause_and_changes_nothing(desk):
    session = await desk.start()

    for command, body, code, cause in BAD:
        error = await refusal(desk.request(f"{session.id}.{command}", body))
        assert error.startswith(code) and cause in error, (command, error)
    assert (await session.head(), desk.model.requests) == (1, [])


async def test_a_bad_create_or_list_is_refused_and_makes_no_session(desk):
    session = await desk.start()

    assert "a path that begins with /" in await refusal(session.read_file(path="a.txt"))
    assert "unknown_agent" in await refusal(desk.create(agent="nobody"))
    assert "sessionId" in await refusal(desk.create(sessionId="mine"))
    assert "too_large" in await refusal(desk.create(key="k" * 1_000))
    assert "cursor" in await refusal(desk.request("list", {"cursor": "what"}))
    assert "unknown_command" in await refusal(desk.request("prompt", {}))
    assert [one["sessionId"] for one in (await desk.request("list", b""))["sessions"]] == [session.id]


@pytest.mark.parametrize("session_id", ["no-such-session", "é" * 200])
async def test_every_command_says_that_an_unknown_session_is_not_found(desk, session_id):
    await desk.start()
    values = {"seq": 1, "allow": True, "level": "low", "data": "aGk=", "metadata": {}, "path": "/a", "score": 1}
    one_of = {"schedule": {"afterS": 1}, "write_file": {"data": "aGk="}, "redact": {"text": "a text"}}

    for name, kind in SESSION_COMMANDS.items():
        required = [field.encode_name for field in msgspec.structs.fields(kind) if field.required]
        body = {field: values.get(field, "x") for field in required}
        body |= one_of.get(name, {})
        assert (await refusal(getattr(Session(desk, session_id), name)(**body))).startswith("not_found"), name


async def test_a_refusal_has_the_error_headers_of_nats_micro_on_one_line(desk):
    session = await desk.start()

    reply = await desk.nc.request(f"{desk.namespace}.api.{session.id}.steer", json.dumps({"a\r\nB: c": 1}).encode())
    assert reply.headers.keys() == {"Nats-Service-Error", "Nats-Service-Error-Code"}
    assert reply.headers["Nats-Service-Error-Code"] == "400"


async def test_odd_text_and_numbers_are_stored_and_sent_as_valid_json(desk):
    session = await desk.start()
    await desk.request(f"{session.id}.prompt", b'\xef\xbb\xbf{"message": "a\\u0000b \\ud83d", "wait": true}\r\n')
    await session.append_entry(customType="big", data=[10**30, 1.5e300])

    assert desk.model.requests[0].messages[0].text == (await session.texts())[0] == "a\0b \ufffd"
    assert (await session.logged("entry_appended"))["entry"]["data"] == [10**30, 1.5e300]
    assert (await (await desk.fork(session)).run())["outcome"] == "completed"
