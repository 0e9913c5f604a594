"""A redaction in the middle of a run, which goes on."""

import asyncio
import json

import pytest

from tests.providers.conftest import server  # noqa: F401
from tests.providers.helpers import ANTHROPIC, CHAT, RESPONSES
from tests.redaction.conftest import CARD, holders_of, redact
from tests.store.rig import call
from tests.support.desk import desk  # noqa: F401
from tests.support.stack import Refused, replica
from tests.support.validators import validate
from tests.support.waiting import until
from turnstream import Agent, File, connect, tool
from turnstream.engine.redaction import decisions
from turnstream.testing import Call, ScriptedModel


class Gate:
    def __init__(self):
        self.entered, self.opened, self.entries = asyncio.Event(), asyncio.Event(), 0

    async def enter(self):
        self.entries += 1
        self.entered.set()
        await self.opened.wait()


async def test_a_tool_that_is_running_ends_once_and_logs_nothing_of_the_text(rig, holders):
    gate = Gate()

    async def charge(card: str) -> str:
        """Charge a card."""
        await gate.enter()
        return f"Charged {card}"

    await rig.start(tools=[charge])
    session = await rig.session()
    running = asyncio.create_task(rig.run(session, call("charge", card=CARD)))
    await gate.entered.wait()

    await redact(rig, session)
    gate.opened.set()

    assert await running == "Heard 3 messages."
    assert (gate.entries, rig.model.requests[-1].messages[-1].text) == (1, "Charged [redacted]")
    await rig.feed(session)
    assert await holders() == []


async def test_an_answer_that_is_being_written_is_not_asked_for_twice_and_no_watcher_gets_the_text(rig, holders):
    gate = Gate()

    async def echo(request):
        await gate.enter()
        return f"Your card is {CARD}."

    session = await rig.session()
    rig.model.add(echo)
    running = asyncio.create_task(rig.run(session, CARD))
    await gate.entered.wait()

    await redact(rig, session)
    heard = await rig.api.listen(f"live.{session}.*")
    gate.opened.set()

    assert (await running, gate.entries) == ("Your card is [redacted].", 1)
    await rig.feed(session)
    assert heard
    assert "4111" not in json.dumps(heard)
    assert await holders() == []


async def test_only_an_approval_whose_arguments_changed_is_asked_for_again(rig):
    @tool(approval=True)
    async def charge(card: str) -> str:
        """Charge a card."""
        return f"Charged {card}"

    async def pending():
        return (await rig.state(session))["pendingApprovals"]

    await rig.start(tools=[charge])
    session = await rig.session()
    rig.model.add([Call("charge", card=CARD), Call("refund", order=7)])
    await rig.api.call(session, "prompt", message="go")

    async def both():
        return len(found := await pending()) == 2 and {one["toolName"]: one for one in found}

    before = await until(both, what="two approvals")

    await redact(rig, session)

    after = await both()
    assert after["refund"] == before["refund"]
    assert after["charge"]["args"] == {"card": "[redacted]"}
    with pytest.raises(Refused, match="conflict"):
        await rig.api.call(session, "approve", approvalId=before["charge"]["approvalId"], allow=True)
    for one in after.values():
        await rig.api.call(session, "approve", approvalId=one["approvalId"], allow=True)
    assert (await rig.settled(session))["outcome"] == "completed"


async def test_a_run_goes_on_by_itself_when_the_redaction_that_sealed_its_log_has_died(rig, monkeypatch):
    monkeypatch.setattr(decisions, "HOLD_MS", 50)
    await rig.start(only=("api", "fanout"))
    session = await rig.session()
    await rig.api.call(session, "prompt", message=CARD)
    await (await rig.store.logs.current(session)).commit(decisions.seal)

    await rig.start()

    assert (await rig.settled(session))["text"] == "Heard 1 messages."
    assert not (await rig.verify(session)).redacted


async def test_a_sub_agent_and_a_recorded_request_lose_it_too(office):
    helper = Agent(name="helper", description="Helps.", model=ScriptedModel(then=f"I checked {CARD}."))
    model = ScriptedModel(Call("helper", task=f"Check {CARD}"), then="Done.")
    instructions = f"Be brief. The house card is {CARD}. Be kind."
    boss = Agent(name="default", model=model, subagents=["helper"], instructions=instructions, record_requests=True)
    async with (
        replica(office.url, office.namespace, boss, helper),
        connect(office.url, namespace=office.namespace) as client,
    ):
        session = await client.create_session()
        await session.run(f"Please check {CARD}")
        await session.run("And thanks.")
        answers = [message for message in await session.messages() if message.role == "assistant"]
        bodies = [await session.get_request(answer.seq) for answer in answers]

        assert len((await session.redact(CARD)).sessions) == 2

        assert await holders_of(client._requester.nc, office.namespace) == []
        for answer, body in zip(answers, bodies, strict=True):
            assert await holders_of(client._requester.nc, office.namespace, answer.request_hash) == []
            assert await session.get_request(answer.seq) == body.replace(CARD, "[redacted]")


@pytest.mark.parametrize(("place", "secret"), [(1, "Pin 913"), (2, "No.")], ids=["task", "answer"])
async def test_a_short_message_goes_from_its_own_sub_agent_and_the_same_words_stay_elsewhere(office, place, secret):
    model = ScriptedModel(then="No.")
    helper = Agent(name="helper", description="Helps.", model=model, record_requests=True)
    script = [Call("helper", task="Pin 913"), "Done."]
    boss = Agent(name="default", model=ScriptedModel(*script * 3), subagents=["helper"])
    async with (
        replica(office.url, office.namespace, boss, helper),
        connect(office.url, namespace=office.namespace) as client,
    ):
        session, nc = await client.create_session(), client._requester.nc
        await session.run("Check it.")

        assert len((await session.redact(seq=(await session.messages())[place].seq)).sessions) == 2
        assert await holders_of(nc, office.namespace, secret) == []

        await session.run("Once more.")
        await session.run("And again.")
        assert len((await session.redact(seq=(await session.messages())[4 + place].seq)).sessions) == 2
        assert secret in repr((await session.messages())[8:])


@pytest.mark.parametrize("api", [ANTHROPIC, CHAT, RESPONSES])
@pytest.mark.parametrize("by", ["text", "seq"])
async def test_the_next_request_is_valid_in_the_middle_of_a_turn_with_signed_thinking(desk, server, api, by):  # noqa: F811
    @tool(approval=True)
    async def charge(card: str) -> str:
        """Charge a card."""
        return "Charged."

    calls = [{"id": "call_1", "name": "charge", "args": {"card": CARD}}]
    server.script({"thinking": f"Use {CARD}.", "text": f"I charge {CARD}.", "tool_calls": calls}, {"text": "Done."})
    session = await desk.start(model=server.config(api), tools=[charge], thinking_level="low")
    await session.prompt(message="Charge my card.")
    await session.logged("approval_requested")
    answer = (await session.get_messages())["messages"][-1]

    await session.redact(**({"text": CARD} if by == "text" else {"seq": answer["seq"]}), replacement="")
    await session.redact(text="Charge my card.", replacement="")
    [approval] = (await session.get_state())["pendingApprovals"]
    await session.approve(approvalId=approval["approvalId"], allow=True, args={"card": "on file"})

    assert (await session.logged("input_finished"))["outcome"] == "completed"
    validate(api, server.requests[-1])
    assert (len(server.requests), "4111" in json.dumps(server.requests[-1])) == (2, False)


@pytest.mark.parametrize("secret", ["Pin 913", "4111111111111111", "In the file"])
async def test_what_is_erased_whole_leaves_the_recorded_requests_too(desk, server, secret):  # noqa: F811
    async def charge(card: int) -> str:
        """Charge a card."""
        return "Charged."

    calls = [{"id": "call_1", "name": "charge", "args": {"card": 4111111111111111}}]
    server.script({"tool_calls": calls}, {"text": "Done."}, {"text": "More."})
    session = await desk.start(model=server.config(ANTHROPIC), tools=[charge], record_requests=True, workspace=True)
    await session.run("Pin 913", files=[File.of("a.txt", "In the file").raw])
    asked, called, *_ = (await session.get_messages())["messages"]
    what = {"Pin 913": {"seq": asked["seq"]}, "In the file": {"path": "/uploads/a.txt"}}

    await session.redact(**what.get(secret, {"seq": called["seq"]}), wait=True)

    assert await holders_of(desk.nc, desk.namespace, secret) == []
    await session.run("Go on.")
    last = (await session.get_messages())["messages"][-1]
    assert json.loads((await session.get_request(seq=last["seq"]))["body"]) == server.requests[-1]
