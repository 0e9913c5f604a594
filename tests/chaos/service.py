"""One replica of one service. Its model and tools sign their work with the process id, and the tools keep a journal."""

import argparse
import asyncio
import json
import logging
import os
import re
import time
from pathlib import Path

import turnstream
from turnstream import Agent, ToolContext, tool
from turnstream.agents import Compaction, Storage
from turnstream.engine import work
from turnstream.protocol.messages import Usage
from turnstream.providers import LocalModel

INSTRUCTIONS = "Do as the last message says."
ORDER = re.compile(r"\bt\d+ \d+(?: plain| once| nested)*")
ARCHIVE_AFTER_S = 4
MAX_LIVE_SESSIONS = 60


class Obedient(LocalModel):
    """An order is a tag, a pause in ms, and the tools to call. The final answer repeats the tag."""

    async def answer(self, request, draft):
        orders = ORDER.findall("\n".join(message.text for message in request.messages if message.role == "user"))
        if request.system != INSTRUCTIONS:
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


def tools(journal):
    async def act(ctx, pause_ms, nested=None):
        """The journal has each execution's start. One that is frozen later may overlap its successor's."""
        entry = {"key": ctx.idempotency_key, "session": ctx.session_id, "run": ctx.run_id, "pid": os.getpid()}
        with journal.open("a") as file:
            file.write(json.dumps(entry | {"time": time.time_ns() // 10**6}) + "\n")
        if nested:
            await ctx.call(nested, pause_ms=0)
        await asyncio.sleep(pause_ms / 1000)
        return f"pid={os.getpid()} {ctx.idempotency_key}"

    @tool
    async def plain(pause_ms: int, ctx: ToolContext) -> str:
        """May run again."""
        return await act(ctx, pause_ms)

    @tool(at_most_once=True)
    async def once(pause_ms: int, ctx: ToolContext) -> str:
        """Must not run again."""
        return await act(ctx, pause_ms)

    @tool
    async def nested(pause_ms: int, ctx: ToolContext) -> str:
        """Calls another tool first."""
        return await act(ctx, pause_ms, nested="plain")

    return [plain, once, nested]


async def serve(args):
    agent = Agent(
        name="default",
        model=Obedient(id="obedient", context_window=4_000, max_tokens=500),
        instructions=INSTRUCTIONS,
        tools=tools(args.journal),
        compaction=Compaction(reserve_tokens=1_000, keep_recent_tokens=20),
    )
    storage = Storage(replicas=args.replicas, archive_after_s=ARCHIVE_AFTER_S, max_live_sessions=MAX_LIVE_SESSIONS)
    async with turnstream.serve([agent], nats=args.nats, storage=storage, only=[args.service]):
        args.ready.touch()
        parent = os.getppid()
        while os.getppid() == parent:
            await asyncio.sleep(1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("service")
    parser.add_argument("--nats", required=True)
    parser.add_argument("--replicas", type=int, required=True)
    parser.add_argument("--journal", type=Path, required=True)
    parser.add_argument("--ready", type=Path, required=True)
    parser.add_argument("--without-fence", action="store_true")
    arguments = parser.parse_args()
    if arguments.without_fence:
        assert callable(work.check_claim)
        work.check_claim = lambda state, lane, holder: None
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(process)d %(message)s")
    asyncio.run(serve(arguments))
