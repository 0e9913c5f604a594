"""A durable tool that waits, beside the release's processes."""

import pytest

from tests.side_by_side.agents import agent, refund
from tests.side_by_side.deployment import PATIENCE_S
from tests.support.waiting import until
from turnstream import ToolContext, tool
from turnstream.runtime import SERVICES

pytestmark = pytest.mark.slow


@tool(durable=True)
async def settle(ctx: ToolContext) -> str:
    return (await ctx.call("refund")).text


@tool(durable=True)
async def alone() -> str:
    return "Done."


AGENTS = [agent(tools=[settle, alone, refund])]


async def test_the_release_leaves_a_waiting_durable_tool_alone(site):
    services = await site.checkout(*SERVICES, agents=AGENTS)
    without_calls = await site.session("call alone")
    session, approval = await site.started("call settle", "approval_requested")
    await services.aclose()

    await site.checkout("api", "fanout", agents=AGENTS)
    old_workers = await site.release("turns")
    await site.api.call(session, "approve", approvalId=approval["approvalId"], allow=True)
    await until(lambda: "stored in format 3" in site.release_log(), timeout_s=PATIENCE_S)
    await old_workers.aclose()
    await site.checkout("turns", agents=AGENTS)

    await site.event(session, "agent_settled")
    assert await site.results(session) == ["checkout: refunded 100"] * 2
    await site.check(session, format=3)
    await site.check(without_calls, format=1)
