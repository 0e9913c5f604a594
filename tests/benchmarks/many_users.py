"""1,000 users, 200 at a time, each call an MCP server of 50 tools with a token of their own, of 1 kB."""

import asyncio
import hashlib
import time
from contextlib import suppress
from urllib.parse import urlsplit

import psutil

from tests.benchmarks.rig import model_process, rig
from turnstream.agents.mcp.pool import MAX_CONNECTIONS

USERS, AT_ONCE = 1_000, 200

MORE = """capabilities = ["bank"]

[mcp.bank]
url = "{url}"
headers = {{ function = "tests.benchmarks.many_users:headers" }}
"""


async def headers(ctx):
    user = ctx.metadata["user"]
    return {"Authorization": f"Bearer {user}.{hashlib.shake_128(user.encode()).hexdigest(500)}"}


async def main(_rounds):
    with model_process("--no-record") as model_url, model_process("48", module="tests.support.mcp_accounts") as url:
        async with rig(model_url, more=MORE.format(url=url), fsync=False) as stack:
            service, port = psutil.Process(stack.service.process.pid), urlsplit(url).port
            turns, sockets, memory_mb = asyncio.Semaphore(AT_ONCE), [], []

            async def watch():
                while True:
                    with suppress(OSError):  # A socket closed while they were being listed.
                        sockets.append(sum(one.raddr[1:] == (port,) for one in service.net_connections()))
                    memory_mb.append(stack.rss_mb())
                    await asyncio.sleep(0.2)

            async def call_as(user):
                async with turns:
                    session = await stack.api.create(metadata={"user": user})
                    await stack.api.call(session, "prompt", message="call bank__whoami {}", wait=True)
                    [end] = [one for one in await stack.api.events(session) if one["type"] == "tool_execution_end"]
                    assert end["result"]["content"][0]["text"] == f"{user} with [secret]", end

            watcher, began = asyncio.create_task(watch()), time.perf_counter()
            await asyncio.gather(*(call_as(f"user{number}") for number in range(USERS)))
            watcher.cancel()
    print(f"{USERS:,} users in {time.perf_counter() - began:.0f} s, each answered as themselves, and no token logged")
    print(f"at most {max(sockets)} sockets for {MAX_CONNECTIONS} connections, and {max(memory_mb):.0f} MB")
