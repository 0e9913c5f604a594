"""How many answers one process streams at 50 tokens a second, before a token's delay to a subscriber passes 100 ms."""

import asyncio
import resource
import time
from statistics import quantiles

import msgspec
import psutil

from tests.benchmarks.rig import NAMESPACE, model_process, rig

STEPS = (100, 200, 300, 400, 500, 600, 800, 1_000)
TOKENS, SECONDS_APART = 750, 0.02
STARTING_S = 8
P99_LIMIT_MS = 100


async def stream(system, count):
    """Prints the figures, and returns the p99 of the delay from the model to a subscriber."""
    delays_ms, peak_mb, peak_cpu = [], 0, 0

    async def on_update(message):
        now, update = time.time(), msgspec.json.decode(message.data)["assistantMessageEvent"]
        if update["type"] == "text_delta":
            delays_ms.extend((now - float(sent)) * 1000 for sent in update["delta"].split())

    async def run(index, session):
        await asyncio.sleep(index * STARTING_S / count)
        return (await system.api.request(f"{session}.prompt", {"message": "Go.", "wait": True}, 300))["outcome"]

    sessions, process = [await system.api.create() for _ in range(count)], psutil.Process(system.service.process.pid)
    await system.api.nc.subscribe(f"{NAMESPACE}.live.*.message_update", cb=on_update)
    runs = asyncio.gather(*(run(index, session) for index, session in enumerate(sessions)))
    while not runs.done():
        peak_mb, peak_cpu = max(peak_mb, system.rss_mb()), max(peak_cpu, process.cpu_percent())
        await asyncio.wait([runs], timeout=2)

    assert runs.result() == ["completed"] * count
    assert len(delays_ms) == count * TOKENS, f"only {len(delays_ms):,} tokens arrived"
    percentiles = quantiles(delays_ms, n=100)
    print(
        f"{count:,} streams: delay p50 {percentiles[49]:.0f} ms, p99 {percentiles[98]:.0f} ms; "
        f"at most {peak_cpu:.0f}% of a core and {peak_mb:.0f} MB",
        flush=True,
    )
    return percentiles[98]


async def main(_rounds):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 16_384), hard))
    with model_process(str(TOKENS), str(SECONDS_APART), module="tests.benchmarks.slow_model") as model_url:
        for count in STEPS:
            async with rig(model_url) as system:
                if await stream(system, count) > P99_LIMIT_MS:
                    break
