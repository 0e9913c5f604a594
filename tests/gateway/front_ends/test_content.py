"""Files and earlier histories on the way in, and typed output on the way out."""

import json
from base64 import b64encode

import pytest
from a2a import types as a2a
from google.protobuf.json_format import MessageToDict, ParseDict

from tests.gateway.front_ends.clients import Task, a2a_message, tool_parts
from tests.gateway.front_ends.site import BASE, heard
from turnstream.gateway.adapters.a2a.tasks import TaskView
from turnstream.gateway.adapters.exchange import Exchange
from turnstream.gateway.adapters.from_user import UserInput
from turnstream.testing import Call

pytestmark = pytest.mark.slow

PDF = b"%PDF-1.4 invoice"
DATA = b64encode(PDF).decode()


async def test_a_file_reaches_the_model_and_comes_back_in_the_history(clients, http, model):
    model.add(*"ABC")
    part = {
        "type": "file",
        "mediaType": "application/pdf",
        "filename": "a.pdf",
        "url": f"data:application/pdf;base64,{DATA}",
    }
    document = {"type": "document", "source": {"type": "data", "value": DATA, "mimeType": "application/pdf"}}
    document["metadata"] = {"filename": "a.pdf"}

    await (await clients.chat()).call("sendMessage", {"files": [part]})
    await (await clients.thread(id="t")).say([document])
    raw = a2a.Part(raw=PDF, media_type="application/pdf", filename="a.pdf")
    await Task().read((await clients.peer()).send_message(a2a_message(raw)))

    files = [request.messages[0].files[0] for request in model.requests]
    assert [(file.name, file.data) for file in files] == [("a.pdf", DATA)] * 3
    assert (await http.get(f"{BASE}/ai-sdk/c/messages")).json()[0]["parts"] == [part]
    await (thread := await clients.thread(id="t")).run()
    assert (await thread.messages())[0]["content"] == [document]


@pytest.mark.parametrize(
    ("guessed", "content", "taken"),
    [
        ("application/vnd.ms-excel", b"id,due\n", "text/plain"),
        ("image/svg+xml", b"<svg/>", "text/plain"),
        ("application/octet-stream", PDF, "application/pdf"),
        ("application/xml", b"<a/>", "application/xml"),
    ],
)
async def test_a_file_whose_type_was_guessed_badly_is_known_by_its_content(
    clients, http, model, guessed, content, taken
):
    model.add(*"AB")
    part = {"type": "file", "mediaType": guessed, "url": f"data:{guessed};base64,{b64encode(content).decode()}"}

    await (await clients.chat()).say("Read it.", files=[part])
    raw = a2a.Part(raw=content, media_type=guessed)
    await Task().read((await clients.peer()).send_message(a2a_message(raw, context_id="c")))

    history = (await http.get(f"{BASE}/ai-sdk/c/messages")).json()
    assert [message["parts"][0]["mediaType"] for message in history[::2]] == [taken] * 2


async def test_a2a_gives_as_text_what_protobuf_would_round_or_refuse(clients, model):
    model.add(Call("final_result", small=2**53, order=2**53 + 1, huge=10**400))

    task = await Task().read((await clients.peer(agent="typed")).send_message(a2a_message("Count.")))

    output = MessageToDict(task.artifacts["output"][0].data)
    assert output == {"small": 2**53, "order": "9007199254740993", "huge": str(10**400)}


def test_a_task_can_be_read_however_deep_its_output_nests():
    ending = {"outcome": "completed", "output": json.loads('{"a":' * 60 + "1" + "}" * 60)}
    sent = a2a.StreamResponse(task=TaskView("c", Exchange("i", UserInput("m", "Go."), 0, ending=ending)).task())

    assert ParseDict(MessageToDict(sent), a2a.StreamResponse()) == sent


async def test_typed_output_arrives_as_data(clients, model):
    model.add(*[Call("final_result", apples=3)] * 3)

    seen = await (await clients.chat("ai6", agent="typed")).say("Count.")
    events = await (await clients.thread("typed", id="t")).say("Count.")
    task = await Task().read((await clients.peer(agent="typed")).send_message(a2a_message("Count.")))

    assert (seen["messages"][-1]["parts"][-1], len(seen["posts"])) == (
        {"type": "data-output", "id": "output", "data": {"apples": 3}},
        1,
    )
    assert events[-1]["result"] == MessageToDict(task.artifacts["output"][0].data) == {"apples": 3}


async def test_a_history_that_the_backend_begins_a_chat_with_is_shown_and_can_be_regenerated(clients, http, bus, model):
    call = {"id": "c1", "type": "function", "function": {"name": "lookup", "arguments": "{}"}}
    history = [
        {"role": "user", "content": "one"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "Found."},
        {"role": "assistant", "content": "A"},
        {"role": "user", "content": "two"},
        {"role": "assistant", "content": "B"},
    ]
    await bus.create(key="chat/default/ann/c", messages=history, messagesFormat="openai")
    model.add("C")

    chat = await clients.chat(messages=(await http.get(f"{BASE}/ai-sdk/c/messages")).json())
    await chat.call("regenerate")

    assert tool_parts((await chat.settled(1))["messages"])[0]["output"] == "Found."
    assert [text for _, text in await chat.said()] == ["one", "A", "two", "C"]
    assert heard(model) == ["one", "Found.", "A", "two"]
