"""What reaches a chat while nobody asks: timers, jobs, and sub-agents in the background."""

import pytest

from tests.gateway.front_ends.clients import tool_parts, ui_texts
from tests.gateway.front_ends.site import BASE, LOCATE, heard
from tests.support.waiting import until
from turnstream import testing
from turnstream.testing import Call, Hold, ModelError

pytestmark = pytest.mark.slow


@pytest.fixture
def stored(http):
    async def stored():
        return (await http.get(f"{BASE}/ai-sdk/c/messages")).json()

    return stored


async def ends_with(stored, text):
    async def found():
        return ui_texts(messages := await stored())[-1] == ("assistant", text) and messages

    return await until(found, what=repr(text))


async def test_a_background_sub_agent_asks_after_the_answer_and_reports_later(
    clients, bus, session_of, stored, model, helper_model, refunds
):
    chat, hold = await clients.chat("ai6"), Hold()
    model.add(Call("helper", task="Refund.", background=True), ["Started", hold, "."], "It is refunded.")
    helper_model.add(Call("refund", amount=5), "Done.")
    sent = chat.call("sendMessage", {"text": "Go."})
    await chat.shows("Started")

    async def asks():
        return (await bus.call(await session_of(), "get_state"))["pendingApprovals"]

    await until(asks)
    hold.release()
    await sent
    await chat.decide(tool_parts((await chat.settled(1))["messages"])[-1], True)
    await chat.settled(2)

    messages = await ends_with(stored, "It is refunded.")
    assert ([role for role, _ in ui_texts(messages)], refunds) == (["user", "assistant", "assistant"], [5])


async def test_a_stream_stays_open_for_a_job_and_a_timer_shows_only_its_answer(clients, bus, session_of, stored, model):
    chat = await clients.chat("ai6")
    model.add(["Wait. ", Call("job")], "Ready.", "Time is up.")
    sent = chat.call("sendMessage", {"text": "Go."})
    await chat.shows("Wait. ")
    session = await session_of()

    async def waits():
        return (await bus.call(session, "get_state")).get("waits")

    await bus.call(session, "resolve", waitId=(await until(waits))[0]["waitId"], content="Built.")
    await sent
    await bus.call(session, "schedule", timerId="t", message="Remind them.", afterS=0)

    assert (await chat.said())[-1] == ("assistant", "Wait. Ready.")
    assert ui_texts(await ends_with(stored, "Time is up.")) == [*await chat.said(), ("assistant", "Time is up.")]


async def test_a_model_that_repeats_its_call_ids_gets_each_result_once(clients, model, monkeypatch):
    play = testing._play
    monkeypatch.setattr(testing, "_play", lambda step, draft, call_id: play(step, draft, "same"))
    chat = await clients.chat("ai6", body={"tools": {"locate": LOCATE}})
    model.add(Call("locate"), Call("locate"), "Moved.")

    await chat.say("Where?")
    for number, place in enumerate(["Oslo", "Rome"], start=1):
        waiting = tool_parts((await chat.settled(number))["messages"])[-1]
        await chat.call("addToolOutput", {"tool": "locate", "toolCallId": waiting["toolCallId"], "output": place})

    await chat.settled(3)
    assert heard(model) == ["Where?", "Oslo", "Rome"]


async def test_a_failed_answer_that_the_backend_retries_goes_on_in_the_same_message(
    clients, bus, session_of, stored, model
):
    chat = await clients.chat("ai6", finished=True)
    model.add(["Half ", ModelError("final", "No credit.")], "Whole.")
    await chat.call("sendMessage", {"text": "Go."})

    await bus.call(await session_of(), "retry", wait=True)
    await chat.call("resumeStream")

    assert await chat.said() == ui_texts(await stored()) == [("user", "Go."), ("assistant", "Whole.")]
