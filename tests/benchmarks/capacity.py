"""100,000 stored sessions within 1,000 streams. Each has an entry of its own, and every hundredth a run as well."""

import asyncio
import time

from tests.benchmarks.rig import NAMESPACE, model_process, rig
from turnstream.api.listing.paging import Place

SESSIONS = 100_000
AT_ONCE = 32


async def main(_rounds):
    numbers, ids, most_streams, peak_mb = iter(range(SESSIONS)), {}, 0, 0

    async def store_sessions():
        for number in numbers:
            ids[number] = session = await api.create(key=f"ticket-{number}")
            await api.call(session, "append_entry", customType="number", data=number)
            if number % 100 == 0:
                assert (await api.call(session, "prompt", message="Hello.", wait=True))["outcome"] == "completed"

    with model_process("--no-record") as model_url:
        async with rig(model_url, fsync=False) as system:
            api, began = system.api, time.monotonic()
            shared = (await api.nc.jetstream().account_info()).streams
            storing, shown = asyncio.gather(*(store_sessions() for _ in range(AT_ONCE))), 0
            while not storing.done():
                most_streams = max(most_streams, (await api.nc.jetstream(timeout=60).account_info()).streams - shared)
                peak_mb = max(peak_mb, system.rss_mb())
                if len(ids) >= shown + SESSIONS // 20:
                    shown = len(ids)
                    print(
                        f"{shown:,} after {time.monotonic() - began:.0f} s: {most_streams} streams, {peak_mb:.0f} MB",
                        flush=True,
                    )
                await asyncio.wait([storing], timeout=0.25)
            storing.result()
            print(
                f"{len(ids):,} sessions in {time.monotonic() - began:.0f} s; "
                f"at most {most_streams:,} streams; peak {peak_mb:.0f} MB"
            )

            for number in range(0, SESSIONS, 499):
                assert await api.create(key=f"ticket-{number}") == ids[number]
                assert (await api.events(ids[number]))[1]["entry"]["data"] == number
            middle = await api.request("list", {"key": f"ticket-{SESSIONS // 2}"})
            cursor = {"cursor": str(Place((middle["sessions"][0]["createdAt"], "")))}
            while not (await api.request("list", cursor))["sessions"]:
                pass  # The rows are being loaded.
            began = time.perf_counter()
            page = await api.request("list", cursor)
            print(f"a page of {len(page['sessions'])} from mid-list: {(time.perf_counter() - began) * 1000:.0f} ms")
            on_disk = sum(file.stat().st_size for file in system.server.directory.rglob("*.blk"))
            feed = await api.nc.jetstream().stream_info(f"{NAMESPACE.upper()}_EVENTS")
            print(f"{on_disk / 1e6:.0f} MB on disk, with {feed.state.messages:,} events on the feed")
