"""Deleting a session: a closing commit, a tombstone, and then every copy. Any step may be repeated by the sweep."""

from contextlib import suppress

import msgspec

from turnstream.engine import lifecycle
from turnstream.protocol.events import SessionDeleted
from turnstream.protocol.wire import encode
from turnstream.store.format.commits import Announcement
from turnstream.store.format.versions import Damaged
from turnstream.store.jetstream.names import Generation
from turnstream.store.lifecycle.parts import Parts
from turnstream.store.log.chain import Deleted
from turnstream.store.log.session_log import SessionLog
from turnstream.store.tables.catalog import Cursor, LogLocation, SweepMark, hashed

TOMBSTONE = "tombstone"
PASSES_AFTER_MS = (10_000, 3_600_000)
"""A write that was under way, or is a frozen process's, may land after the erasure. So the sweep erases again."""
_PAST_ANY_COMMIT = 2**53


async def delete(store: Parts, log: SessionLog) -> SessionDeleted:
    """Make the session unreadable for good. `erase` then removes its data."""
    try:
        with suppress(Deleted):
            await log.refresh()
            await log.commit(lambda step: lifecycle.delete(step, log.hash))
    except Damaged:
        return await write_tombstone(store, log, await _end_of_damaged(store, log))
    return await write_tombstone(store, log)


async def _end_of_damaged(store: Parts, log: SessionLog) -> SessionDeleted:
    """A damaged log takes no closing commit, and has no hash to vouch for. The event follows all that the feed has."""
    heads = [log.state.seq, *(segment.seq for segment in log.chain.location.segments)]
    with suppress(Damaged):
        heads += [cursor.value.seq] if (cursor := await store.catalog.cursors.get(log.session_id)) else []
    return SessionDeleted(session_id=log.session_id, seq=max(heads) + 1, time=store.clock(), head=max(heads), hash="")


async def write_tombstone(store: Parts, log: SessionLog, end: SessionDeleted | None = None) -> SessionDeleted:
    """Follow a log's `session_deleted` with its tombstone. `end` stands in for that event in a damaged log."""
    session_id = log.session_id
    if tombstone := log.chain.location.deleted:
        return tombstone
    tombstone = log.state.deleted or end
    assert tombstone
    await mark(store, session_id, store.clock() + PASSES_AFTER_MS[0])
    await store.blobs.put(session_id, TOMBSTONE, "1", encode(tombstone))
    if log.state.key and (entry := await store.catalog.keys.get(hashed(log.state.key))) and entry.value == session_id:
        await store.catalog.keys.remove(entry)
    generation = log.chain.generation
    # Nothing can follow the closing commit, so there is no other writer to race.
    await store.catalog.locations.put(session_id, LogLocation(v=1, deleted=tombstone))
    await _drop(store, generation)
    return tombstone


async def erase(store: Parts, tombstone: SessionDeleted) -> None:
    session_id, names = tombstone.session_id, store.names
    store.logs.forget(session_id)
    # The fanout service finds this when it next moves the cursor, and erases what it has just published.
    await store.catalog.cursors.put(session_id, Cursor(deleted=True))
    await store.blobs.erase(session_id, keep_kind=TOMBSTONE)
    await store.transfers.erase(session_id)
    if waiting := await store.catalog.waiting.get(session_id):
        await store.catalog.waiting.remove(waiting)
    await store.feed.erase(session_id)
    if not await store.streams.last(names.feed_stream, names.feed(session_id, tombstone.type)):
        event = Announcement(tombstone.type, tombstone.seq, tombstone.time, encode(tombstone))
        await store.feed.publish(session_id, [(tombstone.hash, event)])


async def mark(store: Parts, session_id: str, at_ms: int) -> None:
    """Have the sweep erase the session at this time."""
    await store.catalog.marks.put(session_id, SweepMark(at_ms=at_ms, commit=_PAST_ANY_COMMIT))


async def read_tombstone(store: Parts, session_id: str) -> SessionDeleted | None:
    data = await store.blobs.get(session_id, TOMBSTONE, "1")
    return msgspec.json.decode(data, type=SessionDeleted) if data else None


async def _drop(store: Parts, generation: Generation | None) -> None:
    if generation:
        await store.streams.drop(store.names.log_stream(generation))
        store.live_limit.left(generation.session_id)
