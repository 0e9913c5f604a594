"""AG-UI's own client, which also checks the order of the events."""

import pytest

from tests.gateway.front_ends.clients import user_message
from tests.gateway.front_ends.site import LOCATE, PNG, heard, token
from turnstream import testing
from turnstream.testing import Call, Hold, ModelError, Think

pytestmark = pytest.mark.slow


def kinds(events):
    return [event["type"] for event in events]


def gist(messages):
    return [(m["role"], m.get("content") or None, m.get("toolCalls"), m.get("toolCallId")) for m in messages]


async def test_a_new_client_is_given_the_thread_that_the_first_one_has(clients, model):
    thread, tools = await clients.thread(), [{"name": "locate", **LOCATE}]
    model.add([Think("Hm."), "Looking.", Call("lookup", order=7), Call("locate")], "Found.", "Bye.")
    image = {"type": "image", "source": {"type": "data", "value": PNG, "mimeType": "image/png"}}

    events = await thread.say([{"type": "text", "text": "Where?"}, image], tools=tools)
    [call_id] = events[-1]["outcome"]["pendingToolCallIds"]
    await thread.call("addMessage", {"id": "result", "role": "tool", "toolCallId": call_id, "content": "Oslo"})
    events += await thread.run(tools=tools) + await thread.say("Thanks.")
    other = await clients.thread()
    await other.run()

    assert "MESSAGES_SNAPSHOT" not in kinds(events)
    assert (model.requests[0].messages[0].content[1].data, heard(model)[-3]) == (PNG, "Oslo")
    assert gist(await other.messages()) == gist(await thread.messages())


async def test_parallel_approvals_are_interrupts_that_a_new_client_can_answer(clients, model, refunds):
    model.add([Call("refund", amount=1), Call("refund", amount=2)], "One.")
    await (await clients.thread()).say("Refund both.")
    refused = await (await clients.thread()).say("Hello?")
    thread = await clients.thread()
    interrupts = (await thread.run())[-1]["outcome"]["interrupts"]

    unfit = await thread.resume(interrupts, {"approved": True, "editedArgs": {"amount": "all"}}, {"approved": False})
    events = await thread.resume(interrupts, {"approved": True, "editedArgs": {"amount": 17}}, {"approved": False})

    assert [(end["type"], end["code"]) for end in (refused[-1], unfit[-1])] == [
        ("RUN_ERROR", "busy"),
        ("RUN_ERROR", "invalid_request"),
    ]
    assert (kinds(events).count("TOOL_CALL_RESULT"), "TOOL_CALL_START" in kinds(events), refunds) == (2, False, [17])
    assert await thread.said() == [("user", "Refund both."), ("assistant", "One.")]


async def test_a_sub_agent_is_announced_and_its_question_and_approval_are_interrupts(clients, model, helper_model):
    thread = await clients.thread()
    model.add(Call("helper", task="Refund it."), "It is done.")
    helper_model.add(Call("ask_user", question="Which?", options=["7", "8"]), Call("refund", amount=5), "Refunded.")

    first = await thread.say("Help.")
    [question] = first[-1]["outcome"]["interrupts"]
    [approval] = (await thread.resume([question], {"answer": "7"}))[-1]["outcome"]["interrupts"]
    last = await thread.resume([approval], {"approved": True})

    assert (question["reason"], question["message"], approval["reason"]) == ("input_required", "Which?", "tool_call")
    assert [event["name"] for event in first if event["type"] == "SUBAGENT_STARTED"] == ["helper"]
    assert [event["result"] for event in last if event["type"] == "SUBAGENT_FINISHED"] == ["Refunded."]
    assert (heard(helper_model)[1], (await thread.said())[-1]) == ("7", ("assistant", "It is done."))


async def test_a_retried_model_call_takes_back_its_half_answer(clients, model):
    thread, hold = await clients.thread(), Hold()
    model.add(
        "Hello.", [Think("First."), "Half ", hold, ModelError("transient", "Broke.")], [Think("Second."), "Whole."]
    )
    await thread.say("Hi.")

    await thread.call("addMessage", user_message("Go."))
    running = thread.call("runOnce", {})
    await thread.shows("Half ")
    hold.release()
    await running

    assert [message["content"] for message in await thread.messages()] == ["Hi.", "Hello.", "Go.", "Second.", "Whole."]


async def test_a_client_that_left_in_the_middle_gets_the_rest_and_nothing_twice(clients, model):
    thread, hold = await clients.thread(messages=[user_message("Go.")]), Hold()
    model.add([Think("Hm."), "Half ", hold, "and whole."])
    running = thread.call("runOnce", {"runId": "r"})
    await thread.shows("Half ")
    await thread.call("abortRun")
    await running
    hold.release()

    for parameters in ({"runId": "r"}, {"runId": "r"}, {}):
        await thread.run(**parameters)
        assert [message["content"] for message in await thread.messages()] == ["Go.", "Hm.", "Half and whole."]


async def test_editing_regenerating_and_trying_again(clients, model):
    thread = await clients.thread()
    model.add("A", "B", "C", ModelError("final", "No credit."), "D")
    await thread.say("one")
    await thread.say("two")
    first = (await thread.messages())[0]

    for _ in range(2):
        await thread.call("setMessages", [first])
        await thread.run(runId="again", forwardedProps={"regenerate": True})
        assert await thread.said() == [("user", "one"), ("assistant", "C")]
    await thread.call("setMessages", [first | {"content": "changed"}])
    failed = await thread.run()
    await thread.run()

    assert (failed[-1]["type"], failed[-1]["code"]) == ("RUN_ERROR", "model_error")
    assert (heard(model), await thread.said()) == (["changed"], [("user", "changed"), ("assistant", "D")])


async def test_a_client_that_is_behind_is_given_what_it_missed(clients, bus, session_of, model):
    thread, hold = await clients.thread(), Hold()
    model.add("A", "B", ["Half ", hold], "C")
    await thread.say("one")
    await bus.call(await session_of(), "prompt", message="From the backend.", wait=True)

    await thread.call("addMessage", user_message("two"))
    running = thread.call("runOnce", {})
    await thread.shows("Half ")
    await bus.call(await session_of(), "steer", message="Be brief.")
    hold.release()
    await running

    texts = [text for _, text in await thread.said()]
    assert texts == ["one", "A", "From the backend.", "B", "two", "Half ", "Be brief.", "C"]


async def test_the_chat_view_gives_a_page_the_arguments_of_what_it_has_to_answer(clients, model):
    thread = await clients.thread(headers=token(view="chat"))
    model.add([Call("lookup", order=7), Call("refund", amount=5), Call("locate", near="Oslo")])

    events = await thread.say("Go.", tools=[{"name": "locate", **LOCATE}])

    calls = [call["function"] for m in (await thread.call("look"))["messages"] for call in m.get("toolCalls", ())]
    assert [call["arguments"] for call in calls] == ["{}", '{"amount":5}', '{"near":"Oslo"}']
    assert (events[0]["type"], events[0]["protocolVersion"]) == ("RUN_STARTED", "1.0")


async def test_calls_with_the_same_id_in_different_answers_stay_apart(clients, model, monkeypatch):
    play = testing._play
    monkeypatch.setattr(testing, "_play", lambda step, draft, call_id: play(step, draft, "same"))
    thread, tools = await clients.thread(), [{"name": "locate", **LOCATE}]

    for place in ("Oslo", "Rome"):
        model.add(Call("locate", near=place), "Found.")
        [call_id] = (await thread.say("Where?", tools=tools))[-1]["outcome"]["pendingToolCallIds"]
        await thread.call("addMessage", {"id": place, "role": "tool", "toolCallId": call_id, "content": place})
        await thread.run(tools=tools)

    calls = [call for message in (await thread.call("look"))["messages"] for call in message.get("toolCalls", ())]
    assert [call["function"]["arguments"] for call in calls] == ['{"near":"Oslo"}', '{"near":"Rome"}']
    assert heard(model) == ["Where?", "Oslo", "Found.", "Where?", "Rome"]
