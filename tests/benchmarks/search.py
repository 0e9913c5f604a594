"""100,000 archived sessions of 1,000 tenants: a page of `list` by each filter, the services at rest, and erasing."""

import asyncio
import os
import time
from statistics import median

import psutil

from tests.benchmarks.rig import model_process, rig
from tests.benchmarks.seeding import mixed, seed, session_id_of
from tests.support.waiting import until
from turnstream import connect
from turnstream.cli.commands.erase_tenant import Erasure

SESSIONS = int(os.environ.get("BENCHMARK_SESSIONS", 100_000))
FORKS = 60
IDLE_S = 70  # Longer than the minute after which the reminders are listed again.
RUNS = 200
RETENTION_S = 20

QUERIES = [
    {},
    {"tenant": "tenant-7"},
    {"tenant": "nobody"},
    {"lastOutcome": "failed"},
    {"tenant": "tenant-7", "lastOutcome": "failed", "updatedAfter": int(time.time() - 86_400) * 1000},
    {"waiting": True},
    {"waiting": "question"},
    {"parent": session_id_of(5)},
    {"spawnedBy": session_id_of(5)},
    {"metadata": {"order": 4711}},
    {"metadata": {"plan": "gold"}},
    {"search": "ORDER 4711"},
    {"search": "no such text"},
    {"order": "updated"},
    {"order": "updated", "tenant": "tenant-7"},
]


def cpu_s(system):
    """That of the services and the server together, which other load on the machine changes little."""
    return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in (system.service.process.pid, system.server.pid))


def kind_of(number):
    """Every other session has a timer, since the services list those too."""
    return "timer" if number % 2 and mixed(number) == "completed" else mixed(number)


async def fill(system):
    """The forks of one session are spread among all the others."""
    step = -(-SESSIONS // FORKS)
    for start in range(0, SESSIONS, step):
        await seed(system.server.url, range(start, min(start + step, SESSIONS)), kind_of)
        await system.api.call(session_id_of(5), "fork")


async def cpu_of_a_run_ms(system):
    session, began = await system.api.create(), cpu_s(system)
    for _ in range(RUNS):
        await system.api.call(session, "prompt", message="Hello.", wait=True)
    return (cpu_s(system) - began) * 1000 / RUNS


async def first_search(system):
    began, cpu_before, cursor = time.perf_counter(), cpu_s(system), {}
    while not (page := await system.api.request("list", {"tenant": "tenant-7"} | cursor))["sessions"]:
        cursor = {"cursor": page["cursor"]}
    print(f"the first search: {time.perf_counter() - began:.1f} s, with {cpu_s(system) - cpu_before:.1f} s of CPU")


async def page(system, query, rounds):
    took_ms, cpu_before = [], cpu_s(system)
    for _ in range(rounds):
        began = time.perf_counter()
        found = await system.api.request("list", query)
        took_ms.append((time.perf_counter() - began) * 1000)
    cpu_ms = (cpu_s(system) - cpu_before) * 1000 / rounds
    print(
        f"{median(took_ms):5.0f} ms, at most {max(took_ms):4.0f}, CPU {cpu_ms:3.0f}: "
        f"{len(found['sessions']):2} sessions by {query}",
        flush=True,
    )


async def at_rest(system):
    process, peak_mb = psutil.Process(system.service.process.pid), 0
    process.cpu_percent()
    for _ in range(IDLE_S * 4):
        await asyncio.sleep(0.25)
        peak_mb = max(peak_mb, system.rss_mb())
    print(f"at rest: {peak_mb:.0f} MB, {process.cpu_percent():.1f}% of a core", flush=True)


async def run_times(system, until_done):
    """How long another tenant's runs take meanwhile, as text."""
    session, took_ms = await system.api.create(tenant="bystander"), []
    while not until_done.done():
        began = time.perf_counter()
        await system.api.call(session, "prompt", message="Hello.", wait=True)
        took_ms.append((time.perf_counter() - began) * 1000)
        await asyncio.sleep(0.05)
    return f"a run takes {median(took_ms):.0f} ms, and {max(took_ms):.0f} ms at most"


async def erasing(system):
    print(f"with nothing being erased, {await run_times(system, asyncio.create_task(asyncio.sleep(5)))}")
    async with connect(system.server.url) as client:
        erasure, began = Erasure(client, "tenant-7", lambda *_: None), time.perf_counter()
        meanwhile = await run_times(system, job := asyncio.create_task(erasure.run()))
        await job
    print(f"erase-tenant: {erasure.erased / (time.perf_counter() - began):.0f} sessions a second, while {meanwhile}")

    with system.service.log.with_name("turnstream.toml").open("a") as config:
        config.write("[storage]\ndelete_after_s = 60\n")
    deleted = await system.api.listen("live.*.session_deleted")
    await system.restart()
    await until(lambda: deleted, what="retention", timeout_s=300)
    meanwhile = await run_times(system, asyncio.create_task(asyncio.sleep(RETENTION_S)))
    print(f"retention: {len(deleted) / RETENTION_S:.0f} sessions a second, while {meanwhile}")


async def main(rounds):
    with model_process("--no-record") as model_url:
        async with rig(model_url, fsync=False) as system:
            began = time.monotonic()
            await fill(system)
            print(f"{SESSIONS:,} sessions stored in {time.monotonic() - began:.0f} s", flush=True)
            await cpu_of_a_run_ms(system)  # To warm up.
            before_ms = await cpu_of_a_run_ms(system)
            print(f"before any search: {system.rss_mb():.0f} MB")
            await first_search(system)
            for query in QUERIES:
                await page(system, query, 2 * rounds)
            print(f"CPU for a run: {before_ms:.1f} ms before any search, {await cpu_of_a_run_ms(system):.1f} ms after")
            await at_rest(system)
            await erasing(system)
