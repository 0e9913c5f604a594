"""Archived sessions in bulk: `python -m tests.benchmarks.seeding NATS_URL COUNT [KIND]`, or `await seed(...)`.

One session of each kind is really run and archived. The others are copies of its stored form, each with an id, a
tenant, a name, a key, metadata and times of its own, and a chain of hashes that verifies. They are not on the feed.
"""

import asyncio
import re
import sys
import time
from hashlib import sha256
from typing import NamedTuple

import msgspec
import nats
from msgspec.structs import replace

from tests.support.stack import caller, replica
from tests.support.waiting import until
from turnstream import Agent
from turnstream.protocol.wire import encode
from turnstream.store import Store
from turnstream.store.tables import segments
from turnstream.store.tables.catalog import Cursor, LogLocation, SweepMark, key_within
from turnstream.testing import Call, ScriptedModel

TENANTS = 1_000
GAP_MS = 100
_FIELDS = {"tenant": "<tenant>", "name": "<name>", "key": "<key>", "metadata": {"order": "<order>", "plan": "<plan>"}}
_samples = {}


def mixed(number):
    """Of a hundred sessions, one waits for an answer, and three have failed. Each tenant has its share of both."""
    return {0: "question", 1: "failed", 2: "failed", 3: "failed"}.get((number + number // TENANTS) % 100, "completed")


def session_id_of(number):
    return f"seeded-owl-{sha256(b'%d' % number).hexdigest()[:10]}"


class Sample(NamedTuple):
    commits: list[bytes]
    """With `%(name)s` for whatever differs between copies."""
    location: bytes
    waits: bool


async def seed(url, numbers, kind_of=mixed, *, namespace="turnstream", as_release=False, due_ms=None):
    """Session N is "Order N" of `tenant-{N % 1000}`, with the key `order-N` and the metadata `{"order": N, "plan"}`.

    With `as_release`, the catalog's entries lack the last outcome, as those of the first release do.
    `due_ms` maps a number to the time of that session's timer, which is otherwise 30 days away.
    """
    nc = await nats.connect(url)
    store = await Store.open(nc, namespace)
    try:
        first_ms = int(time.time() * 1000) - 60_000 - GAP_MS * 100_000
        for count, number in enumerate(numbers, 1):
            if (kind := kind_of(number)) not in _samples:
                _samples[kind] = await _sample(url, kind)
            time_ms = first_ms + GAP_MS * (number % 100_000)
            timer_ms = due_ms[number] if due_ms else time_ms + 30 * 86_400_000
            *messages, last = _copy(_samples[kind], number, time_ms, timer_ms, as_release)
            for subject, data, headers in messages:
                await nc.publish(f"{namespace}.{subject}", data, headers=headers)
            if count % 500 and count < len(numbers):
                await nc.publish(f"{namespace}.{last[0]}", last[1])
            else:  # Only now and then is a write acknowledged, which keeps the server from falling behind.
                await nc.jetstream(timeout=120).publish(f"{namespace}.{last[0]}", last[1])
    finally:
        await store.close()
        await nc.close()


def _copy(sample, number, time_ms, timer_ms, as_release):
    session_id, tenant, key = session_id_of(number), f"tenant-{number % TENANTS}", f"order-{number}"
    values = {
        b"id": session_id.encode(),
        b"tenant": tenant.encode(),
        b"name": b"Order %d" % number,
        b"key": key.encode(),
        b"order": b"%d" % number,
        b"plan": b"free" if number % 10 else b"gold",
        b"time": b"%d" % time_ms,
        b"due": b"%d" % timer_ms,
        b"prev": b"",
    }
    commits = []
    for template in sample.commits:
        commits.append(template % values)
        values[b"prev"] = sha256(commits[-1]).hexdigest().encode()
    location = msgspec.json.decode(sample.location % values, type=LogLocation)
    info, length, data = location.archived, len(commits), b"\n".join(commits)
    segment = segments.Segment(1, length, info.head, len(data) - length + 1, values[b"prev"][:16].decode(), session_id)
    location = replace(location, segments=[segment])
    if as_release:
        location = LogLocation(
            v=location.v, generation=1, segments=[segment], archived=replace(info, last_outcome=None)
        )

    yield f"blobs.{session_id}.segment.{segment.name}.0", data, {"Ts-Whole": f"1 {sha256(data).hexdigest()}"}
    yield f"index.{info.agent}.-.{session_id}", b"", None
    yield f"catalog.key.{key_within(tenant, key)}", encode(session_id), None
    yield f"catalog.cursor.{session_id}", encode(Cursor(commit=length, seq=info.head)), None
    if sample.waits:
        yield f"registry.mark.{session_id}", encode(SweepMark(commit=length)), None
    if info.next_timer_at:
        yield f"reminders.{info.next_timer_at:014}.{session_id}", b"", None
    yield f"catalog.session.{session_id}", encode(location), None


async def _sample(url, kind):
    """Run one session in a namespace of its own, which is then removed."""
    namespace = f"sample{kind}"
    answers = [Call("ask_user", question="Which order?")] if kind == "question" else []
    model = ScriptedModel(*answers, then="It is on its way.")
    agent = Agent(name="default", model=model, ask_user=True, output_type=int if kind == "failed" else None)
    async with caller(url, namespace) as api:
        async with replica(url, namespace, agent):
            store, session_id = await Store.open(api.nc, namespace), await api.create(**_FIELDS)
            if kind == "timer":
                await api.call(session_id, "schedule", timerId="t", message="Hello.", at=2 * 10**12)
            else:
                await api.call(session_id, "prompt", message="Where is my order?", wait=kind != "question")
            await until(lambda: store.archive(session_id), what="the sample to be archived", timeout_s=60)
            log = await store.logs.current(session_id)
            commits = [commit.data for commit in await log.chain.read(range(1, log.length + 1))]
        for stat in await store.streams.stats(f"{namespace}.>"):
            await store.streams.drop(stat.name)
        await store.close()

    def template(data):
        data = data.replace(b"%", b"%%").replace(session_id.encode(), b"%(id)s").replace(b'"<order>"', b"<order>")
        data = re.sub(rb'"prev":"\w+"', b'"prev":"%(prev)s"', data.replace(b"2000000000000", b"%(due)s"))
        return re.sub(rb"<(\w+)>", rb"%(\1)s", re.sub(rb"(?<=:)\d{13}\b", b"%(time)s", data))

    return Sample([template(data) for data in commits], template(encode(log.chain.location)), kind == "question")


if __name__ == "__main__":
    asyncio.run(seed(sys.argv[1], range(int(sys.argv[2])), (lambda _: sys.argv[3]) if sys.argv[3:] else mixed))
