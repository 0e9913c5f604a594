"""The tools of the workers under test. Each execution is journalled, and waits until the test opens the gate."""

import asyncio
import contextlib
import json
import os
import signal
import time
from pathlib import Path

from turnstream import ToolContext, tool


def _begin(name, ctx):
    folder = Path(ctx.metadata["folder"])
    with (folder / "journal").open("a") as journal:
        journal.write(json.dumps({"tool": name, "key": ctx.idempotency_key, "pid": os.getpid()}) + "\n")
    return folder / "gate"


async def _gated(name, ctx):
    gate = _begin(name, ctx)
    while not gate.exists():
        await asyncio.sleep(0.01)
    return f"done by {os.getpid()}"


async def quick(ctx: ToolContext) -> str:
    """Finishes at once."""
    _begin("quick", ctx)
    return f"done by {os.getpid()}"


async def gated(ctx: ToolContext) -> str:
    """Waits for the gate."""
    return await _gated("gated", ctx)


@tool(at_most_once=True)
async def once(ctx: ToolContext) -> str:
    """Waits for the gate, and must not run again."""
    return await _gated("once", ctx)


async def outer(ctx: ToolContext) -> str:
    """Makes a nested call and an entry, and then waits for the gate."""
    nested = await ctx.call("quick")
    await ctx.append_entry("progress", nested.result.text)
    return await _gated("outer", ctx)


async def writer(ctx: ToolContext) -> str:
    """Waits for the gate, and then tries to write."""
    try:
        done = await _gated("writer", ctx)
        await ctx.append_entry("written", os.getpid())
        return done
    finally:
        _begin("writer ended", ctx)


def blocking(ctx: ToolContext) -> str:
    """Waits for the gate without yielding."""
    gate = _begin("blocking", ctx)
    while not gate.exists():
        time.sleep(0.01)
    return f"done by {os.getpid()}"


async def hogging(ctx: ToolContext) -> str:
    """Waits for the gate with the event loop blocked."""
    return blocking(ctx)


async def clinging(ctx: ToolContext) -> str:
    """Ignores its cancellation, and leaves a thread behind."""
    _begin("clinging", ctx)
    while True:
        with contextlib.suppress(BaseException):
            await asyncio.to_thread(time.sleep, 600)


async def fatal(ctx: ToolContext) -> str:
    """Kills its own worker."""
    _begin("fatal", ctx)
    os.kill(os.getpid(), signal.SIGKILL)


TOOLS = [quick, gated, once, outer, writer, blocking, hogging, clinging, fatal]
