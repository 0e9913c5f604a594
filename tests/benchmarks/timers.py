"""100,000 archived sessions with a timer or a wait: at rest, as 50 fall due each second, and after an outage."""

import asyncio
import os
import time
from collections import Counter
from statistics import median, quantiles

import psutil

from tests.benchmarks.rig import model_process, rig
from tests.benchmarks.seeding import seed, session_id_of
from tests.support.waiting import until

SESSIONS = int(os.environ.get("BENCHMARK_SESSIONS", 100_000))
STEADY, MISSED = 1_500, SESSIONS // 10
IDLE_S = 70  # Longer than the minute after which the reminders are listed again.
STARTING_S = 10


def kind_of(number):
    return "timer" if number % 100 else "question"


async def stop_and_add_timers(system, numbers, after_s, gap_ms):
    """Returns when the timer of each new session is due."""
    system.service.kill()
    start_ms = int((time.time() + after_s) * 1000)
    due_ms = {number: start_ms + index * gap_ms for index, number in enumerate(numbers)}
    await seed(system.server.url, numbers, lambda _: "timer", due_ms=due_ms)
    return {session_id_of(number): due for number, due in due_ms.items()}


async def at_rest(system):
    await system.restart()
    process = psutil.Process(system.service.process.pid)
    process.cpu_percent()
    peak_mb = 0
    for _ in range(IDLE_S * 4):
        await asyncio.sleep(0.25)
        peak_mb = max(peak_mb, system.rss_mb())
    print(f"at rest: {peak_mb:.0f} MB, {process.cpu_percent():.1f}% of a core", flush=True)


async def steadily(system):
    due = await stop_and_add_timers(system, range(SESSIONS, SESSIONS + STEADY), STARTING_S, gap_ms=20)
    fired, answered = await system.api.listen("live.*.timer_fired"), await system.api.listen("live.*.agent_settled")
    await system.restart()
    await until(lambda: len(fired) >= len(due), what="the timers", timeout_s=600)
    late_ms = [event["time"] - due[event["sessionId"]] for event in fired]
    print(f"50 a second: p50 {median(late_ms):.0f} ms late, p99 {quantiles(late_ms, n=100)[98]:.0f} ms", flush=True)
    await until(lambda: len(answered) >= len(due), what="the answers", timeout_s=600)


async def after_an_outage(system):
    api, first = system.api, SESSIONS + STEADY
    due = await stop_and_add_timers(system, range(first, first + MISSED), after_s=0, gap_ms=0)
    answered, prompts_ms, began = await api.listen("live.*.agent_settled"), [], time.monotonic()
    await system.restart()
    while len(answered) < len(due) + len(prompts_ms):
        asked = time.perf_counter()
        await api.call(await api.create(), "prompt", message="Hello.", wait=True)
        prompts_ms.append((time.perf_counter() - asked) * 1000)
        await asyncio.sleep(0.5)
    took_s, counts = time.monotonic() - began, Counter()
    for session in due:
        counts[sum(event["type"] == "input_accepted" for event in await api.events(session))] += 1
    print(
        f"{len(due):,} missed: {counts[1]:,} fired once, and all were answered in {took_s:.0f} s. "
        f"A new session's run took {median(prompts_ms):.0f} ms meanwhile, and {max(prompts_ms):.0f} ms at most"
    )


async def main(_rounds):
    with model_process("--no-record") as model_url:
        async with rig(model_url, more="ask_user = true", fsync=False) as system:
            await seed(system.server.url, range(SESSIONS), kind_of)
            await at_rest(system)
            await steadily(system)
            await after_an_outage(system)
