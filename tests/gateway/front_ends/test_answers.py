"""Sources, commentary and incomplete answers, as each protocol's own client sees them."""

import pytest
from a2a import types as a2a
from google.protobuf.json_format import MessageToDict

from tests.gateway.front_ends.clients import a2a_message
from tests.gateway.front_ends.site import BASE
from turnstream import Citation, TextContent
from turnstream.testing import Stop

pytestmark = pytest.mark.slow

PAGE = {"url": "https://ferries.example/winter", "title": "Winter"}
CITED = TextContent(text="At 21.", citations=[Citation(**PAGE), Citation(url="javascript:void(0)")])


async def last_task(clients):
    peer = await clients.peer()
    [first, *_] = [event async for event in peer.send_message(a2a_message("When?"))]
    return await peer.get_task(a2a.GetTaskRequest(id=first.task.id))


async def test_sources_reach_every_front_end_and_only_web_addresses_are_links(clients, http, model):
    model.add(*[CITED] * 3)

    parts = (await (await clients.chat()).say("When?"))["messages"][-1]["parts"]
    reloaded = (await http.get(f"{BASE}/ai-sdk/c/messages")).json()[-1]["parts"]
    events = await (await clients.thread(id="t")).say("When?")
    task = await last_task(clients)

    for shown in (parts, reloaded):
        assert [(part["type"], part.get("url")) for part in shown[2:]] == [
            ("source-url", PAGE["url"]),
            ("source-document", None),
        ]
    [custom] = [event for event in events if event["type"] == "CUSTOM"]
    sources = [PAGE, {"title": "javascript:void(0)"}]
    assert custom["value"]["citations"] == MessageToDict(task.artifacts[0].metadata)["citations"] == sources


@pytest.mark.parametrize("why", ["length", "refused"])
async def test_every_front_end_can_tell_an_incomplete_answer(clients, http, model, why):
    model.add(*[["It was a", Stop(why)]] * 3)

    await (chat := await clients.chat()).call("sendMessage", {"text": "When?"})
    seen = await chat.call("look")
    reloaded = (await http.get(f"{BASE}/ai-sdk/c/messages")).json()
    events = await (await clients.thread(id="t")).say("When?")
    task = await last_task(clients)

    mark = {"type": "data-incomplete", "id": "incomplete", "data": why}
    assert (seen["status"], seen["messages"][-1]["parts"][-1], reloaded[-1]["parts"][-1]) == ("error", mark, mark)
    assert (events[-1]["type"], events[-1]["metadata"]) == ("RUN_ERROR", {"incomplete": why})
    assert (task.status.state, task.artifacts[0].metadata["incomplete"]) == (a2a.TaskState.TASK_STATE_FAILED, why)


async def test_commentary_is_not_joined_to_the_answer(clients, model):
    model.add(*[[TextContent(text="I look.", commentary=True), "At 21."]] * 2)

    events = await (await clients.thread(id="t")).say("When?")
    task = await last_task(clients)

    assert len({event["messageId"] for event in events if event["type"] == "TEXT_MESSAGE_CONTENT"}) == 2
    assert task.artifacts[0].parts[0].text == "At 21."
