"""Agents that hand tasks to others, with real services."""

import asyncio

import pytest

from tests.support.desk import Session, refusal
from tests.support.stack import replica
from tests.support.waiting import until
from turnstream import Agent, Budget, ConfigError, Price, Storage, ToolContext, Workers, tool
from turnstream.protocol.messages import Usage
from turnstream.testing import Call, Hold, ScriptedModel


def hand_over(count=1, **args):
    def answer(request):
        last = request.messages[-1]
        return [Call("helper", task=f"Task {n}.", **args) for n in range(count)] if last.text == "Go." else "Done."

    return Agent(name="default", model=ScriptedModel(then=answer), subagents=["helper"])


def helper(*answers, **settings):
    model = ScriptedModel(*answers, then=lambda request: f"Did {request.messages[0].text}")
    return Agent(name="helper", model=model, description="Helps.", **settings)


async def child_of(desk, parent):
    child = Session(desk, (await parent.logged("wait_started"))["childId"])

    async def exists():
        return child.id in [info["sessionId"] for info in (await desk.request("list", {}))["sessions"]]

    await until(exists)
    return child


async def test_parents_that_fill_max_runs_get_their_childrens_answers_in_call_order(desk, nats_url):
    async with replica(nats_url, desk.namespace, hand_over(3), helper(), workers=Workers(max_runs=1)):
        parents = [await desk.session(metadata={"ticket": n}) for n in range(2)]
        await asyncio.gather(*(parent.run() for parent in parents))

        assert (await parents[1].texts())[2:] == ["Did Task 0.", "Did Task 1.", "Did Task 2.", "Done."]
        wait, child = await parents[1].logged("wait_started"), await child_of(desk, parents[1])
        state = await child.get_state()
    assert state["spawnedBy"] == {"sessionId": parents[1].id, "toolCallId": wait["toolCallId"]}
    assert (state["agent"], state["metadata"]) == ("helper", {"ticket": 1})


async def test_a_sub_agent_on_another_worker_is_offered_by_its_description(desk):
    await desk.serve(helper())
    await desk.serve(lead := hand_over())

    await (await desk.session()).run()

    assert [(spec.name, spec.description) for spec in lead.model.requests[0].tools] == [("helper", "Helps.")]


async def test_a_sub_agent_that_nobody_hosts_is_an_error_result(desk):
    await desk.serve(hand_over())
    parent = await desk.session()

    await parent.run()

    assert "No agent named 'helper' is hosted." in (await parent.texts())[2]


async def test_a_background_answer_wakes_its_archived_parent(desk):
    await desk.serve(
        hand_over(background=True), helper([hold := Hold(), "Found."]), storage=Storage(archive_after_s=0.1)
    )
    parent = await desk.session()
    await parent.run()

    async def archived():
        return (await desk.request("list", {"agent": "default", "archived": True}))["sessions"]

    await until(archived)
    hold.release()

    await parent.logged("agent_settled", 2)
    assert (await parent.texts())[-2].endswith("reports:]\nFound.")


async def test_a_childs_approval_is_answered_in_the_parent_with_other_arguments(desk):
    async def refund(cents: int) -> str:
        return f"refunded {cents}"

    await desk.serve(hand_over(), helper(Call("refund", cents=9_000), tools=[tool(refund, approval=True)]))
    parent = await desk.session()
    await parent.prompt(message="Go.")
    shown = await parent.logged("approval_requested")
    child, answer = Session(desk, shown["childId"]), {"approvalId": shown["approvalId"], "allow": True}

    assert "invalid_request" in await refusal(parent.approve(**answer, args={"cents": "half"}))
    for session in (parent, parent, child):
        await session.approve(**answer, args={"cents": 4_500})
    assert "conflict" in await refusal(parent.approve(**answer | {"allow": False}))

    await parent.logged("agent_settled")
    assert (await child.texts())[2].endswith("refunded 4500")
    assert [event["args"] for event in await parent.events("approval_resolved")] == [{"cents": 4_500}]


async def test_an_abort_reaches_the_child(desk):
    await desk.serve(hand_over(), helper(hold := Hold()))
    parent = await desk.session()
    await parent.prompt(message="Go.")
    await hold.reached()

    await parent.abort(wait=True)

    assert (await (await child_of(desk, parent)).logged("agent_settled"))["aborted"]


async def test_a_parent_goes_on_when_its_child_is_deleted(desk):
    await desk.serve(hand_over(), helper(Call("ask_user", question="Which?"), ask_user=True))
    parent = await desk.session()
    await parent.prompt(message="Go.")
    await parent.logged("wait_started", 2)

    await (await child_of(desk, parent)).delete()

    assert (await parent.logged("input_finished"))["outcome"] == "completed"
    assert (await parent.get_state())["waits"] == []


async def test_a_delete_erases_the_children_that_work_and_those_that_have_finished(desk):
    await desk.serve(hand_over(2), helper(hold := Hold()))
    parent = await desk.session()
    await parent.prompt(message="Go.")
    await hold.reached()
    await parent.logged("wait_ended")

    await parent.delete(wait=True)

    assert (await desk.request("list", {}))["sessions"] == []


def test_an_agent_cannot_be_its_own_sub_agent():
    with pytest.raises(ConfigError, match="its own sub-agent"):
        Agent(name="default", subagents=["default"])


@pytest.mark.parametrize("budget", [Budget(run_tokens=10_000), Budget(run_cost=10)], ids=["tokens", "money"])
async def test_one_budget_bounds_a_tree_that_would_never_stop_splitting_its_task(desk, nats_url, budget):
    def split(request):
        parts = [Call(request.tools[0].name, task="A part.")] * 5 if request.messages[-1].role == "user" else ["Done."]
        return [*parts, Usage(input=900, output=100, total_tokens=1_000)]

    model = ScriptedModel(then=split, price=Price(input=1_000, output=1_000))
    agent = Agent(name="default", model=model, subagents=["helper"], budget=budget)
    other = Agent(name="helper", model=model, subagents=["default"])
    async with replica(nats_url, desk.namespace, agent, other, workers=Workers(max_runs=2)):
        finished = await (await desk.session()).run()

    assert (finished["errorCode"], finished["usage"]["cost"], len(model.requests)) == ("budget_exceeded", 10, 10)


async def test_closing_a_parent_cancels_the_timer_of_a_child_that_has_answered(desk):
    async def watch(ctx: ToolContext):
        await ctx.schedule("watch", "Look.", cron="@yearly")

    await desk.serve(hand_over(), helper(Call("watch"), tools=[watch]))
    parent = await desk.session()
    await parent.run()

    await parent.close()

    assert (await (await child_of(desk, parent)).logged("timer_cancelled"))["reason"] == "closed"


async def test_a_tool_that_keeps_setting_a_timer_is_slowed(desk, monkeypatch):
    async def again(ctx: ToolContext):
        await ctx.schedule("again", "Again.", after_s=0)

    monkeypatch.setattr("turnstream.engine.waiting.pace.BURST", 2)
    model = ScriptedModel(then=lambda request: Call("again") if request.messages[-1].role == "user" else "Later.")
    await desk.serve(Agent(name="default", model=model, tools=[again]))
    session = await desk.session()

    await session.run()

    slowed = await session.logged("chain_slowed")
    assert [timer["dueAt"] for timer in (await session.get_state())["timers"]] == [slowed["until"]]
