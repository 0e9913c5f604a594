"""Waits, timers, sub-agents and retry. The release refuses their sessions, loses nothing, and reads the events."""

import pytest

from tests.side_by_side.agents import default_agent
from tests.support.stack import Refused
from turnstream import Agent, Budget, Defer, ToolContext, tool
from turnstream.runtime import SERVICES
from turnstream.testing import Call, ModelError, ScriptedModel

pytestmark = pytest.mark.slow


def answer(request):
    return {
        "job": Call("job"),
        "question": Call("ask_user", question="Which?"),
        "client": Call("own"),
        "agent": Call("asking", task="question"),
    }.get(request.messages[-1].text, "Done.")


def agents():
    job = tool(lambda: Defer(), name="job")
    model = ScriptedModel(then=answer)
    return [
        default_agent(),
        Agent(name="lead", model=model, tools=[job], ask_user=True, client_tools=True, subagents=["asking"]),
        Agent(name="asking", model=model, ask_user=True),
        Agent(name="flaky", model=ScriptedModel(ModelError("final", "Down."), then="Done.")),
    ]


async def test_a_rollback_neither_acts_on_a_wait_or_a_timer_nor_loses_one(site):
    services, api, waits = await site.checkout(*SERVICES, agents=agents()), site.api, {}
    for kind in ("job", "question", "client", "agent"):
        session = await site.session(agent="lead")
        await api.call(session, "prompt", message=kind, **{"tools": [{"name": "own"}]} if kind == "client" else {})
        waits[session] = await site.event(session, "wait_started")
    timed, plain = await site.session("Hello."), await site.session("Hello.")
    await api.call(timed, "schedule", timerId="t", message="Hello.", afterS=1)
    await services.aclose()

    old = await site.release(*SERVICES, archive_after_s=0.1)
    for session in [*waits, timed]:
        with pytest.raises(Refused, match="stored in format 2"):
            await api.call(session, "abort")
    assert await site.run(plain, "Hello.") == "release answers"
    await site.archived(plain)  # So the old sweep has been round.
    await old.aclose()

    await site.checkout(*SERVICES, agents=agents())
    await site.event(timed, "timer_fired")
    for wait in waits.values():
        question = await site.event(wait["childId"], "wait_started") if "childId" in wait else wait
        await api.call(question["sessionId"], "resolve", waitId=question["waitId"], content="That.")
    for session in [*waits, timed]:
        await site.results(session)
        await site.check(session, formats={1, 2})
    await site.check(wait["childId"], formats={1, 2})


async def test_the_release_reads_the_events_of_a_run_that_was_retried(site):
    await site.checkout(*SERVICES, agents=agents())
    session = await site.session(agent="flaky")
    await site.api.call(session, "prompt", message="Hello.", wait=True)
    await site.results(session)

    assert (await site.api.call(session, "retry", wait=True))["outcome"] == "completed"

    await site.results(session)
    await site.check(session, formats={1, 2})


async def test_the_release_reads_the_events_of_a_slowed_chain_and_of_a_tree_with_a_budget(site, monkeypatch):
    async def again(ctx: ToolContext):
        await ctx.schedule("again", "Again.", after_s=0)

    monkeypatch.setattr("turnstream.engine.pace.BURST", 0)
    loops = ScriptedModel(then=lambda request: Call("again") if request.messages[-1].role == "user" else "Later.")
    delegates = ScriptedModel(Call("default", task="Hello."), "Done.")
    looping = Agent(name="looping", model=loops, tools=[again])
    lead = Agent(name="lead", model=delegates, subagents=["default"], budget=Budget(run_tokens=100_000))
    await site.checkout(*SERVICES, agents=[default_agent(), looping, lead])

    chain, tree = await site.session("Go.", agent="looping"), await site.session("Go.", agent="lead")
    await site.event(chain, "chain_slowed")
    await site.api.call(chain, "close", wait=True)

    await site.check(chain, formats={1, 2})
    await site.check(tree, formats={1, 2, 3})
