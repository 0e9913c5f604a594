"""The approvals and questions of a durable tool's calls, and of its sub-agents, in each front end."""

import pytest

from tests.gateway.front_ends.clients import tool_parts
from tests.gateway.front_ends.site import heard
from tests.gateway.front_ends.test_a2a import send
from turnstream.testing import Call

pytestmark = pytest.mark.slow

SETTLED = '["refunded 5","7","Finished."]'


@pytest.fixture(autouse=True)
def answers(model, helper_model):
    model.add(Call("settle"), "It is done.")
    helper_model.add(Call("ask_user", question="Sure?"), "Finished.")


async def test_the_ai_sdk(clients, model):
    chat = await clients.chat("ai6", results={"ask_user": "7"})

    _, refund = tool_parts((await chat.say("Go."))["messages"])
    assert (refund["type"], refund["input"]) == ("tool-refund", {"amount": 5})
    await chat.decide(refund, True)

    parts = tool_parts((await chat.settled(4))["messages"])
    assert [part["state"] for part in parts] == ["output-available"] * 4
    assert (heard(model)[-1], (await chat.said())[-1]) == (SETTLED, ("assistant", "It is done."))


async def test_ag_ui(clients, model):
    thread = await clients.thread()

    events = await thread.say("Go.")
    for answer in ({"approved": True}, {"answer": "7"}, {"answer": "Yes"}):
        [interrupt] = events[-1]["outcome"]["interrupts"]
        events = await thread.resume([interrupt], answer)

    assert (heard(model)[-1], (await thread.said())[-1]) == (SETTLED, ("assistant", "It is done."))


async def test_a2a(clients, model):
    peer = await clients.peer()

    task = await send(peer, "Go.")
    for answer in ({"approved": True}, "7", "Yes"):
        assert task.state == "INPUT_REQUIRED"
        task = await send(peer, answer, task_id=task.id)

    assert (task.state, heard(model)[-1]) == ("COMPLETED", SETTLED)
