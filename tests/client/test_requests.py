import asyncio

import pytest
from opentelemetry import trace

import turnstream
from tests.client.stand_in import SESSION, StandIn, error
from tests.support.nats import NatsServer
from tests.support.waiting import until
from turnstream import CommandError, NatsOptions
from turnstream.bus.connection import open_connection


async def refusal(call):
    with pytest.raises(CommandError) as raised:
        await call
    return raised.value


async def test_a_write_is_resent_under_one_request_id_until_it_is_answered(api, client, monkeypatch):
    monkeypatch.setattr("turnstream.client.requests._FIRST_TIMEOUT_S", 0.2)
    api.replies["append_entry"] = [None, error("unavailable"), {"seq": 7}, {"seq": 8}]

    assert await client.request("append_entry", {"customType": "note"}, SESSION) == {"seq": 7}
    await client.request("append_entry", {"customType": "note"}, SESSION)

    first, second, third, other = [body["requestId"] for body in api.bodies("append_entry")]
    assert first == second == third != other


async def test_a_refusal_is_raised_with_its_code_and_not_resent(api, client):
    api.replies["prompt"] = [error("busy", "A run is in progress.")]

    raised = await refusal(client.request("prompt", {"message": "hi"}, SESSION))

    assert (raised.code, str(raised), len(api.requests)) == ("busy", "A run is in progress.", 1)


async def test_a_slash_command_that_may_have_run_is_not_resent(api, client):
    api.replies["execute_command"] = [error("unavailable"), {"output": "again"}]

    assert (await refusal(client.request("execute_command", {"name": "deploy"}, SESSION))).code == "unavailable"


async def test_without_a_service_the_error_says_how_to_start_one(client, monkeypatch):
    monkeypatch.setattr("turnstream.client.requests._FIRST_CONTACT_S", 0.1)

    raised = await refusal(client.create_session())

    assert raised.code == "unavailable"
    assert "turnstream serve" in str(raised)


async def test_resending_ends_when_the_outage_outlasts_retry_for_s(api, nats_url, namespace):
    api.replies["agents"] = [error("unavailable", "The store is full.")] * 100

    async with turnstream.connect(nats_url, namespace=namespace, retry_for_s=0.2) as client:
        assert str(await refusal(client.agents())) == "The store is full."
    assert 1 < len(api.requests) < 100


async def test_a_wait_outlasts_retry_for_s(api, nats_url, namespace, monkeypatch):
    monkeypatch.setattr("turnstream.client.requests._FIRST_TIMEOUT_S", 0.1)
    api.replies["close"] = [None, None, {"seq": 3}]

    async with turnstream.connect(nats_url, namespace=namespace, retry_for_s=0.05) as client:
        assert await client.request("close", {"wait": True}, SESSION) == {"seq": 3}


async def test_a_write_rides_out_a_restart_of_nats(tmp_path):
    with NatsServer(tmp_path) as server:
        api = await StandIn(await open_connection(server.url, name="stand-in"), "turnstream").start()
        api.replies["close"] = [None, {"seq": 3}]
        async with turnstream.connect(server.url) as client:
            closing = asyncio.create_task(client.request("close", {}, SESSION))
            await until(lambda: api.requests)
            server.kill()
            server.start()
            assert await closing == {"seq": 3}
        await api.nc.close()

    assert api.requests[0] == api.requests[1]


async def test_what_the_nats_user_may_not_do_is_forbidden(tmp_path):
    config = """authorization { users: [
        {user: api, password: x}
        {user: ann, password: x, permissions: {publish: "turnstream.api.s1.*", subscribe: "ann.>"}}
    ]}"""
    with NatsServer(tmp_path, config) as server:
        nc = await open_connection(server.url, name="stand-in", options=NatsOptions(user="api", password="x"))
        await StandIn(nc, "turnstream").start()
        async with turnstream.connect(server.url, options=NatsOptions(user="ann", password="x")) as client:
            assert (await refusal(client.open_session(SESSION))).code == "forbidden"
        options = NatsOptions(user="ann", password="x", inbox_prefix="ann")
        async with turnstream.connect(server.url, options=options) as client:
            assert (await refusal(client.open_session("Other"))).code == "forbidden"
            assert (await refusal(anext(aiter(client.feed())))).code == "forbidden"
            session = await client.open_session(SESSION)
            assert (await refusal(anext(session.watch()))).code == "forbidden"
        await nc.close()


@pytest.mark.parametrize(
    ("command", "body", "session_id", "code"),
    [
        ("get_state", {}, "two words", "not_found"),
        ("get_state", {}, "*", "not_found"),
        ("get_state", {}, "", "not_found"),
        ("get_stat", {}, SESSION, "unknown_command"),
        ("get_state", {}, None, "unknown_command"),
        ("append_entry", {"data": object()}, SESSION, "invalid_request"),
        ("list", {"name": "x" * 2_000_000}, None, "too_large"),
        ("prompt", {"message": "x" * 33_000_000}, SESSION, "too_large"),
    ],
)
async def test_what_cannot_be_sent_is_refused_before_sending(api, client, command, body, session_id, code):
    assert (await refusal(client.request(command, body, session_id))).code == code
    assert api.requests == []


async def test_headers_cannot_grow_until_the_server_drops_the_connection(api, client):
    assert (await refusal(client.request("agents", headers={"traceparent": "x" * 5000}))).code == "too_large"


async def test_a_closed_client_says_so(client):
    await client.close()

    assert "closed" in str(await refusal(client.agents()))


async def test_the_current_span_travels_unless_the_caller_names_another(api, client):
    span = trace.NonRecordingSpan(trace.SpanContext(0xAB, 0xCD, is_remote=False, trace_flags=trace.TraceFlags(1)))

    await client.request("get_state", {}, SESSION)
    with trace.use_span(span):
        await client.request("get_state", {}, SESSION)
        await client.request("get_state", {}, SESSION, headers={"traceparent": "given"})

    assert [headers.get("traceparent") for headers in api.headers] == [None, f"00-{0xAB:032x}-{0xCD:016x}-01", "given"]


async def test_sessions_reads_on_past_an_empty_page(api, client):
    info = {
        "agent": "a",
        "head": 1,
        "status": "idle",
        "closed": True,
        "archived": False,
        "createdAt": 1,
        "updatedAt": 1,
    }
    api.replies["list"] = [
        {"sessions": [info | {"sessionId": "b"}], "cursor": "1"},
        {"sessions": [], "cursor": "2"},
        {"sessions": [info | {"sessionId": "a"}]},
    ]

    assert [session.session_id async for session in client.sessions(closed=True)] == ["b", "a"]
    assert api.bodies("list")[-1] == {"closed": True, "cursor": "2"}
