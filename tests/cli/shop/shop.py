"""The tools of the agent that the command line's tests talk to."""

import asyncio
from pathlib import Path

from turnstream import Capability, ToolContext, tool


async def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


async def echo(text: str) -> str:
    """Say it back."""
    return text


async def hold(until: str) -> str:
    """Wait until a file exists."""
    while not Path(until).exists():
        await asyncio.sleep(0.01)
    return "released"


@tool(approval=True)
async def refund(order: int) -> str:
    """Refund an order."""
    return f"refunded {order}"


@tool(durable=True)
async def settle(ctx: ToolContext) -> str:
    """Ask which order, and refund it."""
    order = await ctx.call("ask_user", question="Which order?")
    return (await ctx.call("refund", order=int(order.text))).text


def greet(args):
    """Say hello."""
    return f"Good day, {args}."


manners = Capability(commands=[greet])
