"""Replacing the feed's copies of redacted events.

A message on the feed cannot be edited. So the session's events are published again from the first that has changed, and
only then are the old messages removed, the latest first. A reader that is behind thus misses none, and still meets them
in order. For one that is ahead they are repeats, with the `idempotency_key` that they had.

Finding and removing messages one by one takes several times as long as publishing them. So if there are many, a single
server gets the whole session again, and one purge removes all that was there before.
"""

import asyncio
from collections.abc import Collection
from contextlib import aclosing
from math import inf

import msgspec

from turnstream.bus.readers import Readers
from turnstream.bus.streams import PIPELINE
from turnstream.engine.fold import fingerprint
from turnstream.protocol.wire import split
from turnstream.store.format.commits import Announcement
from turnstream.store.lifecycle.parts import StoreParts
from turnstream.store.log.chain import head_seq
from turnstream.store.log.session_log import SessionLog
from turnstream.store.tables.feed import BURST_BYTES, BURST_EVENTS

MAX_REMOVALS = 2_000
"""If more events follow the first that has changed, the whole session is replaced."""


async def has_reached(store: StoreParts, log: SessionLog) -> bool:
    """Whether the fanout service has passed the session's last `redacted`, and so has corrected the feed."""
    cursor = await store.catalog.cursors.get(log.session_id)
    return bool(cursor and cursor.value.seq >= max(log.state.redactions, default=0))


async def correct(store: StoreParts, log: SessionLog, redactions: Collection[int]) -> None:
    """`redactions` are the seqs of `redacted` events. A repeat is harmless."""
    changed = {seq for event in await log.redacted_events(redactions) for seq in event.seqs}
    if not changed:
        return
    last = max(redactions) - 1
    # In a cluster, a leader that has been replaced may hide later events from a read, and the purge would take them.
    if last - min(changed) > MAX_REMOVALS and not (store.streams.overwrites_erased or store.bus.clustered):
        with store.bus.continuity.unbroken():
            if await _replace_all(store, log, last):
                return
    await _replace_from_first_stale(store, log, changed)


async def _replace_all(store: StoreParts, log: SessionLog, last: int) -> bool:
    """`last` is the event before a `redacted`. False if the feed has lost its start, or has gone on past that."""
    streams, stream, session_id = store.streams, store.names.feed_stream, log.session_id
    pattern, inherited = store.names.feed(session_id), log.chain.location.inherited(session_id)
    first, old_until = inherited.seq + 1 if inherited else 1, await streams.last_seq(stream)
    oldest, cursor = await streams.next(stream, pattern, 1), await store.catalog.cursors.get(session_id)
    if not (oldest and cursor) or head_seq(oldest) != first or cursor.value.deleted or cursor.value.seq > last:
        return False
    async for message in streams.scan(stream, store.names.feed(session_id, "redacted")):
        if head_seq(message) > last:  # Another process is ahead, and has yet to move the cursor.
            return False
    await _publish_again(store, log, first, last)
    if await Readers(streams, stream).would_skip_at_purge(store.names.feed(session_id, "")):
        return False
    await streams.purge_through(stream, pattern, old_until)
    return True


async def _replace_from_first_stale(store: StoreParts, log: SessionLog, changed: set[int]) -> None:
    """It does nothing if the feed already agrees with the log."""
    first, places, copies = min(changed), list[tuple[int, int]](), list[tuple[int, int, str]]()
    async for message in store.feed.messages(log.session_id):
        if (seq := head_seq(message)) >= first and not message.subject.endswith(".session_deleted"):
            places.append((message.seq, seq))
            if seq in changed and "ref" not in (event := msgspec.json.decode(message.data)):  # A stub has no text.
                copies.append((message.seq, seq, fingerprint(event)))
    logged = await _fingerprints(log, {seq for _, seq, _ in copies}) if copies else {}
    if not (stale := [(place, seq) for place, seq, found in copies if found != logged.get(seq, found)]):
        return
    first_stale, last_stale_place = min(seq for _, seq in stale), stale[-1][0]
    await _publish_again(store, log, first_stale, max(seq for _, seq in places))
    # What another process has published again must stay, since later events may have followed it before our copies.
    kept_from = min((place for place, seq in places if seq == first_stale and place > last_stale_place), default=inf)
    old = [(place, seq) for place, seq in reversed(places) if seq >= first_stale and place < kept_from]
    stream = store.names.feed_stream
    for batch in split(old, PIPELINE):
        await asyncio.gather(*(store.streams.remove(stream, place, erase=seq in changed) for place, seq in batch))


async def _fingerprints(log: SessionLog, seqs: set[int]) -> dict[int, str]:
    last, found = max(seqs), dict[int, str]()
    async with aclosing(log.chain.events_after(min(seqs) - 1, await log.chain.length())) as events:
        async for _, event in events:
            if event.seq > last:
                break
            if event.seq in seqs:
                found[event.seq] = fingerprint(msgspec.json.decode(event.data))
    return found


async def _publish_again(store: StoreParts, log: SessionLog, first: int, last: int) -> None:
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
