"""A long chat is loaded a page at a time, in every protocol."""

import pytest

from tests.gateway.front_ends.site import BASE, chunks
from tests.gateway.front_ends.test_requests import run, send, ui
from turnstream.gateway.adapters import reading

SAID = [f"said {number}" for number in range(23)]


@pytest.fixture(autouse=True)
async def long_chat(http, bus, model, monkeypatch):
    """Twenty exchanges are imported, and three more are runs."""
    monkeypatch.setattr(reading, "PAGE_INPUTS", 5)
    pairs = [[{"role": "user", "content": text}, {"role": "assistant", "content": "ok"}] for text in SAID[:20]]
    history = [message for pair in pairs for message in pair]
    await bus.request("create", {"key": "chat/default/ann/c", "messages": history, "messagesFormat": "openai"})
    for text in SAID[20:]:
        model.add("ok")
        await send(http, ui(text, "user", text))


async def test_the_ai_sdk_gets_the_last_page_and_a_cursor_that_leads_through_the_rest(http):
    pages, query = [], {}
    while query is not None:
        response = await http.get(f"{BASE}/ai-sdk-7/c/messages", params=query)
        pages.insert(0, [message["parts"][-1]["text"] for message in response.json()])
        query = {"before": before} if (before := response.headers.get("turnstream-before")) else None

    assert [len(page) for page in pages] == [6, 10, 10, 10, 10]
    assert [text for page in pages for text in page] == [text for said in SAID for text in (said, "ok")]
    assert (await http.get(f"{BASE}/ai-sdk-7/c/messages?before=soon")).status_code == 400


async def test_an_ag_ui_client_adds_earlier_pages_to_its_messages(http):
    messages, props, sizes = [], {}, []
    while props is not None:
        events = {event["type"]: event for event in chunks(await run(http, *messages, forwardedProps=props))}
        messages = events["MESSAGES_SNAPSHOT"]["messages"]
        sizes.append(len(messages))
        props = {"before": events["CUSTOM"]["value"]} if "CUSTOM" in events else None

    assert sizes == [10, 20, 30, 40, 46]
    assert [message["content"] for message in messages if message["role"] == "user"] == SAID


async def test_a2a_lists_every_task_once_and_reads_only_as_far_as_it_must(http):
    said, totals, query = [], [], {"contextId": "c", "pageSize": 4}
    while query:
        page = (await http.get(f"{BASE}/a2a/tasks", params=query, headers={"A2A-Version": "1.0"})).json()
        said += [task["history"][0]["parts"][0]["text"] for task in page["tasks"]]
        totals.append(page["totalSize"])
        query = page.get("nextPageToken") and query | {"pageToken": page["nextPageToken"]}

    assert said == SAID[::-1]
    assert (totals[0], totals[-1]) == (5, 23)
