"""The front ends' routes of a new gateway, beside the release's services and its gateway."""

import pytest

from tests.gateway.front_ends.site import BASE, PNG, chunks, token
from tests.gateway.support import SECRET, gateway_replica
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


@pytest.mark.parametrize("old", [("api", "turns"), ("turns",)], ids="+".join)
async def test_a_chat_with_approvals_needs_nothing_new_in_any_protocol(site, http, old):
    await site.release(*old)
    await site.checkout(*(service for service in SERVICES if service not in old))
    answer = "release answers" if "turns" in old else "checkout answers"

    assert text_of(await say(http, "Hello.", {"type": "file", "url": f"data:image/png;base64,{PNG}"})) == answer
    assert text_of(await say(http, "Hello.", trigger="regenerate-message")) == answer

    posted = [{"id": "m", "role": "user", "content": "call refund"}]
    asked = chunks(await run(http, messages=posted))
    [interrupt] = asked[-1]["outcome"]["interrupts"]
    resume = [{"interruptId": interrupt["id"], "status": "resolved", "payload": {"approved": True}}]
    assert text_of(await run(http, runId="r2", messages=posted, resume=resume)).endswith(answer)

    task = (await call(http, "SendMessage", message=message("a", {"text": "call refund"})))["result"]["task"]
    done = await call(http, "SendMessage", message=message("b", {"data": {"approved": True}}, taskId=task["id"]))
    assert done["result"]["task"]["artifacts"][0]["parts"] == [{"text": answer}]

    assert len((await http.get(f"{BASE}/ai-sdk/c/messages")).json()) == 6
    assert (await http.post(f"{BASE}/ai-sdk/c/stop")).status_code == 200
    [session] = (await site.api.request("list", {}))["sessions"]
    await site.check(session["sessionId"])


async def test_each_versions_gateway_goes_on_with_a_chat_that_has_a_pages_context(site, http):
    await site.release("api", "turns", agents=["lead"])
    old, headers = await site.old_gateway(), token(agents=["lead"])
    messages, context = [], [{"description": "The open order", "value": "7"}]

    for number, gateway in enumerate([http, old, http]):
        messages.append({"id": f"m{number}", "role": "user", "content": "Hello."})
        body = {"threadId": "c", "runId": f"r{number}", "messages": messages, "context": context}
        assert text_of(await gateway.post("/v1/agents/lead/ag-ui", json=body, headers=headers)) == "release answers"

    [session] = (await site.api.request("list", {}))["sessions"]
    assert len((await site.api.call(session["sessionId"], "get_messages"))["messages"]) == 6
    await site.check(session["sessionId"])
