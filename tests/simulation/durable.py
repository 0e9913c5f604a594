"""A durable tool for the simulation, and what must hold of it."""

import asyncio
from collections import defaultdict

from tests.simulation import redaction
from tests.simulation.loop import PROCESS
from turnstream.agents import tool
from turnstream.protocol.tools import ToolContext

BRANCHES = (("look", "ask"), ("pay", "job"), ("look", "pay"))


@tool(durable=True)
async def errand(ctx: ToolContext):
    """Three branches, two at a time. Each execution notes the order in which it was given their results."""
    two, order = asyncio.Semaphore(2), []
    PROCESS.get().world.replays.append((ctx.session_id, ctx.tool_call_id, order))

    async def branch(number, names):
        async with two:
            for name in names:
                reply = await ctx.call(name)
                order.append((number, name, reply.text.replace(*redaction.COMMON)))

    await asyncio.gather(*(branch(number, names) for number, names in enumerate(BRANCHES)))
    return "The errand is done."


def every_replay_goes_the_same_way(world, logs):
    executions = defaultdict(list)
    for session_id, call_id, order in world.replays if not world.forgotten else ():
        executions[session_id, call_id].append(order)
    for (session_id, call_id), orders in executions.items():
        longest = max(orders, key=len)
        if any(order != longest[: len(order)] for order in orders):
            yield f"{session_id}: {call_id} was given its results in different orders."
    for log in logs.values():
        for end in (one for one in log.of("tool_execution_end") if one["toolName"] == "errand"):
            made = [one for one in log.of("tool_execution_start") if one.get("parentToolCallId") == end["toolCallId"]]
            if len(made) > sum(map(len, BRANCHES)):
                yield f"{log.id}: {end['toolCallId']} made {len(made)} calls, so it repeated one."
            if "other calls than before" in end["result"]["content"][0]["text"]:
                yield f"{log.id}: the replay of {end['toolCallId']} differed."
