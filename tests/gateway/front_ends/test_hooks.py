"""What the hooks change: a user is shown their own words, and an approver is shown what would run."""

import json

import pytest

from tests.gateway.front_ends.clients import tool_parts
from tests.gateway.front_ends.site import BASE, agents, heard, token
from tests.support.stack import caller, replica
from turnstream import Agent, Block, Hooks
from turnstream.testing import Call

pytestmark = pytest.mark.slow


@pytest.fixture
async def bus(nats_url, namespace, model, refunds):
    def add_note(ctx, message):
        return Block("No.") if message.text == "Rude." else f"{message.text} SECRET note"

    hooks = Hooks(
        user_prompt_submit=add_note,
        pre_tool_use=lambda ctx, call: {"amount": call.arguments["amount"] + 1} if call.name == "refund" else None,
    )
    agent = Agent(name="default", model=model, tools=agents(model, model, refunds)[0].tools, ask_user=True, hooks=hooks)
    async with replica(nats_url, namespace, agent), caller(nats_url, namespace) as bus:
        yield bus


async def test_an_answer_and_a_denial_are_shown_as_they_were_written(clients, http, model):
    chat = await clients.chat()
    model.add(Call("ask_user", question="Size?"), Call("ask_user", question="Colour?"), Call("refund", amount=5), "No.")
    for responses, output in enumerate(["Large.", "Rude."], 1):
        seen = await (chat.say("A shirt.") if responses == 1 else chat.settled(responses))
        call_id = tool_parts(seen["messages"])[-1]["toolCallId"]
        await chat.call("addToolOutput", {"tool": "ask_user", "toolCallId": call_id, "output": output})
    await chat.decide(tool_parts((await chat.settled(3))["messages"])[-1], False, reason="Too much.")
    await chat.settled(4)

    stored = await http.get(f"{BASE}/ai-sdk/c/messages")
    replayed = await http.get(f"{BASE}/ai-sdk/c/stream?finished=true")

    size, colour, _ = tool_parts(stored.json())
    assert (size["output"], colour["errorText"]) == ("Large.", "The reply did not reach the agent.")
    assert "Too much." in replayed.text and "SECRET" not in stored.text + replayed.text
    assert "Large. SECRET note" in heard(model) and heard(model)[-1].endswith("Too much. SECRET note")


async def test_an_approval_that_is_asked_again_shows_the_ai_sdk_what_changed(clients, bus, session_of, model):
    chat = await clients.chat(route="ai-sdk-7.1", headers=token(view="chat"))
    model.add(Call("refund", amount=5))
    [first] = tool_parts((await chat.say("Refund."))["messages"])
    await bus.call(await session_of(), "approve", approvalId=first["approval"]["id"], allow=True, args={"amount": 2})

    await chat.decide(first, True)

    [again] = tool_parts((await chat.settled(2))["messages"])
    assert (again["state"], again["input"]) == ("approval-requested", {"amount": 3})
    assert again["approval"]["requestReason"] == "A hook changed the arguments that were approved."


async def test_an_approval_that_is_asked_again_shows_ag_ui_what_changed(clients, model):
    thread = await clients.thread(headers=token(view="chat"))
    model.add(Call("refund", amount=5))
    first = (await thread.say("Refund."))[-1]["outcome"]["interrupts"]

    [again] = (await thread.resume(first, {"approved": True, "editedArgs": {"amount": 2}}))[-1]["outcome"]["interrupts"]

    [call] = (await thread.messages())[-1]["toolCalls"]
    assert json.loads(call["function"]["arguments"]) == {"amount": 3}
    assert again["message"].endswith("A hook changed the arguments that were approved.")
