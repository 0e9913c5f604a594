"""100,000 archived sessions with a timer or a wait: at rest, as 50 fall due each second, and after an outage."""

import asyncio
import os
import time
from collections import Counter
from statistics import median, quantiles

import psutil

from tests.benchmarks.rig import model_process, rig
from tests.support.waiting import until

SESSIONS = int(os.environ.get("BENCHMARK_SESSIONS", 100_000))
STEADY, MISSED = 1_500, SESSIONS // 10
IDLE_S = 70  # Longer than the minute after which the reminders are listed again.
SETTINGS = """ask_user = true
[storage]
archive_after_s = 1
"""


async def for_each(items, act):
    queue = iter(items)

    async def work():
        for item in queue:
            await act(item)

    await asyncio.gather(*(work() for _ in range(32)))


async def all_archived(api):
    async def no_streams():
        await asyncio.sleep(0.5)
        return not any("_LOG_" in info.config.name for info in await api.nc.jetstream(timeout=60).streams_info())

    await until(no_streams, what="archiving", timeout_s=600)


async def fill(api):
    """Returns the sessions that have a timer. Every hundredth session has a question instead."""
    timed = []

    async def add(number):
        session = await api.create()
        if number % 100:
            await api.call(session, "schedule", timerId="t", message="Hello.", afterS=30 * 86_400)
            timed.append(session)
        else:
            await api.call(session, "prompt", message='call ask_user {"question": "Which?"}')

    await for_each(range(SESSIONS), add)
    await all_archived(api)
    return timed


async def make_due(api, sessions, seconds_each, gap_ms):
    """Move these timers to just after the time that it takes to do so. Returns when each is due."""
    start_ms = int((time.time() + 10 + 2 * seconds_each * len(sessions)) * 1000)
    due = {session: start_ms + number * gap_ms for number, session in enumerate(sessions)}
    await for_each(due, lambda one: api.call(one, "schedule", timerId="t", message="Hello.", at=due[one]))
    await all_archived(api)
    assert time.time() * 1000 < start_ms, "The timers fell due before their sessions were archived."
    return due


async def at_rest(system):
    await system.restart()
    process = psutil.Process(system.service.process.pid)
    process.cpu_percent()
    peak_mb = 0
    for _ in range(IDLE_S * 4):
        await asyncio.sleep(0.25)
        peak_mb = max(peak_mb, system.rss_mb())
    print(f"at rest: {peak_mb:.0f} MB, {process.cpu_percent():.1f}% of a core", flush=True)


async def steadily(api, due):
    fired = await api.listen("live.*.timer_fired")
    await until(lambda: len(fired) >= len(due), what="the timers", timeout_s=600)
    late_ms = [event["time"] - due[event["sessionId"]] for event in fired]
    print(f"50 a second: p50 {median(late_ms):.0f} ms late, p99 {quantiles(late_ms, n=100)[98]:.0f} ms", flush=True)


async def after_an_outage(system, due):
    api = system.api
    system.service.kill()
    await asyncio.sleep(max(due.values()) / 1000 - time.time())
    answered, prompts_ms, began = await api.listen("live.*.agent_settled"), [], time.monotonic()
    await system.restart()
    while len(answered) < len(due) + len(prompts_ms):
        asked = time.perf_counter()
        await api.call(await api.create(), "prompt", message="Hello.", wait=True)
        prompts_ms.append((time.perf_counter() - asked) * 1000)
        await asyncio.sleep(0.5)
    took_s, counts = time.monotonic() - began, Counter()

    async def count(session):
        counts[sum(event["type"] == "input_accepted" for event in await api.events(session))] += 1

    await for_each(due, count)
    print(
        f"{len(due):,} missed: {counts[1]:,} fired once, and all were answered in {took_s:.0f} s. "
        f"A new session's run took {median(prompts_ms):.0f} ms meanwhile, and {max(prompts_ms):.0f} ms at most"
    )


async def main(_rounds):
    with model_process("--no-record") as model_url:
        async with rig(model_url, more=SETTINGS, fsync=False) as system:
            api, began = system.api, time.monotonic()
            timed = await fill(api)
            seconds_each = (time.monotonic() - began) / SESSIONS
            print(f"{SESSIONS:,} sessions stored and archived in {time.monotonic() - began:.0f} s", flush=True)
            await at_rest(system)
            await steadily(api, await make_due(api, timed[:STEADY], seconds_each, gap_ms=20))
            await after_an_outage(system, await make_due(api, timed[-MISSED:], seconds_each, gap_ms=0))
