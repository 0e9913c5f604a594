"""Deleting a session: a closing commit, a tombstone, and then every copy. Any step may be repeated by the sweep.

A log that is damaged, or in a full store, takes no closing commit. A pending delete then stands in for it.
"""

from collections.abc import Callable
from contextlib import suppress

import msgspec

from turnstream.bus.continuity import Interrupted
from turnstream.bus.streams import StoreFull
from turnstream.engine.commands import lifecycle
from turnstream.engine.state import State
from turnstream.engine.step import Step
from turnstream.protocol.errors import CommandError
from turnstream.protocol.events import SessionDeleted
from turnstream.protocol.wire import encode
from turnstream.store.format.commits import Announcement
from turnstream.store.format.versions import Damaged
from turnstream.store.lifecycle.parts import StoreParts
from turnstream.store.log.errors import Deleted
from turnstream.store.log.session_log import SessionLog
from turnstream.store.names import Generation
from turnstream.store.tables.catalog import DELETED, Cursor, LogLocation, SweepMark, key_within

TOMBSTONE = "tombstone"
PASSES_AFTER_MS = (10_000, 3_600_000)
"""When the sweep erases a deleted session again, since a slow or frozen process may write after the erasure."""


async def delete(store: StoreParts, log: SessionLog, check: Callable[[State], None] = lambda _: None) -> SessionDeleted:
    """Make the session unreadable for good. `erase` then removes its data.

    `check` may raise to prevent it, and is shown the very state that the delete would follow.
    """

    def decide(step: Step) -> None:
        check(step.state)
        lifecycle.delete(step, log.hash)

    try:
        with suppress(Deleted):
            await log.refresh()
            await log.commit(decide)
        if tombstone := log.chain.location.deleted:
            return tombstone
        tombstone = log.state.deleted
        assert tombstone
        await store.spend.count(log.state)
        await _free_key(store, log)
        await _write_tombstone(store, tombstone)
    except (Damaged, StoreFull) as cause:
        check(log.state)
        head_hash = "" if isinstance(cause, Damaged) else log.hash  # Nobody can vouch for a damaged log.
        tombstone = await store.pending_deletes.add(log.state.deleted or await _tombstone_for(store, log, head_hash))
        await _free_key(store, log)
        tombstone = await finish_pending(store, tombstone)
    return tombstone


async def finish_pending(store: StoreParts, tombstone: SessionDeleted) -> SessionDeleted:
    """Write the tombstone of a pending delete. On a full store, the session's data goes first, to make room."""
    session_id, tombstone = tombstone.session_id, await _after_last_event(store, tombstone)
    try:
        await _write_tombstone(store, tombstone)
    except StoreFull:
        await _remove_copies(store, session_id)
        await _drop(store, await _live_generation(store, session_id))
        try:
            await _write_tombstone(store, tombstone)
        except StoreFull:
            raise CommandError(
                "unavailable",
                "The session's data is removed, but the store is still too full to record that. "
                "Delete more sessions, and this delete finishes by itself.",
            ) from None
    await store.pending_deletes.remove(session_id)
    return tombstone


async def _after_last_event(store: StoreParts, pending: SessionDeleted) -> SessionDeleted:
    """The log may have gone on, if the store has had room since. Readers drop an event whose seq they have seen."""
    log = store.logs.handle(pending.session_id)
    try:
        state = await log.refresh()
    except Deleted as deleted:
        return deleted.tombstone
    except CommandError:
        return pending
    return pending if state.seq <= pending.head else await _tombstone_for(store, log, log.hash)


async def erase(store: StoreParts, tombstone: SessionDeleted) -> None:
    """A restore may have brought the session back, or may do so meanwhile. Then it must keep its data."""
    with store.bus.continuity.unbroken():
        entry = await store.catalog.locations.get(tombstone.session_id)
        if not (entry and entry.value.deleted):
            raise Interrupted
        await _erase(store, entry.value.deleted)  # After a restore, it may be that of a later delete.


async def _erase(store: StoreParts, tombstone: SessionDeleted) -> None:
    session_id, names = tombstone.session_id, store.names
    store.logs.forget(session_id)
    # The fanout service finds this when it next moves the cursor, and erases what it has just published.
    with suppress(StoreFull):  # Then the sweep's next pass does that.
        await store.catalog.cursors.put(session_id, Cursor(deleted=True))
    with suppress(StoreFull):
        await store.file_bytes.forget(session_id)
    await _remove_copies(store, session_id)
    if is_abandoned(tombstone):
        return
    if not await store.streams.last(names.feed_stream, names.feed(session_id, tombstone.type)):
        event = Announcement(tombstone.type, tombstone.seq, tombstone.time, encode(tombstone))
        await store.feed.publish(session_id, [(tombstone.hash, event)])


async def abandon(store: StoreParts, session_id: str) -> None:
    """Keep a fork that is still being copied from ever appearing, and erase it. One that has appeared is left alone."""
    tombstone = SessionDeleted(session_id=session_id, seq=0, time=store.clock(), head=0, hash="")
    entry = await store.catalog.locations.swap(session_id, LogLocation(v=1, deleted=tombstone), 0)
    if entry.value.deleted and is_abandoned(entry.value.deleted):
        await _write_tombstone(store, entry.value.deleted)
        await erase(store, entry.value.deleted)


def is_abandoned(tombstone: SessionDeleted) -> bool:
    """Whether the session never appeared, so that nobody is told of its end."""
    return not tombstone.seq


async def mark(store: StoreParts, session_id: str, at_ms: int) -> None:
    """Have the sweep erase the session at this time."""
    await store.catalog.marks.put(session_id, SweepMark(at_ms=at_ms, commit=DELETED))


async def read_tombstone(store: StoreParts, session_id: str) -> SessionDeleted | None:
    data = await store.blobs.get(session_id, TOMBSTONE, "1")
    return msgspec.json.decode(data, type=SessionDeleted) if data else None


async def _tombstone_for(store: StoreParts, log: SessionLog, head_hash: str) -> SessionDeleted:
    """Make the `session_deleted` event of a log that cannot be written to. Its `seq` follows all that the feed has."""
    heads = [log.state.seq, *(segment.seq for segment in log.chain.location.segments)]
    with suppress(Damaged):
        heads += [cursor.value.seq] if (cursor := await store.catalog.cursors.get(log.session_id)) else []
    head = max(heads)
    return SessionDeleted(session_id=log.session_id, seq=head + 1, time=store.clock(), head=head, hash=head_hash)


async def _free_key(store: StoreParts, log: SessionLog) -> None:
    keys, state = store.catalog.keys, log.state
    key = state.key and key_within(state.tenant, state.key, memory=state.memory)
    if key and (entry := await keys.get(key)) and entry.value == log.session_id:
        await keys.remove(entry)


async def _write_tombstone(store: StoreParts, tombstone: SessionDeleted) -> None:
    session_id = tombstone.session_id
    await mark(store, session_id, store.clock() + PASSES_AFTER_MS[0])
    await store.blobs.put(session_id, TOMBSTONE, "1", encode(tombstone))
    generation = await _live_generation(store, session_id)
    # No compare-and-set is needed. Other writers use one, and the sweep drops a stream that they make meanwhile.
    await store.catalog.locations.put(session_id, LogLocation(v=1, deleted=tombstone))
    await _drop(store, generation)


async def _live_generation(store: StoreParts, session_id: str) -> Generation | None:
    entry = await store.catalog.locations.get(session_id)
    return Generation(session_id, entry.value.generation, entry.value.token) if entry and entry.value.token else None


async def _drop(store: StoreParts, generation: Generation | None) -> None:
    if generation:
        await store.streams.drop(store.names.log_stream(generation))
        store.live_limit.left(generation.session_id)


async def _remove_copies(store: StoreParts, session_id: str) -> None:
    """Remove all of the session that lies in shared streams. This works on a full store too."""
    await store.transfers.erase(session_id)
    if outcome := await store.catalog.outcomes.get(session_id):
        await store.catalog.outcomes.remove(outcome)
    await store.feed.erase(session_id)
    await store.blobs.erase(session_id, keep_kind=TOMBSTONE)
