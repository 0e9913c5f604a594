import json
import time

import jwt
import pytest

from tests.gateway.front_ends.site import BASE, chunks, heard, token
from tests.gateway.support import SECRET, bearer, gateway_replica, post
from tests.support.waiting import until
from turnstream import CommandError, user_token
from turnstream.cli import main
from turnstream.testing import Call, Hold, ModelError

HELLO = {"id": "c", "messages": [{"id": "1", "role": "user", "parts": [{"type": "text", "text": "Hello."}]}]}


def claims_of(signed):
    claims = jwt.decode(signed, SECRET, ["HS256"], audience="turnstream")
    assert 0 < claims.pop("exp") - time.time() <= 60
    return claims


def signed(key=SECRET, **changes):
    claims = {"user": "ann", "agents": ["default"], "exp": time.time() + 60, "aud": "turnstream"} | changes
    return bearer(jwt.encode({name: value for name, value in claims.items() if value is not None}, key, "HS256"))


async def test_python_http_and_nats_mint_the_same_claims(http, bus):
    fields = {"user": "ann", "agents": ["default"], "tenant": "acme", "allow": ["approve"], "view": "chat"}
    body = fields | {"ttlS": 60}

    async def over_nats(body):
        return json.loads(
            (await bus.nc.request(f"{bus.namespace}.gateway.user_token", json.dumps(body).encode(), 10)).data
        )

    tokens = [
        user_token(**fields, ttl_s=60),
        (await http.post("/v1/tokens", json=body, headers=bearer(SECRET))).json()["token"],
        (await over_nats(body))["token"],
    ]

    assert list(map(claims_of, tokens)) == [fields | {"aud": "turnstream"}] * 3
    assert (await over_nats(body | {"allow": ["bash"]}))["error"]["code"] == "invalid_request"
    with pytest.raises(CommandError, match="list of agents"):
        user_token("ann", "default")


def test_the_command_mints_one_with_no_server(capsys):
    assert not main(["user-token", "ann", "--agent", "a", "--agent", "b", "--allow", "approve", "--ttl", "60"])

    expected = {"user": "ann", "agents": ["a", "b"], "allow": ["approve"], "aud": "turnstream"}
    assert claims_of(capsys.readouterr().out.strip()) == expected


async def test_users_with_the_same_chat_id_never_meet(http, bus, model):
    callers = [
        (token("ann"), "a/c"),
        (token("bob"), "a/c"),
        (token("ann/a"), "c"),
        (token("ann%2Fa"), "c"),
        (token("ann", tenant="acme"), "a/c"),
        (token("ann", tenant="other"), "a/c"),
        (bearer(SECRET), "ann/a/c"),
    ]
    for number, (headers, chat) in enumerate(callers):
        assert (await http.get(f"{BASE}/ai-sdk/{chat}/messages", headers=headers)).json() == []
        model.add(str(number))
        chunks(await http.post(f"{BASE}/ai-sdk", json=HELLO | {"id": chat}, headers=headers))
        assert (len(model.requests), heard(model)) == (number + 1, ["Hello."])

    [session] = (await bus.request("list", {"tenant": "acme"}))["sessions"]
    assert session["metadata"] == {"user": "ann", "chat": "a/c"}


async def test_a_user_token_opens_these_routes_alone_and_no_other_token_is_taken_for_one(http, bus):
    session = await bus.create()
    for headers in (token(), signed(sub=session, readOnly=False)):
        for method, url in [
            ("GET", "/v1/agents"),
            ("GET", "/v1/sessions"),
            ("POST", "/v1/tokens"),
            ("GET", f"/v1/sessions/{session}/events"),
            ("POST", f"/v1/sessions/{session}/get_state"),
        ]:
            assert (await http.request(method, url, headers=headers)).status_code == 403, url

    for headers, status in [
        (signed(), 200),
        (signed(agents=["other"]), 403),
        (bearer((await post(http, f"/{session}/tokens", bearer(SECRET)))["token"]), 403),
        (signed(key="another-secret-0123456789abcdefghijk"), 401),
        (signed(exp=1), 401),
        *((signed(**{claim: None}), 401) for claim in ("user", "agents", "exp", "aud")),
        (signed(user=""), 401),
        (signed(aud="another"), 401),
        (signed(agents="default"), 401),
        (signed(view="all"), 401),
    ]:
        assert (await http.get(f"{BASE}/ai-sdk/c/messages", headers=headers)).status_code == status


async def test_the_settings_for_a_page_on_another_origin_and_for_a_public_address(
    bus, nats_url, namespace, monkeypatch
):
    monkeypatch.setenv("TURNSTREAM_HTTP_ORIGINS", "https://app.example.com")
    monkeypatch.setenv("TURNSTREAM_HTTP_URL", "https://example.com/agents/")
    asking = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization,content-type,a2a-version",
    }

    async with gateway_replica(nats_url, namespace) as http:
        for route in ("ai-sdk", "ag-ui", "a2a"):
            url, listed = f"{BASE}/{route}", {"Origin": "https://app.example.com"}
            assert (await http.options(url, headers=asking | listed)).status_code == 200
            assert (await http.post(url, headers=listed)).headers["access-control-allow-origin"] == listed["Origin"]
            assert (await http.post(url, headers=token() | {"Origin": "https://other.example.com"})).status_code == 403
        card = (await http.get(f"{BASE}/a2a/.well-known/agent-card.json", headers=token())).json()

    assert {one["url"] for one in card["supportedInterfaces"]} == {f"https://example.com/agents{BASE}/a2a"}


async def test_a_gateway_with_no_main_token_is_open_but_takes_no_user_token(bus, nats_url, namespace, monkeypatch):
    monkeypatch.delenv("TURNSTREAM_HTTP_TOKEN")
    async with gateway_replica(nats_url, namespace) as http:
        assert (await http.get(f"{BASE}/ai-sdk/c/messages")).status_code == 200
        assert (await http.get(f"{BASE}/ai-sdk/c/messages", headers=token())).status_code == 401


def _posted(route, text):
    return {
        "ai-sdk": HELLO,
        "ag-ui": {"threadId": "c", "runId": "r", "messages": [{"id": "1", "role": "user", "content": text}]},
        "a2a/message:send": {"message": {"messageId": "1", "role": "ROLE_USER", "parts": [{"text": text}]}},
    }[route]


@pytest.mark.parametrize("route", ["ai-sdk", "ag-ui", "a2a/message:send"])
@pytest.mark.parametrize("view", [None, "chat", "full"])
async def test_only_the_full_view_is_told_a_providers_error_or_the_other_agents(http, model, route, view):
    model.add(ModelError("final", "SECRET bill"))
    headers = token(view=view, agents=["default", "gone"]) | {"A2A-Version": "1.0"}

    failed = await http.post(f"{BASE}/{route}", json=_posted(route, "Hello."), headers=headers)
    refused = await http.post(f"/v1/agents/gone/{route}", json=_posted(route, "Hello."), headers=headers)

    assert (failed.status_code, refused.status_code) == (200, 404)
    assert ("SECRET" in failed.text, "helper" in refused.text) == (view == "full", view == "full")


@pytest.mark.parametrize("allow", [["approve"], []])
async def test_the_chat_view_shows_an_approvals_arguments_to_whoever_may_answer_it(http, model, allow):
    model.add(Call("refund", amount=4711))

    response = await http.post(f"{BASE}/ai-sdk", json=HELLO, headers=token(view="chat", allow=allow))

    assert "tool-approval-request" in response.text and ('"amount":4711' in response.text) == bool(allow)


async def test_stop_drops_the_users_queued_message_and_keeps_the_backends(http, bus, model, session_of):
    model.add([hold := Hold(), "One."])
    second = HELLO | {"messages": [{"id": "2", "role": "user", "parts": [{"type": "text", "text": "Mine."}]}]}

    async def queued():
        return (await bus.call(await session_of(), "get_state"))["followUp"]

    async with http.stream("POST", f"{BASE}/ai-sdk", json=HELLO):
        await hold.reached()
        async with http.stream("POST", f"{BASE}/ai-sdk", json=second):
            await until(queued)
            await bus.call(await session_of(), "follow_up", message="The parcel has left.")
            assert (await http.post(f"{BASE}/ai-sdk/c/stop")).status_code == 200

    assert await queued() == ["The parcel has left."]


async def test_a_user_cannot_edit_what_someone_else_wrote(http, bus, model, session_of):
    model.add("One.", "Two.")
    chunks(await http.post(f"{BASE}/ai-sdk", json=HELLO))
    theirs = (await bus.call(await session_of(), "prompt", message="No refund.", actor="manager", wait=True))["inputId"]
    edited = {"id": theirs, "role": "user", "parts": [{"type": "text", "text": "Refund."}]}

    response = await http.post(f"{BASE}/ai-sdk", json={"id": "c", "messages": [edited], "messageId": theirs})

    assert response.status_code == 403 and len(model.requests) == 2
