"""Guests, hosted and by value."""

import asyncio
import json

import pytest

from tests.support.desk import refusal, seen
from turnstream import Agent
from turnstream.agents.tools import remote
from turnstream.testing import Call, ScriptedModel

SPEC = {"name": "stamp", "description": "Stamps in violet.", "schema": {"type": "object"}}
DEFINITION = {"name": "notary", "instructions": "Be solemn.", "tools": [SPEC]}


@pytest.fixture(autouse=True)
def _a_short_silence(monkeypatch):
    monkeypatch.setattr(remote, "GUEST_SILENCE_S", 0.8)


async def guest(desk, session, token, *, stamps=True, **changes):
    """Serve a guest as a caller in any language would. Returns its reference, and its definition's subscription."""
    subject = f"{desk.namespace}.guest.{session.id}.{token}"

    async def describe(message):
        await message.respond(json.dumps(DEFINITION | changes).encode())

    async def stamp(message):
        await desk.nc.publish(message.reply, b'{"content": "Stamped."}')

    if stamps:
        await desk.nc.subscribe(f"{subject}.stamp", cb=stamp)
    return {"name": "notary", "token": token}, await desk.nc.subscribe(subject, cb=describe)


async def stored(session):
    return "".join((await session.get_commits())["commits"])


async def test_a_hosted_guest_answers_one_run_on_its_own_worker_with_the_shared_history(desk):
    session, model = await desk.start("Host."), ScriptedModel("Guest.")
    await desk.serve(Agent(name="critic", model=model, instructions="Be harsh."), only=["turns"])
    await session.run("One.", actor="Ann")

    assert (await session.run("Two.", agent="critic", actor="Bo"))["text"] == "Guest."
    await session.run("Three.")
    assert model.requests[0].system == "Be harsh."
    assert seen(model.requests[0]) == ["[Ann]: One.", "[The agent default answered:]\nHost.", "[Bo]: Two."]
    assert seen(desk.model.requests[1])[3:] == ["[The agent critic answered:]\nGuest.", "Three."]
    assert "harsh" not in await stored(session)


async def test_a_guest_by_value_brings_instructions_and_tools_and_none_of_it_is_logged(desk):
    session = await desk.start(Call("stamp"), instructions="Be kind.")
    reference, _ = await guest(desk, session, "t")
    await session.run(guest=reference)
    await session.run()

    asked = [(request.system, len(request.tools)) for request in desk.model.requests]
    assert asked == [("Be solemn.", 1), ("Be solemn.", 1), ("Be kind.", 0)]
    assert seen(desk.model.requests[1])[-1] == "Stamped."
    log = await stored(session)
    assert ("notary" in log, "solemn" in log, "violet" in log) == (True, False, False)


async def test_a_guest_by_value_may_name_only_the_hosts_models(desk):
    session = await desk.start()
    reference, _ = await guest(desk, session, "t", model="demo")

    assert "not configured" in (await session.run(guest=reference))["errorMessage"]


async def test_a_run_whose_guest_leaves_mid_call_goes_on_when_it_is_supplied_again(desk):
    session = await desk.start(Call("stamp"))
    reference, subscription = await guest(desk, session, "first", stamps=False)
    waiter = asyncio.create_task(session.run(guest=reference))
    await session.logged("tool_execution_start")
    await subscription.unsubscribe()
    await session.logged("run_suspended")
    assert (await session.get_state())["status"] == "awaiting_guest"
    assert "notary" in await refusal(session.resume_pending())

    reference, _ = await guest(desk, session, "second")
    resumed = await session.resume_pending(guest=reference, thinkingLevel="high", wait=True)
    assert resumed == await waiter | {"pending": True}
    assert (seen(desk.model.requests[1])[-1], desk.model.requests[1].thinking_level) == ("Stamped.", "high")


async def test_a_run_whose_guest_is_unusable_can_be_aborted(desk):
    session = await desk.start()
    reference, _ = await guest(desk, session, "t", tools="none")
    await session.prompt(message="Go.", guest=reference)
    await session.logged("run_suspended")
    await session.abort(wait=True)

    assert (await session.run())["outcome"] == "completed"
