"""Calls that wait for a person."""

import asyncio
from functools import partial
from typing import Annotated

import pytest
from pydantic import Field

from tests.support.desk import refusal, seen
from turnstream import Agent, AskApproval, Hooks, ToolContext, tool
from turnstream.store.lifecycle.importing import import_session
from turnstream.testing import Call, ScriptedModel


@pytest.fixture
def refunds():
    return []


@pytest.fixture
def refund(refunds):
    async def refund(order: int) -> str:
        refunds.append(order)
        return "Refunded."

    return refund


async def asked(session):
    await session.prompt(message="Go.")
    return (await session.logged("approval_requested"))["approvalId"]


async def test_an_imported_approval_names_the_session_that_is_to_be_answered(desk, refund):
    agent = Agent(name="default", model=ScriptedModel(Call("refund", order=7)), tools=[tool(refund, approval=True)])
    async with desk.replica(agent) as services:
        original = await desk.session()
        approval_id = await asked(original)
        commits = map(str.encode, (await original.get_commits())["commits"])
        copy = await import_session(services.store, commits, lambda _: None)

        [pending] = (await desk.call(copy, "get_state"))["pendingApprovals"]
    assert (pending["sessionId"], pending["approvalId"]) == (copy, approval_id)


async def test_an_approval_outlasts_every_service_and_given_twice_runs_the_tool_once(desk, refund, refunds):
    lookups = []

    async def lookup() -> str:
        lookups.append(1)
        return "Found."

    model = ScriptedModel([Call("refund", order=7), Call("lookup")], "Done.")
    agent = Agent(name="default", model=model, tools=[tool(refund, approval=True), lookup])
    async with desk.replica(agent):
        session = await desk.session()
        approval = await asked(session)
        await session.logged("tool_execution_end")
    await desk.serve(agent)
    await session.prompt(message="Hello?", streamingBehavior="steer")
    state = await session.get_state()
    assert (state["status"], state["pendingApprovals"][0]["args"], refunds) == ("awaiting_approval", {"order": 7}, [])

    await asyncio.gather(*(session.approve(approvalId=approval, allow=True, actor="Ann") for _ in range(2)))
    await session.logged("agent_settled")
    assert (refunds, lookups) == ([7], [1])
    assert seen(model.requests[1])[2:] == ["Refunded.", "Found.", "Hello?"]
    assert [(e["decision"], e["actor"]) for e in await session.events("approval_resolved")] == [("approved", "Ann")]
    assert (await refusal(session.approve(approvalId=approval, allow=False))).startswith("conflict")


async def test_an_approved_call_starts_while_another_of_its_batch_still_runs(desk, refund, refunds):
    release = asyncio.Event()

    async def slow() -> None:
        await release.wait()

    session = await desk.start([Call("slow"), Call("refund", order=7)], tools=[slow, tool(refund, approval=True)])
    await session.approve(approvalId=await asked(session), allow=True)

    assert (await session.logged("tool_execution_end"))["toolName"] == "refund"
    release.set()
    await session.logged("agent_settled")
    assert refunds == [7]


async def test_a_denial_and_its_reason_are_a_result_for_the_model(desk, refund, refunds):
    session = await desk.start(Call("refund", order=7), tools=[tool(refund, approval=True)])
    await session.approve(approvalId=await asked(session), allow=False, reason="Too late.")
    await session.logged("agent_settled")

    assert (seen(desk.model.requests[1])[-1], refunds) == ("Not run: the approval was denied. Reason: Too late.", [])


async def test_an_approval_that_a_hook_asked_for_expires_by_itself(desk, refund, refunds):
    hooks = Hooks(pre_tool_use=lambda ctx, call: AskApproval("A large sum.", timeout_s=0.05))
    session = await desk.start(Call("refund", order=7), tools=[refund], hooks=hooks)

    assert (await session.run())["outcome"] == "completed"
    request = await session.logged("approval_requested")
    assert (request["reason"], request["expiresAt"]) == ("A large sum.", request["time"] + 50)
    assert ("expired" in seen(desk.model.requests[1])[-1], refunds) == (True, [])
    assert "expired" in await refusal(session.approve(approvalId=request["approvalId"], allow=True))


@pytest.mark.parametrize("command", ["abort", "close"])
async def test_abort_and_close_resolve_a_pending_approval(desk, refund, refunds, command):
    session = await desk.start(Call("refund", order=7), tools=[tool(refund, approval=True)])
    approval = await asked(session)
    await getattr(session, command)(wait=True)

    assert [event["decision"] for event in await session.events("approval_resolved")] == ["aborted"]
    assert (await refusal(session.approve(approvalId=approval, allow=True))).startswith("conflict")
    assert ((await session.get_state())["pendingApprovals"], refunds) == ([], [])


async def test_a_nested_call_cannot_get_round_an_approval(desk, refund, refunds):
    async def outer(ctx: ToolContext):
        return await ctx.call("refund", order=7)

    session = await desk.start(Call("outer"), tools=[outer, tool(refund, approval=True)])
    await session.run()

    assert ("needs an approval" in seen(desk.model.requests[1])[-1], refunds) == (True, [])


async def test_an_approvers_arguments_are_checked_then_run_and_told_to_the_model(desk):
    seen_by_hook = []

    @tool(approval=True)
    async def pay(cents: int) -> str:
        """Pay."""
        return f"paid {cents}"

    def screen(ctx, call):
        seen_by_hook.append(call.arguments["cents"])

    session = await desk.start(Call("pay", cents=9_000), tools=[pay], hooks=Hooks(pre_tool_use=screen))
    await session.prompt(message="Pay.")
    approve = partial(
        session.approve, approvalId=(await session.logged("approval_requested"))["approvalId"], allow=True
    )

    assert (await refusal(approve(args={"cents": "half"}))).startswith("invalid_request")
    await approve(args={"cents": 4_500})
    await approve(args={"cents": 4_500})
    assert (await refusal(approve())).startswith("conflict")

    await session.logged("agent_settled")
    [resolved], [ended] = await session.events("approval_resolved"), await session.events("tool_execution_end")
    assert resolved["args"] == ended["args"] == {"cents": 4_500}
    assert seen_by_hook == [9_000, 4_500]
    assert desk.model.requests[-1].messages[-1].text == (
        """[The approver changed this call's arguments to {"cents":4500}]\npaid 4500"""
    )


async def deployed_while_asking(desk, old, *new):
    """A session whose call of `pay` was shown under the old tool, and is answered under the new ones."""
    model = ScriptedModel(Call("pay", cents=5), then="Done.")
    async with desk.replica(Agent(name="default", model=model, tools=[tool(old, name="pay", approval=True)])):
        session = await desk.session()
        approval_id = await asked(session)
    await desk.serve(Agent(name="default", model=model, tools=[tool(one, name="pay", approval=True) for one in new]))
    return session, approval_id


def pay_once(cents: int = 0, times: int = 1):
    return cents * times


def pay_twice(cents: int = 0, times: int = 2):
    return cents * times


def pay_with_fee(cents: int = 0, times: int = 1, fee: int = 5):
    return cents * times + fee


@pytest.mark.parametrize(("new", "shown"), [(pay_twice, '{"times":2}'), (pay_with_fee, '{"times":1,"fee":5}')])
async def test_a_deploy_that_changes_what_an_approved_call_does_asks_again(desk, new, shown):
    session, approval_id = await deployed_while_asking(desk, pay_once, new)
    await session.approve(approvalId=approval_id, allow=True)

    again = await session.logged("approval_requested", 2)
    assert shown in again["reason"] and not await session.events("tool_execution_end")
    await session.approve(approvalId=again["approvalId"], allow=True)
    assert (await session.logged("tool_execution_end"))["result"]["content"][0]["text"] == "10"


async def test_new_words_or_a_default_that_the_call_does_not_use_ask_nobody_again(desk):
    def reworded(cents: Annotated[int, Field(description="The amount.")] = 99, times: int = 1):
        """Pay."""
        return cents * times

    session, approval_id = await deployed_while_asking(desk, pay_once, reworded)
    await session.approve(approvalId=approval_id, allow=True)

    assert (await session.logged("tool_execution_end"))["result"]["content"][0]["text"] == "5"


@pytest.mark.parametrize(("new", "cause"), [([], "no tool named pay"), ([lambda euros: None], "euros")])
async def test_approve_says_when_the_call_can_no_longer_run_and_leaves_it_to_be_denied(desk, new, cause):
    session, approval_id = await deployed_while_asking(desk, pay_once, *new)

    refused = await refusal(session.approve(approvalId=approval_id, allow=True))
    assert "can no longer run" in refused and cause in refused
    await session.approve(approvalId=approval_id, allow=False)
    await session.logged("agent_settled")


async def test_an_approvers_arguments_that_a_hook_changes_are_shown_again(desk):
    hooks = Hooks(pre_tool_use=lambda ctx, call: {"cents": call.arguments["cents"] + 1})
    session = await desk.start(Call("pay", cents=5), tools=[tool(pay_once, name="pay", approval=True)], hooks=hooks)
    await session.approve(approvalId=await asked(session), allow=True, args={"cents": 2})

    again = await session.logged("approval_requested", 2)
    await session.approve(approvalId=again["approvalId"], allow=True)
    await session.logged("agent_settled")
    assert again["args"] == {"cents": 3} and seen(desk.model.requests[1])[-1].endswith('{"cents":3}]\n3')
