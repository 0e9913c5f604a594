"""`redact` on a session of 10,000 turns, with its feed, and what a short run of another session takes meanwhile."""

import asyncio
import os
import re
import time
from hashlib import sha256
from statistics import median

import psutil

from tests.benchmarks.rig import NAMESPACE, model_process, rig
from tests.support.waiting import until
from turnstream import Client, Session
from turnstream.store import Store

TURNS = 10_000
TURNS_PER_SUMMARY = 50
SETTINGS = "compaction = { reserve_tokens = 2000, keep_recent_tokens = 400 }"
# The first two read the log from its stream. That is slower than from the segments which a redaction leaves.
TEXTS = {
    "nowhere": "no such text",
    "in every turn": "4111 1111 1111 1111",
    "in the first turn": "Order 0,",
    "in the middle turn": "Order 5000,",
    "in the last turn": "The last order",
}


async def seed(api, store, turns):
    """A live session. Its turns up to the first summary are really run, and the rest are copies of their commits."""
    session_id = await api.create()
    for turn in range(TURNS_PER_SUMMARY):
        await api.call(session_id, "prompt", message=f"Order {turn}, card 4111 1111 1111 1111.", wait=True)
    await api.call(session_id, "compact", wait=True)
    log = await store.logs.current(session_id)
    sample, prev = await log.chain.read(range(2, log.length + 1)), log.hash
    subject, jetstream = store.names.log(log.chain.generation.token), api.nc.jetstream(timeout=60)
    for lap in range(1, turns // TURNS_PER_SUMMARY):
        shifts = {
            rb'(eq":)(\d+)': lap * (log.state.seq - 1),
            rb"(\[)(\d+)(?=,\d+\])": lap * len(sample),  # A reference to an earlier commit.
            rb"(Order )(\d+)": lap * TURNS_PER_SUMMARY,
        }
        data = b"\n".join(commit.data for commit in sample)
        for pattern, shift in shifts.items():
            data = re.sub(pattern, lambda found, shift=shift: b"%s%d" % (found[1], int(found[2]) + shift), data)
        data = re.sub(rb'"[ri][a-z0-9]{8}\d(?=")', rb"\g<0>x%d" % lap, data)  # The ids of runs and inputs.
        for line, original in zip(data.split(b"\n"), sample, strict=True):
            line = re.sub(rb'"prev":"\w+"', b'"prev":"%s"' % prev.encode(), line, count=1)
            await (jetstream if original is sample[-1] else api.nc).publish(subject, line)
            prev = sha256(line).hexdigest()
    return session_id


async def timed(job):
    began = time.perf_counter()
    await job
    return time.perf_counter() - began


def cpu_s(pid):
    return sum(psutil.Process(pid).cpu_times()[:2])


async def main(rounds):
    with model_process("--no-record") as model_url:
        async with rig(model_url, more=SETTINGS, context_window=20_000, fsync=False) as system:
            client, store = Client(system.api.nc, NAMESPACE), await Store.open(system.api.nc, NAMESPACE)
            began, session_id = time.perf_counter(), await seed(system.api, store, TURNS)
            await system.restart()
            await system.api.request(
                f"{session_id}.prompt", {"message": "The last order.", "wait": True}, timeout_s=300
            )

            async def until_fed():
                head = (await system.api.call(session_id, "get_state"))["seq"]

                async def is_fed():
                    await asyncio.sleep(0.1)
                    return (await store.catalog.cursors.get(session_id)).value.seq >= head

                await until(is_fed, what="the feed", timeout_s=600)

            await until_fed()
            print(f"seeded in {time.perf_counter() - began:.0f} s", flush=True)
            for where, text in TEXTS.items():
                await system.restart()
                other, beside = await client.create_session(), []
                await other.run("Hello.")
                pids = system.service.process.pid, system.server.pid
                before_s, before_mb = [cpu_s(pid) for pid in pids], system.rss_mb()
                redaction = asyncio.create_task(timed(Session(client._requester, session_id).redact(text)))
                while not redaction.done():
                    beside.append(await timed(other.run("Hello.")))
                    await asyncio.wait([redaction], timeout=0.5)
                ours_s, nats_s = (cpu_s(pid) - before for pid, before in zip(pids, before_s, strict=True))
                print(
                    f"{where}: {redaction.result():.1f} s ({ours_s:.1f} s of CPU, and {nats_s:.1f} s in NATS) "
                    f"and {system.rss_mb() - before_mb:.0f} MB. "
                    f"Other runs took {median(beside) * 1000:.0f} ms, and at most {max(beside) * 1000:.0f} ms. "
                    f"The load is {os.getloadavg()[0]:.1f}",
                    flush=True,
                )
            await store.close()
