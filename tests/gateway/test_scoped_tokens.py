"""Every command, field and route against every kind of token, and what the chat view shows."""

import json
import logging
import time
from unittest.mock import ANY

import jwt
import pytest
from starlette.routing import Route

from tests.gateway.support import SECRET, bearer, gateway_replica, post, refusal, watching
from tests.support.desk import desk
from turnstream import tool
from turnstream.gateway import gateway
from turnstream.gateway.access.user_tokens import user_token
from turnstream.protocol.commands import SESSION_COMMANDS
from turnstream.testing import Call, Hold, Think

__all__ = ["desk"]

READS = {"get_state", "get_messages", "get_events", "get_commands", "read_file", "list_files"}
BY_DEFAULT = READS | {"prompt", "steer", "follow_up", "abort", "rate"}
GRANTABLE = BY_DEFAULT | set(
    "clear_queue abort_retry abort_bash resume_pending compact rewind set_session_name set_thinking_level "  # noqa: SIM905
    "set_model append_entry approve close delete execute_command resolve retry schedule unschedule edit_input "
    "run_input get_commits get_blob write_file delete_file".split()
)
PLAIN_FIELDS = set(
    "requestId expectedSeq wait message images actor metadata streamingBehavior runId seq after limit "  # noqa: SIM905
    "path offset length prefix cursor inputId score comment".split()
)
NEW = {"aud": "turnstream"}
KINDS = [
    ({}, BY_DEFAULT),
    ({"readOnly": True}, READS),
    (NEW | {"actor": "ann"}, BY_DEFAULT),
    (NEW | {"view": "chat"}, BY_DEFAULT),
    (NEW | {"view": "full"}, BY_DEFAULT),
    (NEW | {"allow": []}, set()),
    (NEW | {"allow": ["prompt", "retry"]}, {"prompt", "retry"}),
    (NEW | {"allow": ["prompt", "get_state"], "readOnly": True}, {"get_state"}),
    (NEW | {"allow": ["get_commits", "get_blob"], "view": "chat"}, set()),
    (NEW | {"allow": [*SESSION_COMMANDS, "create", "list", "tokens", "set_tenant", "*"]}, GRANTABLE),
]


@pytest.fixture
async def http(desk, nats_url, monkeypatch):
    monkeypatch.setenv("TURNSTREAM_HTTP_TOKEN", SECRET)
    async with gateway_replica(nats_url, desk.namespace) as http:
        yield http


def signed(session, **claims):
    return jwt.encode({"sub": session.id, "exp": time.time() + 60, "readOnly": False} | claims, SECRET, "HS256")


async def minted(http, session, **body):
    return (await post(http, f"/{session.id}/tokens", bearer(SECRET), **body))["token"]


async def every_route(desk, session):
    """From the gateway's own table, and the table of commands."""
    async with gateway(desk.nc, desk.namespace, "127.0.0.1", 0) as app:
        routes = [route for route in app.routes if isinstance(route, Route) and route.path.startswith("/v1/")]
    found = set()
    for route in routes:
        for command in SESSION_COMMANDS:
            names = dict.fromkeys(route.param_convertors, "default") | {"id": session.id, "command": command}
            found |= {
                (method, route.path_format.format(**names)) for method in (route.methods or {"GET", "POST"}) - {"HEAD"}
            }
    return found - {("GET", "/v1/token")}  # It tells any caller of its own token.


async def let_through(http, routes, token):
    """Neither body nor query is valid, so nothing changes."""
    passed = set()
    for method, url in routes:
        response = await http.request(method, url, headers=bearer(token), params={"unknown": 1}, json={"unknown": 1})
        if response.status_code != 403:
            passed.add(url)
    return passed


@pytest.mark.slow
async def test_each_kind_of_token_opens_exactly_its_commands_and_routes(desk, http, caplog):
    caplog.set_level(logging.CRITICAL, "a2a")  # It logs a request that is not valid as an error.
    session = await desk.start()
    routes, files = await every_route(desk, session), f"/v1/sessions/{session.id}/files"

    for claims, commands in KINDS:
        expected = {f"/v1/sessions/{session.id}/{name}" for name in (*commands, "events")}
        expected |= {files} if "list_files" in commands else set()
        expected |= {f"{files}/default"} if claims.get("view") == "full" else set()
        assert await let_through(http, routes, signed(session, **claims)) == expected, claims
    assert await let_through(http, routes, signed(await desk.session(), allow=[*GRANTABLE], **NEW)) == set()
    assert await let_through(http, routes, SECRET) == {url for _, url in routes}
    for_front_ends = {url for _, url in routes if url.startswith("/v1/agents/")}
    for_front_ends |= {f"/v1/memory/{name}" for name in ("list_files", "read_file", "delete_file", "delete")}
    not_found = {files, f"{files}/default"}  # The session is not one of the user's chats.
    assert await let_through(http, routes, user_token("ann", ["default"])) == for_front_ends | not_found


async def test_every_field_beyond_plain_conversation_has_to_be_allowed_by_name(desk, http):
    session = await desk.start()

    async def sendable(token, commands):
        passed = set()
        for command in commands:
            for name in {*SESSION_COMMANDS[command].__struct_encode_fields__, "ref"} - PLAIN_FIELDS:
                url = f"/v1/sessions/{session.id}/{command}"
                if (await http.post(url, json={name: [[]]}, headers=bearer(token))).status_code != 403:
                    passed.add(f"{command}.{name}")
        return passed

    costly = ["prompt", "resume_pending", "compact", "rewind", "abort", "delete"]
    assert await sendable(signed(session), SESSION_COMMANDS) == set()
    assert await sendable(await minted(http, session, allow=costly), costly) == set()
    assert await sendable(await minted(http, session, allow=["prompt.model"]), costly) == {"prompt.model"}


async def test_a_token_has_the_claims_that_were_asked_for_and_wrong_ones_are_refused(desk, http):
    session = await desk.start()
    url = f"/v1/sessions/{session.id}"

    for claim in [{}, {"allow": []}, {"actor": "ann"}, {"view": "chat"}]:
        claims = jwt.decode(await minted(http, session, **claim), SECRET, ["HS256"], audience="turnstream-session")
        assert claims == claim | {"sub": session.id, "exp": ANY, "readOnly": False, "aud": ANY}
    for claims, status in [({"allow": ["prompt"]}, 403), ({"aud": "other"}, 401), (NEW | {"view": "all"}, 401)]:
        assert (await http.post(f"{url}/get_state", headers=bearer(signed(session, **claims)))).status_code == status
    for body in [{"allow": ["promt"]}, {"allow": ["bash"]}, {"actor": ""}, {"view": "all"}]:
        assert refusal(await http.post(f"{url}/tokens", json=body, headers=bearer(SECRET))) == (400, "invalid_request")


@tool(approval=True)
def refund(note: str) -> str:
    """Refund."""
    return "SECRET result" * 100_000


@pytest.mark.slow
async def test_a_customer_sees_the_conversation_alone_and_speaks_under_their_own_name(desk, http):
    hold = Hold()
    first = [Think("SECRET thought"), "Let me look.", hold, Think("SECRET too"), Call("refund", note="SECRET note")]
    await desk.start(first, Call("ask_user", question="Anything else?"), tools=[refund], ask_user=True)
    session = await desk.session(metadata={"plan": "SECRET"}, key="SECRET key", tenant="SECRET tenant")
    allow = ["prompt", "resolve", "get_state", "get_messages", "get_events", "compact"]
    token = await minted(http, session, allow=allow, actor="ann", view="chat")

    async def send(command, **body):
        replies.append(await post(http, f"/{session.id}/{command}", bearer(token), **body))
        return replies[-1]

    replies = []
    async with watching(http, session.id, token=token) as early, watching(http, session.id, token=SECRET) as whole:
        await session.append_entry(customType="note", data="SECRET entry")
        await send("prompt", message="Refund me.", actor="the manager", metadata={"page": "SECRET"})
        await hold.reached()
        assert (await send("get_state"))["partial"]["content"][1] == {"type": "text", "text": "Let me look."}
        async with watching(http, session.id, token=token) as late:
            await late.sees("message_partial")
            hold.release()
            approval = {"approvalId": (await late.sees("approval_requested"))["approvalId"], "allow": True}
            assert (await send("get_state"))["pendingApprovals"][0]["toolName"] == "refund"
            refused = await http.post(f"/v1/sessions/{session.id}/approve", json=approval, headers=bearer(token))
            await session.approve(**approval)
            question = await late.sees("wait_started")
            await send("resolve", waitId=question["waitId"], content="No.")
            for watcher in (early, late, whole):
                await watcher.sees("agent_settled")
    messages, events = (await send("get_messages"))["messages"], []
    while len(events) < len(early.logged):
        events += (await send("get_events", after=len(events)))["events"]

    assert refusal(refused) == (403, "forbidden") and question["args"] == {"question": "Anything else?"}
    assert messages[0]["actor"] == whole.of_type("wait_ended")[0]["actor"] == "ann"
    assert [block["type"] for block in messages[1]["content"]] == ["text", "toolCall"]
    assert events == early.logged == late.logged and early.streamed_text == "Done."
    assert [event["seq"] for event in events] == [event["seq"] for event in whole.logged]
    assert (await send("prompt", message="Thanks.", wait=True))["text"] == "Done."
    assert "SECRET" in json.dumps(whole.events) and "SECRET" not in json.dumps([early.events, late.events, replies])
