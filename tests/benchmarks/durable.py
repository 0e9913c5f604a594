"""What scripts and nested calls cost, and a durable tool that fans out to sub-agents."""

import asyncio
import tempfile
import time
from pathlib import Path
from statistics import median

import turnstream
from tests.benchmarks.children import think_for_a_second
from tests.support.nats import NatsServer
from turnstream.testing import Call, ScriptedModel

CHILDREN, AT_ONCE = 200, 10


async def add(a: int, b: int) -> int:
    return a + b


@turnstream.tool(approval=True)
async def sign() -> None:
    pass


@turnstream.tool(durable=True)
async def fan_out(ctx: turnstream.ToolContext) -> int:
    slots = asyncio.Semaphore(AT_ONCE)

    async def one(number):
        async with slots:
            return (await ctx.call("helper", task=f"Task {number}.")).text

    return (await asyncio.gather(*map(one, range(CHILDREN)))).count("Found.")


def obey(request):
    if (last := request.messages[-1]).role != "user":
        return last.text
    return {"add": Call("add", a=1, b=2), "fan out": Call("fan_out")}.get(last.text, Call("run_code", code=last.text))


def loop_of(count, then=""):
    return f"total = 0\nfor _ in range({count}):\n    total = await add(a=total, b=1)\n{then}\ntotal"


async def timed(client, prompt, expected):
    session, began = await client.create_session(), time.perf_counter()
    assert (await session.run(prompt)).text == str(expected)
    return time.perf_counter() - began


async def replayed(client, count):
    """From an approval after the last call, when the script has been stopped, to the answer."""
    session = await client.create_session()
    run = asyncio.ensure_future(session.run(loop_of(count, "await sign()")))
    while not (pending := (await session.get_state()).pending_approvals):
        await asyncio.sleep(0.2)
    await asyncio.sleep(1)
    began = time.perf_counter()
    await session.approve(pending[0].approval_id, allow=True)
    assert (await run).text == str(count)
    return time.perf_counter() - began


def compare(what, pairs):
    first, second = (median(times) for times in zip(*pairs, strict=True))
    print(f"{what}: {first * 1000:,.1f} ms against {second * 1000:,.1f} ms, or {first / second:.2f} times as long")


async def main(rounds):
    tools = [add, sign, fan_out]
    lead = turnstream.Agent(
        name="default", model=ScriptedModel(then=obey), tools=tools, subagents=["helper"], code=True
    )
    helper = turnstream.Agent(name="helper", model=ScriptedModel(then=think_for_a_second))
    with (
        tempfile.TemporaryDirectory(prefix="turnstream-benchmark-") as folder,
        NatsServer(Path(folder), "jetstream { sync_interval: always }") as server,
    ):
        async with turnstream.serve([lead, helper], nats=server.url) as client:
            pairs = [(await timed(client, "1 + 2", 3), await timed(client, "add", 3)) for _ in range(20 * rounds)]
            compare("a script that returns 1 + 2, and a plain call", pairs)
            pairs = [[await timed(client, loop_of(n), n) for n in (1_000, 100)] for _ in range(rounds)]
            compare("a script of 1,000 calls, and one of 100", pairs)
            compare("their replays", [[await replayed(client, n) for n in (1_000, 100)] for _ in range(rounds)])
            print(f"{CHILDREN} sub-agents, {AT_ONCE} at a time: {await timed(client, 'fan out', CHILDREN):.1f} s")
