import asyncio
import json
from pathlib import Path

import pytest

from tests.gateway.support import gateway_replica, post, refusal
from tests.support.waiting import until
from turnstream.gateway import open_requests
from turnstream.protocol.limits import MAX_REQUEST_BYTES
from turnstream.testing import Hold

OPENAPI = Path(__file__).parents[2] / "schemas" / "openapi.json"


async def test_a_session_is_created_prompted_and_read_with_the_replies_of_nats(http, bus):
    session = (await post(http, "", key="007"))["sessionId"]
    await post(http, "")

    assert (await post(http, f"/{session}/prompt", message="Hi.", wait=True))["text"] == "Done."

    assert (await http.post(f"/v1/sessions/{session}/get_messages")).json() == await bus.call(session, "get_messages")
    page = (await http.get("/v1/sessions", params={"key": "007", "closed": "false", "limit": "5"})).json()
    assert [found["sessionId"] for found in page["sessions"]] == [session]
    assert [agent["name"] for agent in (await http.get("/v1/agents")).json()["agents"]] == ["default"]


async def test_each_refusal_has_a_fitting_status_and_changes_nothing(http, bus, session):
    path = f"/v1/sessions/{session}"
    for method, url, body, expected in [
        ("POST", f"{path}/prompt", b"{", (400, "invalid_request")),
        ("POST", f"{path}/prompt", b"[]", (400, "invalid_request")),
        ("POST", f"{path}/prompt", b"\xff\xfe\xfd", (400, "invalid_request")),
        ("POST", f"{path}/prompt", b'{"mesage": "Hi."}', (400, "invalid_request")),
        ("POST", f"{path}/prompt", b'{"message": "Hi.", "expectedSeq": 9}', (409, "conflict")),
        ("POST", f"{path}/prompt", b"[" * 100_000, (413, "too_large")),
        ("POST", f"{path}/dance", b"", (404, "unknown_command")),
        ("POST", f"{path}/create", b"", (404, "unknown_command")),
        ("POST", "/v1/sessions", b'{"agent": "nobody"}', (404, "unknown_agent")),
        ("POST", "/v1/sessions/missing/get_state", b"", (404, "not_found")),
        ("POST", "/v1/sessions/a.b%20%3E/get_state", b"", (404, "not_found")),
        ("POST", f"{path}/tokens", b"", (400, "invalid_request")),
        ("GET", f"{path}/delete", b"", (405, "invalid_request")),
        ("GET", "/v1/sessions?limit=many", b"", (400, "invalid_request")),
        ("GET", "/v1/sessions?colour=red", b"", (400, "invalid_request")),
        ("GET", "/v1/sessions/missing/events", b"", (404, "not_found")),
        ("GET", "/v1/sessions/*/events", b"", (404, "not_found")),
        ("GET", f"{path}/events?after=-1", b"", (400, "invalid_request")),
        ("GET", f"{path}/events?after=99", b"", (400, "invalid_request")),
        ("GET", "/v2", b"", (404, "not_found")),
    ]:
        assert refusal(await http.request(method, url, content=body)) == expected, url
    assert len(await bus.events(session)) == 1


async def test_every_path_of_the_openapi_document_is_served(http, bus):
    session = await bus.create()
    await bus.call(session, "close")
    for path, item in json.loads(OPENAPI.read_bytes())["paths"].items():
        for method in item.keys() - {"parameters"}:
            if "tags" in item[method]:  # The routes for front ends have errors, and so a test, of their own.
                continue
            url = path.format(id=session, tenant="acme", path="a")
            response = await http.request(method, url, params={"unknown": 1}, json={"unknown": 1})
            assert refusal(response) == (400, "invalid_request"), url


async def test_a_request_and_a_reply_above_max_payload_pass_whole(http, session):
    await post(http, f"/{session}/prompt", message=(text := "é" * 700_000), wait=True)

    assert (await post(http, f"/{session}/get_messages"))["messages"][0]["content"][0]["text"] == text


@pytest.mark.parametrize("declared", [True, False])
async def test_a_body_over_the_limit_is_refused(http, session, declared):
    async def chunks():
        for _ in range(33):
            yield b" " * 1_000_000

    body = b" " * (MAX_REQUEST_BYTES + 1) if declared else chunks()

    assert refusal(await http.post(f"/v1/sessions/{session}/prompt", content=body)) == (413, "too_large")


@pytest.fixture
def few_bytes(monkeypatch):
    monkeypatch.setattr(open_requests, "MAX_HELD_BYTES", 1_500)


@pytest.fixture
def one_request(monkeypatch):
    monkeypatch.setattr(open_requests, "MAX_OPEN_REQUESTS", 1)


async def test_the_bodies_in_progress_share_a_limit_that_frees_up_again(few_bytes, http, session, model):
    model.add([hold := Hold(), "Done."])
    waiting = asyncio.create_task(post(http, f"/{session}/prompt", message="x" * 1_000, wait=True))
    await hold.reached()

    assert refusal(await http.post(f"/v1/sessions/{session}/get_state", content=b" " * 1_000)) == (503, "unavailable")
    hold.release()
    await waiting
    assert (await http.post(f"/v1/sessions/{session}/get_state", content=b" " * 1_000)).status_code == 200


async def test_a_caller_that_stops_waiting_frees_its_place_and_the_run_goes_on(one_request, http, bus, session, model):
    model.add([hold := Hold(), "Finished."])
    waiting = asyncio.create_task(post(http, f"/{session}/prompt", message="Hi.", wait=True, requestId="r"))
    await hold.reached()
    assert refusal(await http.get("/v1/agents")) == (503, "unavailable")

    waiting.cancel()

    async def served():
        return (await http.get("/v1/agents")).status_code == 200

    await until(served)
    hold.release()
    assert (await post(http, f"/{session}/prompt", message="Hi.", wait=True, requestId="r"))["text"] == "Finished."


async def test_traceparent_is_passed_on_and_no_other_header(nats_url, namespace):
    traceparent, heard = f"00-{'a' * 32}-{'b' * 16}-01", []

    async def answer(message):
        heard.append(message.headers)
        await message.respond(b"{}")

    async with gateway_replica(nats_url, namespace) as http:
        await http.nc.subscribe(f"{namespace}.api.create", cb=answer)
        await post(http, "", {"traceparent": traceparent, "Cookie": "a=b"})
        await post(http, "", {"traceparent": "x" * 5_000})
    assert heard == [{"traceparent": traceparent}, None]


async def test_with_no_api_service_the_answer_is_unavailable(nats_url, namespace):
    async with gateway_replica(nats_url, namespace) as http:
        response = await http.get("/v1/sessions")

    assert refusal(response) == (503, "unavailable")
    assert response.headers["retry-after"] == "1"
