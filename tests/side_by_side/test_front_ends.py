"""The front ends' routes of a new gateway, in front of the release's services."""

import pytest

from tests.gateway.front_ends.site import BASE, PNG, chunks, token
from tests.gateway.support import SECRET, gateway_replica
from tests.side_by_side import programs
from turnstream import user_token
from turnstream.runtime import SERVICES

pytestmark = pytest.mark.slow


@pytest.fixture
async def http(site, monkeypatch):
    monkeypatch.setenv("TURNSTREAM_HTTP_TOKEN", SECRET)
    async with gateway_replica(site.url, site.api.namespace) as http:
        http.headers.update(token())
        yield http


def say(http, text, *more_parts, headers=None, **fields):
    message = {"id": text, "role": "user", "parts": [{"type": "text", "text": text}, *more_parts]}
    return http.post(f"{BASE}/ai-sdk-7", json={"id": "c", "messages": [message], **fields}, headers=headers)


def run(http, **fields):
    return http.post(f"{BASE}/ag-ui", json={"threadId": "c", "runId": "r", "messages": [], **fields})


async def call(http, method, **params):
    body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    return (await http.post(f"{BASE}/a2a", json=body, headers={"A2A-Version": "1.0"})).json()


def message(message_id, part, **fields):
    return {"messageId": message_id, "contextId": "c", "role": "ROLE_USER", "parts": [part], **fields}


def text_of(response):
    return "".join(chunk.get("delta", "") for chunk in chunks(response))


@pytest.mark.parametrize("old", [("api", "turns"), ("api",), ("turns",)], ids="+".join)
async def test_a_chat_with_approvals_needs_nothing_new_in_any_protocol(site, http, old):
    await site.release(*old)
    await site.checkout(*(service for service in SERVICES if service not in old))
    answer = "release answers" if "turns" in old else "checkout answers"

    assert text_of(await say(http, "Hello.", {"type": "file", "url": f"data:image/png;base64,{PNG}"})) == answer
    assert text_of(await say(http, "Hello.", trigger="regenerate-message")) == answer

    asked = chunks(await run(http, messages=[{"id": "m", "role": "user", "content": "call refund"}]))
    [interrupt] = asked[-1]["outcome"]["interrupts"]
    resume = [{"interruptId": interrupt["id"], "status": "resolved", "payload": {"approved": True}}]
    assert text_of(await run(http, runId="r2", resume=resume)).endswith(answer)

    task = (await call(http, "SendMessage", message=message("a", {"text": "call refund"})))["result"]["task"]
    done = await call(http, "SendMessage", message=message("b", {"data": {"approved": True}}, taskId=task["id"]))
    assert done["result"]["task"]["artifacts"][0]["parts"] == [{"text": answer}]

    assert len((await http.get(f"{BASE}/ai-sdk/c/messages")).json()) == 6
    assert (await http.post(f"{BASE}/ai-sdk/c/stop")).status_code == 200
    [session] = (await site.api.request("list", {}))["sessions"]
    await site.check(session["sessionId"])


async def test_what_the_releases_api_lacks_is_refused_by_name_and_changes_nothing(site, http):
    await site.release(*SERVICES)
    await say(http, "Hello.")
    file = {"type": "file", "url": "data:text/plain;base64,SGk="}

    for field, response in {
        "files": await say(http, "Read it.", file),
        "tools": await say(http, "Find me.", tools={"locate": {}}),
        "tenant": await say(http, "Hello.", headers=token(tenant="acme")),
    }.items():
        assert (response.status_code, f"unknown field `{field}`" in response.text) == (400, True), response.text
    assert len((await http.get(f"{BASE}/ai-sdk/c/messages")).json()) == 2
    assert "unknown field `search`" in (await call(http, "ListTasks"))["error"]["message"]


async def test_the_releases_gateway_refuses_a_user_token(site):
    assert not await site.old_client(programs.accepts_token, SECRET, user_token("ann", ["default"], secret=SECRET))
