"""The agents of the errands. A message is a tag, a colon, and the tools to call.

`helper+job` hands the order `job` to the sub-agent, and `background+job` does so without waiting.
"""

import asyncio
import re
import secrets

from turnstream import Agent, Defer, tool
from turnstream.providers import LocalModel, ModelError

ORDERS = re.compile(r"(e\d+): (.*)")


@tool
async def job():
    """Its result comes later."""
    return Defer()


@tool
async def brief_job():
    """Nobody gives its result."""
    return Defer(timeout_s=6)


SCRIPT = """
import asyncio
order = []
async def row(n):
    order.append(await count(n=n))
await asyncio.gather(*[row(n) for n in range(4)])
await sign(order=order)
await count(n=4)
order
"""


@tool(approval=True)
async def sign(order: list[int]):
    """The script shows in what order its calls ended, so a replay in another order asks for another call."""


async def count(n: int):
    await asyncio.sleep(0.8 - 0.2 * n)
    return n


def make_agents(folder):
    class Planner(LocalModel):
        async def answer(self, request, draft):
            last = request.messages[-1]
            found = ORDERS.match(last.text) if last.role == "user" else None
            tag, orders = found.groups() if found else ("", "")
            await asyncio.sleep(0.2)
            if orders == "outage" and not (folder / f"{tag}.over").exists():
                raise ModelError("final", "The provider is down.")
            await draft.say(f"Answer {secrets.token_hex(4)}.")
            for position, order in enumerate(orders.removeprefix("outage").split()):
                name, _, handed_on = order.partition("+")
                arguments = {"question": "Which?"} if name == "ask_user" else {}
                if name == "run_code":
                    arguments = {"code": SCRIPT}
                if name in ("helper", "background"):
                    name, arguments = "helper", {"task": f"{tag}: {handed_on}", "background": name == "background"}
                await draft.call(name, arguments, id=f"call_{position}")

    shared = {"model": Planner(id="planner"), "tools": [job, brief_job, count, sign], "ask_user": True}
    return [Agent(name="planner", subagents=["helper"], code=True, **shared), Agent(name="helper", **shared)]
