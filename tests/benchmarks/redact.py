"""`redact` on a session of 10,000 turns, and what a short run of another session takes meanwhile."""

import asyncio
import time
from statistics import median

import psutil

from tests.benchmarks.rig import NAMESPACE, model_process, rig
from turnstream import Client

TURNS = 10_000
SETTINGS = "compaction = { reserve_tokens = 2000, keep_recent_tokens = 400 }"
TEXTS = {
    "nowhere": "no such text",
    "in the last turn": "The last order",
    "in the first turn": "Order 0,",
    "in every turn": "4111 1111 1111 1111",
}


async def timed(job):
    began = time.perf_counter()
    await job
    return time.perf_counter() - began


async def main(rounds):
    with model_process("--no-record") as model_url:
        async with rig(model_url, more=SETTINGS, context_window=20_000, fsync=False) as system:
            client = Client(system.api.nc, NAMESPACE)
            session = await client.create_session()
            for turn in range(TURNS):
                await system.api.call(
                    session.id, "prompt", message=f"Order {turn}, card 4111 1111 1111 1111.", wait=True
                )
            await session.run("The last order.")
            for where, text in TEXTS.items():
                await system.restart()
                other, beside = await client.create_session(), []
                await other.run("Hello.")
                process = psutil.Process(system.service.process.pid)
                before_s = process.cpu_times().user
                before_mb, body = system.rss_mb(), {"text": text}
                redaction = asyncio.create_task(timed(system.api.request(f"{session.id}.redact", body, timeout_s=300)))
                while not redaction.done():
                    beside.append(await timed(other.run("Hello.")))
                    await asyncio.sleep(0.2)
                cpu_s = process.cpu_times().user - before_s
                grown_mb, feed_s = system.rss_mb() - before_mb, await timed(session.redact(text))
                print(
                    f"{where}: {redaction.result():.1f} s ({cpu_s:.1f} s of CPU) and {grown_mb:.0f} MB, "
                    f"then {feed_s:.1f} s for a repeat that waits for the feed. "
                    f"Other runs took {median(beside) * 1000:.0f} ms, and at most {max(beside) * 1000:.0f} ms",
                    flush=True,
                )
