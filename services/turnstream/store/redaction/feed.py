"""Replacing the feed's copies of redacted events.

A message on the feed cannot be edited. So the session's events are published again from the first that has changed, and
only then are the old messages removed, the latest first. A reader that is behind thus misses none, and still meets them
in order. For one that is ahead they are repeats, with the `idempotency_key` that they had.
"""

import asyncio
from collections.abc import Collection
from contextlib import aclosing

import msgspec

from turnstream.bus.streams import PIPELINE
from turnstream.engine.fold import fingerprint
from turnstream.protocol.wire import split
from turnstream.store.format.commits import Announcement
from turnstream.store.lifecycle.parts import Parts
from turnstream.store.log.chain import head_seq
from turnstream.store.log.session_log import SessionLog
from turnstream.store.tables.feed import BURST_BYTES, BURST_EVENTS


async def has_reached(store: Parts, log: SessionLog) -> bool:
    """Whether the fanout service has passed the session's last `redacted`, and so has corrected the feed."""
    cursor = await store.catalog.cursors.get(log.session_id)
    return bool(cursor and cursor.value.seq >= max(log.state.redactions, default=0))


async def correct(store: Parts, log: SessionLog, redactions: Collection[int]) -> None:
    """`redactions` are the seqs of `redacted` events. It does nothing if the feed already agrees with the log."""
    changed = {seq for event in await log.redacted_events(redactions) for seq in event.seqs}
    if not changed:
        return
    first, places, copies = min(changed), list[tuple[int, int]](), dict[int, set[str]]()
    async for message in store.feed.messages(log.session_id):
        if (seq := head_seq(message)) >= first and not message.subject.endswith(".session_deleted"):
            places.append((message.seq, seq))
            if seq in changed and "ref" not in (event := msgspec.json.decode(message.data)):  # A stub has no text.
                copies.setdefault(seq, set()).add(fingerprint(event))
    if not (copies and (first_stale := await _first_stale(log, copies))):
        return
    await _publish_again(store, log, first_stale, max(seq for _, seq in places))
    stream = store.names.feed_stream
    for batch in split([place for place in reversed(places) if place[1] >= first_stale], PIPELINE):
        await asyncio.gather(*(store.streams.remove(stream, place, erase=seq in changed) for place, seq in batch))


async def _first_stale(log: SessionLog, copies: dict[int, set[str]]) -> int | None:
    last = max(copies)
    async with aclosing(log.chain.events_after(min(copies) - 1, await log.chain.length())) as events:
        async for _, event in events:
            if event.seq > last:
                break
            if event.seq in copies and copies[event.seq] != {fingerprint(msgspec.json.decode(event.data))}:
                return event.seq
    return None


async def _publish_again(store: Parts, log: SessionLog, first: int, last: int) -> None:
    batch, size = list[tuple[str, Announcement]](), 0
    async with aclosing(log.chain.events_after(first - 1, await log.chain.length())) as events:
        async for commit, event in events:
            if event.seq > last:
                break
            batch.append((commit.hash, event))
            if len(batch) >= BURST_EVENTS or (size := size + len(event.data)) >= BURST_BYTES:
                await store.feed.publish(log.session_id, batch, anew=True)
                batch, size = [], 0
    await store.feed.publish(log.session_id, batch, anew=True)
    if (cursor := await store.catalog.cursors.get(log.session_id)) and cursor.value.deleted:
        await store.feed.erase(log.session_id)
