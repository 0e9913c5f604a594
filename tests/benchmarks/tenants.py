"""Fair turns behind a burst of 3,000 prompts, what a tenant adds to a run, and 10,000 tenants."""

import asyncio
import json
import statistics
import time
from itertools import count

from tests.benchmarks.rig import NAMESPACE, model_process, rig

BURST = 3_000
TENANTS = 10_000
SLOTS = 8
LATECOMERS = 20
PRICE = "[models.main.price]\ninput = 3\noutput = 15"


async def main(rounds):
    for owner in ({"tenant": "busy"}, {}):
        await behind_a_burst(owner)
    await cost_of_a_run(rounds)
    await many_tenants()


async def in_parallel(job, items, at_once=32):
    async def each(remaining):
        for item in remaining:
            await job(item)

    remaining = iter(items)
    await asyncio.gather(*(each(remaining) for _ in range(at_once)))


async def behind_a_burst(owner):
    """Each answer takes 2 s. The times are those that the events have in the log."""
    with model_process("1", "2", module="tests.benchmarks.slow_model") as model_url:
        async with rig(model_url, more=f"[workers]\nmax_runs = {SLOTS}", fsync=False) as system:
            api, ends, delays_ms = system.api, [], []

            async def note_end(message):
                ends.append(json.loads(message.data)["time"])

            async def prompt(_):
                await api.call(await api.create(**owner), "prompt", message="Hello.")

            await api.nc.subscribe(f"{NAMESPACE}.live.*.agent_settled", cb=note_end)
            for _ in range(2):  # Some end while the first round is being sent.
                await in_parallel(prompt, range(BURST if not ends else len(ends) + SLOTS * (1 + 2 * LATECOMERS)))
            for number in range(LATECOMERS):
                session = await api.create(tenant=f"late-{number}")
                await api.call(session, "prompt", message="Hello.", wait=True)
                times = {event["type"]: event["time"] for event in await api.events(session)}
                freed = min(end for end in ends if end >= times["input_accepted"])
                delays_ms.append(max(0, times["agent_start"] - freed))
            print(
                f"behind {BURST:,} prompts of {'a tenant' if owner else 'no tenant'}, another's starts after a slot "
                f"comes free: {statistics.median(delays_ms):.0f} ms at p50, {max(delays_ms)} ms at most; "
                f"{system.rss_mb():.0f} MB",
                flush=True,
            )


async def cost_of_a_run(rounds):
    owners = {"no tenant": {}, "a tenant": {"tenant": "free"}, "a tenant with both limits": {"tenant": "limited"}}
    took_ms = {name: [] for name in owners}
    with model_process("--no-record") as model_url:
        async with rig(model_url, more=PRICE, fsync=False) as system:
            api = system.api
            await api.request("set_tenant", {"tenant": "limited", "maxRuns": 10, "monthlyCost": 1_000})
            for _ in range(rounds):
                for name, owner in owners.items():
                    session, began = await api.create(**owner), time.perf_counter()
                    for _ in range(30):
                        await api.call(session, "prompt", message="Hello.", wait=True)
                    took_ms[name].append((time.perf_counter() - began) / 30 * 1000)
    print("; ".join(f"{name}: {statistics.median(each):.1f} ms a run" for name, each in took_ms.items()), flush=True)


async def many_tenants():
    """Each has limits of its own and makes one run. At any time 50 of them compete for the slots."""
    with model_process("--no-record") as model_url:
        async with rig(model_url, more=f"{PRICE}\n[workers]\nmax_runs = {SLOTS}", fsync=False) as system:
            api, done, times = system.api, count(1), [time.monotonic()]

            async def serve(number):
                tenant = {"tenant": f"customer {number}"}
                await api.request("set_tenant", tenant | {"maxRuns": 2, "monthlyCost": 10})
                finished = await api.call(await api.create(**tenant), "prompt", message="Hello.", wait=True)
                assert (await api.request("get_tenant", tenant))["cost"] == finished["usage"]["cost"] > 0
                if not next(done) % (TENANTS // 5):
                    times.append(time.monotonic())

            consumers = (await api.nc.jetstream().account_info()).consumers
            await in_parallel(serve, range(TENANTS), 50)
            account = await api.nc.jetstream(timeout=60).account_info()
            first, last = (TENANTS // 5 / (later - earlier) for earlier, later in (times[:2], times[-2:]))
            print(
                f"{TENANTS:,} tenants: {first:.0f} a second in the first fifth and {last:.0f} in the last; "
                f"{account.streams:,} streams, {account.consumers - consumers} more consumers, {system.rss_mb():.0f} MB"
            )
