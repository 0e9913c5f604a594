"""Waits, timers and sub-agents that one version begins, and the other finishes."""

import pytest

from tests.side_by_side.agents import agent
from tests.side_by_side.deployment import NEWER_FILES, PATIENCE_S
from tests.support.waiting import until
from turnstream import ToolContext
from turnstream.runtime import SERVICES

pytestmark = pytest.mark.slow

TEAM = ["lead", "helper"]


async def answers(site, session, count):
    """The text of each input's answer, once there are so many."""

    async def finished():
        texts = [event.get("text") for event in await site.api.events(session) if event["type"] == "input_finished"]
        return texts if len(texts) >= count and await site.is_idle(session) else None

    return await until(finished, what=f"{count} answers", timeout_s=PATIENCE_S)


async def question_of_child(site, parent):
    async def shown():
        return [event for event in await site.api.events(parent) if event.get("kind") == "question"]

    return (await until(shown, what="the sub-agent's question", timeout_s=PATIENCE_S))[0]


@pytest.mark.parametrize(("first", "second"), [("release", "checkout"), ("checkout", "release")])
async def test_waits_and_sub_agents_are_finished_by_the_other_version(site, first, second):
    services = await getattr(site, first)(*SERVICES, agents=TEAM)
    waits = dict([await site.started(prompt, "wait_started", agent="lead") for prompt in ("call job", "ask")])
    parent, child = await site.started("delegate ask", "wait_started", agent="lead")
    waits[parent] = await question_of_child(site, parent)
    background, approval = await site.started("dispatch call refund", "approval_requested", agent="lead")
    await answers(site, background, 1)
    await services.aclose()

    await getattr(site, second)(*SERVICES, agents=TEAM)
    for session, wait in waits.items():
        await site.api.call(session, "resolve", waitId=wait["waitId"], content="That.")
    await site.api.call(background, "approve", approvalId=approval["approvalId"], allow=True)

    assert await answers(site, background, 2) == [f"{first} answers", f"{second} answers"]
    for session in [*waits, child["childId"]]:
        assert await answers(site, session, 1) == [f"{second} answers"]
    for session in [*waits, background, child["childId"]]:
        await site.check(session, format=2)


async def test_the_release_fires_a_tools_timer_and_cron_lines_that_it_could_not_read_itself(site):
    services = await site.checkout(*SERVICES)
    by_tool, daily, weekends = await site.session("call remind"), await site.session(), await site.session()
    for session, line in [(daily, "@daily"), (weekends, "0 9 * * SAT-SUN")]:
        await site.api.call(session, "schedule", timerId="t", message="Hello.", cron=line)
    await services.aclose()

    await site.release(*SERVICES, ahead_s=8 * 86_400)

    for session, count in [(by_tool, 2), (daily, 1), (weekends, 1)]:
        assert (await answers(site, session, count))[-1] == "release answers"
        await site.check(session, format=2)
    assert len((await site.api.call(weekends, "get_state"))["timers"]) == 1


async def test_the_releases_workers_go_on_when_a_timer_ends_a_sub_agents_question(site):
    await site.checkout("api", "fanout", agents=TEAM)
    await site.release("turns", agents=TEAM)
    parent, _ = await site.started("delegate ask", "wait_started", agent="lead")
    await question_of_child(site, parent)
    await site.api.call(parent, "schedule", timerId="t", message="Hurry.", afterS=0)

    assert (await site.event(parent, "wait_ended"))["timerId"] == "t"
    assert await answers(site, parent, 1) == ["release answers"]
    await site.check(parent, format=2)


async def test_the_release_reads_and_goes_on_with_a_slowed_chain(site, monkeypatch):
    monkeypatch.setattr("turnstream.engine.waiting.pace.BURST", 0)

    async def again(ctx: ToolContext):
        await ctx.schedule("again", "call again", after_s=0)

    services = await site.checkout(*SERVICES, agents=[agent(tools=[again])])
    session, _ = await site.started("call again", "chain_slowed")
    count = len(await answers(site, session, 2))
    await services.aclose()

    await site.release(*SERVICES, ahead_s=3_600)

    assert (await answers(site, session, count + 1))[-1] == "release answers"
    await site.check(session, format=2)


async def test_a_budget_that_the_release_gave_a_sub_agent_needs_no_permits_and_a_new_one_raises_the_format(site):
    agents = ["thrifty", "helper"]
    services = await site.release(*SERVICES, agents=agents)
    old, approval = await site.started("delegate call refund", "approval_requested", agent="thrifty")
    await services.aclose()

    await site.checkout(*SERVICES, agents=agents)
    await site.api.call(old, "approve", approvalId=approval["approvalId"], allow=True)
    new = await site.session("delegate Hello.", agent="thrifty")

    assert await site.results(old) == ["checkout answers"]
    await site.check(old, format=2)
    await site.check(new, format=3)
    await site.check((await site.event(new, "wait_started"))["childId"], format=3)


async def test_the_release_does_not_give_up_on_a_sub_agent_that_it_cannot_read(site):
    services = await site.checkout(*SERVICES, agents=TEAM)
    parent, approval = await site.started("delegate call refund", "approval_requested", agent="lead")
    await site.api.call(approval["childId"], "steer", message="Read it.", files=NEWER_FILES)
    await services.aclose()

    services = await site.release(*SERVICES, agents=TEAM, ahead_s=3_600)  # It is time to look at the children.
    await until(lambda: "stored in format 3" in site.release_log(), timeout_s=PATIENCE_S)
    await services.aclose()

    await site.checkout(*SERVICES, agents=TEAM, ahead_s=3_600)
    await site.api.call(parent, "approve", approvalId=approval["approvalId"], allow=True)
    assert await site.results(parent) == ["checkout answers"]


async def test_the_release_reads_a_tree_that_was_closed_as_a_whole(site):
    services = await site.checkout(*SERVICES, agents=TEAM)
    parent = await site.session("delegate Hello.", agent="lead")
    child = (await site.event(parent, "wait_started"))["childId"]
    await site.api.call(parent, "close", wait=True)
    await site.event(child, "session_closed")
    await services.aclose()

    await site.release(*SERVICES, agents=TEAM)

    for session in (parent, child):
        assert (await site.api.call(session, "get_state"))["closed"]
        await site.check(session, format=2)
