"""`redact` on a session of 10,000 turns, and what a short run of another session takes meanwhile."""

import asyncio
import time
from statistics import median

from tests.benchmarks.rig import NAMESPACE, model_process, rig
from turnstream import Client

TURNS = 10_000
SETTINGS = "compaction = { reserve_tokens = 2000, keep_recent_tokens = 400 }"
TEXTS = {
    "nowhere": "no such text",
    "in the last turn": f"Order {TURNS - 1},",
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
            for where, text in TEXTS.items():
                await system.restart()
                other, beside = await client.create_session(), []
                await other.run("Hello.")
                before_mb, body = system.rss_mb(), {"text": text}
                redaction = asyncio.create_task(timed(system.api.request(f"{session.id}.redact", body, timeout_s=300)))
                while not redaction.done():
                    beside.append(await timed(other.run("Hello.")))
                    await asyncio.sleep(0.2)
                grown_mb, feed_s = system.rss_mb() - before_mb, await timed(session.redact(text))
                print(
                    f"{where}: {redaction.result():.1f} s and {grown_mb:.0f} MB, then {feed_s:.1f} s for a repeat that "
                    f"waits for the feed. Another session's run took {median(beside) * 1000:.0f} ms, "
                    f"and at most {max(beside) * 1000:.0f} ms",
                    flush=True,
                )
