"""The AI SDK's own chat client, in versions 6 and 7."""

import pytest

from tests.gateway.front_ends.clients import tool_parts, ui_texts
from tests.gateway.front_ends.site import BASE, LOCATE, PNG, heard, token
from tests.support.waiting import until
from turnstream.testing import Call, Hold, ModelError, Think

pytestmark = pytest.mark.slow

SIX, SEVEN = {"sdk": "ai6", "route": "ai-sdk"}, {"sdk": "ai", "route": "ai-sdk-7.1"}
FIRST_SEVEN = {"sdk": "ai70", "route": "ai-sdk-7"}
every_version = pytest.mark.parametrize("version", [SIX, FIRST_SEVEN, SEVEN], ids=["6", "7.0", "7.1"])
BROKE = ModelError("transient", "The connection broke.")


async def stored(http, route="ai-sdk"):
    return (await http.get(f"{BASE}/{route}/c/messages")).json()


def gist(messages):
    names = ("type", "text", "toolCallId", "input", "output", "url")
    return [(m["id"], [[part.get(name) for name in names] for part in m["parts"]]) for m in messages]


@every_version
async def test_a_reload_gives_the_messages_that_were_streamed(clients, http, model, version):
    chat = await clients.chat(**version, body={"tools": {"locate": LOCATE}}, results={"locate": 7})
    model.add([Think("Hm."), "Looking.", Call("lookup", order=7), Call("locate")], "Found.", "Bye.")
    image = {"type": "file", "mediaType": "image/png", "url": f"data:image/png;base64,{PNG}"}

    await chat.say("Where is it?", files=[image])
    await chat.settled(2)
    seen = await chat.say("Thanks.")

    assert model.requests[0].messages[0].content[1].data == PNG
    assert [part["output"] for part in tool_parts(seen["messages"])] == [{"order": 7, "note": "a private note"}, 7]
    assert seen["called"] == [["locate", {}]]
    assert gist(await stored(http, version["route"])) == gist(seen["messages"])


@every_version
async def test_parallel_approvals_survive_a_reload_and_are_answered_together(clients, http, model, refunds, version):
    hold = Hold()
    model.add([Call("refund", amount=1), Call("lookup", order=7), Call("refund", amount=2)], ["One ", hold, "only."])
    await (await clients.chat(**version)).say("Refund both.")

    chat = await clients.chat(**version, messages=await stored(http))
    first, _, second = tool_parts((await chat.settled(0))["messages"])
    await chat.decide(first, True)
    await chat.decide(second, False, reason="Too much.")
    await chat.shows("One ")
    other = await clients.chat(**version, messages=await stored(http))
    resumed = other.call("resumeStream")
    await until(other.is_streaming)
    hold.release()
    await resumed

    states = [part["state"] for part in tool_parts((await chat.settled(1))["messages"])]
    assert (states, refunds) == (["output-available", "output-available", "output-denied"], [1])
    replayed = await other.settled(1)
    assert tool_parts(replayed["messages"])[2]["state"] == ("output-error" if version is SIX else "output-denied")
    assert await other.said() == await chat.said() == [("user", "Refund both."), ("assistant", "One only.")]
    assert "Too much." in heard(model)[-1]


async def test_an_approval_that_was_settled_elsewhere_shows_what_really_happened(
    clients, bus, session_of, model, refunds
):
    chat = await clients.chat(**SEVEN)
    model.add(Call("refund", amount=1), "No refund.")
    [part] = tool_parts((await chat.say("Refund."))["messages"])
    await bus.call(await session_of(), "approve", approvalId=part["approval"]["id"], allow=False)

    await chat.decide(part, True)

    [part] = tool_parts((await chat.settled(2))["messages"])
    assert (part["state"], refunds, (await chat.said())[-1]) == ("output-denied", [], ("assistant", "No refund."))


async def test_a_question_is_answered_as_a_tool_or_by_the_next_message(clients, model):
    chat = await clients.chat(**SIX)
    model.add(Call("ask_user", question="Size?"), Call("ask_user", question="Colour?"), "Ordered.")

    [size] = tool_parts((await chat.say("A shirt."))["messages"])
    await chat.call("addToolOutput", {"tool": "ask_user", "toolCallId": size["toolCallId"], "output": "Large"})
    await chat.settled(2)
    seen = await chat.say("Blue")

    assert seen["called"] == [["ask_user", {"question": "Size?"}], ["ask_user", {"question": "Colour?"}]]
    assert (heard(model)[1], heard(model)[-1]) == ("Large", "Blue")
    assert (await chat.said())[2:] == [("user", "Blue"), ("assistant", "Ordered.")]


async def test_the_approval_and_the_question_of_a_sub_agent_are_answered_in_the_chat(
    clients, model, helper_model, refunds
):
    chat = await clients.chat(**SIX, results={"ask_user": "Order 7"})
    model.add(Call("helper", task="Refund it."), "It is done.")
    helper_model.add(Call("refund", amount=5), Call("ask_user", question="Which?"), "Refunded.")

    _, refund = tool_parts((await chat.say("Help."))["messages"])
    assert (refund["type"], refund["input"]) == ("tool-refund", {"amount": 5})
    await chat.decide(refund, True)

    parts = tool_parts((await chat.settled(3))["messages"])
    assert [part["state"] for part in parts] == ["output-available"] * 3
    assert (parts[0]["output"], refunds, heard(helper_model)[-1]) == ("Refunded.", [5], "Order 7")
    assert (await chat.said())[-1] == ("assistant", "It is done.")


async def test_any_message_can_be_edited_and_any_answer_made_again(clients, http, model):
    chat = await clients.chat(**SIX)
    model.add(*"ABCDEFG")
    await chat.say("one")
    first, answer, *_ = (await chat.say("two"))["messages"]

    await chat.call("regenerate")
    await chat.call("regenerate")
    assert await chat.said() == [("user", "one"), ("assistant", "A"), ("user", "two"), ("assistant", "D")]
    await chat.call("regenerate", {"messageId": answer["id"]})
    await chat.say("changed", messageId=first["id"])
    seen = await chat.say("one", messageId=first["id"])

    assert heard(model) == ["one"]
    assert ui_texts(await stored(http)) == ui_texts(seen["messages"]) == [("user", "one"), ("assistant", "G")]


@pytest.mark.parametrize(
    ("version", "again", "shown"),
    [
        (SIX, "Half and whole.", "Half and whole."),
        (SEVEN, "Another.", "Another."),
        (SIX, "Another.", "Half Another."),
        (FIRST_SEVEN, "Another.", "Half Another."),
    ],
)
async def test_a_retried_model_call_leaves_one_answer(clients, model, version, again, shown):
    chat, hold = await clients.chat(**version, finished=True), Hold()
    model.add(["Half ", hold, BROKE], again)

    sent = chat.call("sendMessage", {"text": "Go."})
    await chat.shows("Half ")
    hold.release()
    await sent

    answer = (await chat.settled(1))["messages"][-1]
    assert ui_texts([answer]) == [("assistant", shown)]
    assert any(part["type"] == "data-stale" for part in answer["parts"]) == (shown != again)
    if version is FIRST_SEVEN:  # It would add the replay to the copy that it has.
        chat = await clients.chat(**version, finished=True, messages=(await chat.call("look"))["messages"][:-1])
    await chat.call("resumeStream")
    assert await chat.said() == [("user", "Go."), ("assistant", again)]


@pytest.mark.parametrize("version", [SIX, SEVEN], ids=["6", "7.1"])
async def test_a_resume_gives_the_answer_in_progress_and_the_one_queued_behind_it(clients, http, model, version):
    first, second = await clients.chat(**version), await clients.chat(**version)
    model.add(["Slow ", hold := Hold(), "answer."], "Next.")
    first.call("sendMessage", {"text": "One."})
    await first.shows("Slow ")
    second.call("sendMessage", {"text": "Two."})
    await second.shows("")
    messages = await stored(http, version["route"])

    chat = await clients.chat(**version, messages=messages, finished=True)
    resumed = chat.call("resumeStream")
    await until(chat.is_streaming)
    hold.release()
    await resumed

    if version is SIX:
        assert "data-stale" in [part["type"] for part in (await chat.call("look"))["messages"][-1]["parts"]]
        await chat.call("resumeStream")
    else:
        assert [text for _, text in ui_texts(messages)] == ["One.", "Slow ", "Two.", ""]
    in_order = ["One.", "Two.", "Slow answer."] if version is SIX else ["One.", "Slow answer.", "Two."]
    assert [text for _, text in await chat.said()] == [*in_order, "Next."]


async def test_stop_ends_the_answer_and_a_failure_is_the_clients_error(clients, http, model):
    chat = await clients.chat(**SIX)
    model.add(["Half ", Hold()], ModelError("final", "No credit."))
    sent = chat.call("sendMessage", {"text": "Go."})
    await chat.shows("Half ")

    assert (await http.post(f"{BASE}/ai-sdk/c/stop")).status_code == 200
    await sent

    assert ui_texts((await chat.settled(1))["messages"]) == ui_texts(await stored(http))
    await chat.call("sendMessage", {"text": "Again."})
    assert (await chat.call("look"))["error"] == "The agent could not answer."


async def test_a_new_message_takes_the_place_of_an_approval_or_waits_behind_an_answer(clients, model, refunds):
    chat, other, hold = await clients.chat(**SIX), await clients.chat(**SIX), Hold()
    model.add(Call("refund", amount=1), ["Fine. ", hold, Call("refund", amount=2)], "Hello.")
    await chat.say("Refund.")

    sent = chat.call("sendMessage", {"text": "Never mind."})
    await chat.shows("Fine. ")
    await chat.call("stop")
    await sent
    sent = other.call("sendMessage", {"text": "Hi."})
    await other.shows("")
    hold.release()
    await sent

    assert (await other.said(), refunds) == ([("user", "Hi."), ("assistant", "Hello.")], [])


async def test_the_chat_view_hides_thinking_arguments_and_results_but_not_the_front_ends_own_tool(clients, http, model):
    headers, hold = token(view="chat"), Hold()
    chat = await clients.chat(**SEVEN, headers=headers, body={"tools": {"locate": LOCATE}}, results={"locate": "Oslo"})
    model.add([Think("private"), "Wait.", hold, Call("lookup", order=4711), Call("locate", to="city")], " Done.")

    chat.call("sendMessage", {"text": "Go."})
    await chat.shows("Wait.")
    hold.release()
    seen = await chat.settled(2)

    assert (seen["called"], (await chat.said())[-1]) == ([["locate", {"to": "city"}]], ("assistant", "Wait. Done."))
    shown = str(seen["messages"]) + (await http.get(f"{BASE}/ai-sdk/c/messages", headers=headers)).text
    assert "private" not in shown and "4711" not in shown
