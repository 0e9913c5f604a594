"""The agent of a trial. Its model and tools sign their work with the process id, and the tools keep a journal."""

import asyncio
import json
import os
import re
import threading
import time

from turnstream import Agent, ToolContext, tool
from turnstream.agents import Compaction, Hooks
from turnstream.protocol.messages import Usage
from turnstream.providers import LocalModel
from turnstream.scheduling.claims import LaneClaim

INSTRUCTIONS = "Do as the last message says."
ORDER = re.compile(r"\bt\d+ \d+(?: plain| once| nested| threaded)*")
SLOW_HOOK_S = 1.2

_this_thread = threading.local()


class Obedient(LocalModel):
    """An order is a tag, a pause in ms, and the tools to call. The final answer repeats the tag."""

    async def answer(self, request, draft):
        orders = ORDER.findall("\n".join(message.text for message in request.messages if message.role == "user"))
        if not request.system.startswith(INSTRUCTIONS):
            await asyncio.sleep(0.3)
            await draft.say(f"The last order was {''.join(orders[-1:])}.")
            return
        tag, pause_ms, *tools = orders[-1].split()
        await draft.say(f"pid={os.getpid()} ")
        await asyncio.sleep(int(pause_ms) / 1000)
        if tools and request.messages[-1].role == "user":
            for position, name in enumerate(tools):
                await draft.call(name, {"pause_ms": int(pause_ms) * (position + 1)}, id=f"call_{position}")
        else:
            await draft.say(tag)
        tokens = 100 * len(request.messages)
        draft.usage = Usage(input=tokens, total_tokens=tokens)


def watch_claim_checks():
    """Note each check that finds a claim fresh, for as long as its thread goes on without awaiting anything.

    A process can be frozen between that check and a tool's first line. The journal has both times, so that this one
    window, which no worker can close, is told apart from a check that is missing or comes too early.
    """
    is_fresh = LaneClaim.is_fresh.fget

    def watched(claim):
        checked_ms = time.time_ns() // 10**6
        if fresh := is_fresh(claim):
            _this_thread.check = {"holder": claim.holder, "checked": checked_ms}
            if threading.current_thread() is threading.main_thread():
                asyncio.get_running_loop().call_soon(vars(_this_thread).clear)
        return fresh

    LaneClaim.is_fresh = property(watched)


def make_agent(journal):
    def begin(ctx):
        """The journal has each execution's start. One that is frozen later may overlap its successor's."""
        entry = {"key": ctx.idempotency_key, "session": ctx.session_id, "run": ctx.run_id, "pid": os.getpid()}
        entry |= {"time": time.time_ns() // 10**6, **vars(_this_thread).get("check", {})}
        with journal.open("a") as file:
            file.write(json.dumps(entry) + "\n")
        return f"pid={os.getpid()} {ctx.idempotency_key}"

    @tool
    async def plain(pause_ms: int, ctx: ToolContext) -> str:
        """May run again."""
        return await asyncio.sleep(pause_ms / 1000, begin(ctx))

    @tool(at_most_once=True)
    async def once(pause_ms: int, ctx: ToolContext) -> str:
        """Must not run again."""
        return await asyncio.sleep(pause_ms / 1000, begin(ctx))

    @tool
    async def nested(pause_ms: int, ctx: ToolContext) -> str:
        """Calls another tool first, and writes its result to a file too."""
        signature = begin(ctx)
        await ctx.call("plain", pause_ms=0)
        await ctx.files.write(f"/{ctx.idempotency_key}", signature)
        return await asyncio.sleep(pause_ms / 1000, signature)

    @tool
    def threaded(pause_ms: int, ctx: ToolContext) -> str:
        """Runs in a thread."""
        signature = begin(ctx)
        time.sleep(pause_ms / 1000)
        return signature

    async def pre_tool_use(ctx, call):
        """Some calls wait here for so long that their claim has to be confirmed afterwards."""
        if call.arguments["pause_ms"] == 400:
            await asyncio.sleep(SLOW_HOOK_S)

    return Agent(
        name="default",
        model=Obedient(id="obedient", context_window=4_000, max_tokens=500),
        instructions=INSTRUCTIONS,
        tools=[plain, once, nested, threaded],
        workspace=True,
        hooks=Hooks(pre_tool_use=pre_tool_use),
        compaction=Compaction(reserve_tokens=1_000, keep_recent_tokens=20),
    )
