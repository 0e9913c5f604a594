"""1,000 sessions streaming at once in one process: memory, and each token's delay from the model to a subscriber."""

import asyncio
import json
import resource
import time
from statistics import quantiles

from tests.benchmarks.rig import NAMESPACE, model_process, rig

SESSIONS = 1_000
TOKENS, SECONDS_APART = 80, 0.5
STARTS_PER_S = 50


async def main(_rounds):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 16_384), hard))
    delays_ms, open_streams, most_open, peak_mb = [], set(), 0, 0

    async def on_update(message):
        nonlocal most_open
        now, event = time.time(), json.loads(message.data)
        update = event["assistantMessageEvent"]
        if update["type"] == "text_delta":
            delays_ms.extend((now - float(sent)) * 1000 for sent in update["delta"].split())
        (open_streams.discard if update["type"] == "text_end" else open_streams.add)(event["sessionId"])
        most_open = max(most_open, len(open_streams))

    async def run(index, session):
        await asyncio.sleep(index / STARTS_PER_S)
        return (await system.api.request(f"{session}.prompt", {"message": "Go.", "wait": True}, 300))["outcome"]

    with model_process(str(TOKENS), str(SECONDS_APART), module="tests.benchmarks.slow_model") as model_url:
        async with rig(model_url) as system:
            sessions = [await system.api.create() for _ in range(SESSIONS)]
            await system.api.nc.subscribe(f"{NAMESPACE}.live.*.message_update", cb=on_update)
            runs = asyncio.gather(*(run(index, session) for index, session in enumerate(sessions)))
            while not runs.done():
                peak_mb = max(peak_mb, system.rss_mb())
                await asyncio.wait([runs], timeout=0.5)

    assert len(delays_ms) == SESSIONS * TOKENS, f"only {len(delays_ms):,} tokens arrived"
    percentiles = quantiles(delays_ms, n=100)
    print(
        f"{runs.result().count('completed'):,} of {SESSIONS:,} finished, {most_open:,} streaming at once at "
        f"{most_open / SECONDS_APART:,.0f} tokens/s; peak {peak_mb:.0f} MB; "
        f"delay p50 {percentiles[49]:.1f} ms, p99 {percentiles[98]:.1f} ms, most {max(delays_ms):.0f} ms"
    )
