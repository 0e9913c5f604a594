"""Removing the last traces of deleted sessions, so that nothing grows with the number that once existed.

Until then, a tombstone keeps a late effect, a frozen process or a resent `create` from making its session again.
Any number of processes may do this at once, and any step may be repeated.
"""

from contextlib import suppress

from turnstream.store.format.versions import Unreadable
from turnstream.store.lifecycle import delete
from turnstream.store.lifecycle.parts import StoreParts

KEPT_MS = 35 * 86_400_000
"""Far longer than a `requestId` is kept. And by then, each month in which the session spent anything is settled."""


async def forget_old_tombstones(store: StoreParts) -> None:
    """Tombstones are stored in the order of their deletes, so this costs two requests when none is old enough."""
    # While the feed has a session's end, an import must not get its id.
    feed_ms = (await store.streams.config(store.names.feed_stream)).get("max_age", 0) // 10**6
    tombstones = store.names.subject("blobs", "*", delete.TOMBSTONE, "1", "0")
    async for stored in store.streams.scan(store.names.stream("blobs"), tombstones):
        session_id = stored.subject.split(".")[2]
        with suppress(Unreadable), store.bus.continuity.unbroken():  # A restore may bring the session back.
            if tombstone := await delete.read_tombstone(store, session_id):
                age_ms = store.clock() - tombstone.time
                if age_ms >= max(KEPT_MS, feed_ms):
                    await _forget(store, session_id)
                elif age_ms >= 0:  # One that a wrong clock has put in the future must not hold up the rest.
                    return


async def _forget(store: StoreParts, session_id: str) -> None:
    """Entries are read before the checks and removed by revision, so an import that takes the id loses nothing."""
    catalog, index = store.catalog, store.index
    cursor, entries = await catalog.cursors.get(session_id), await index.entries_of(session_id)
    links, spent = await index.links_from(session_id), await store.spend.entries_of(session_id)
    if await catalog.marks.get(session_id):
        return  # It is still being erased.
    location = await catalog.locations.get(session_id)
    if location and not location.value.deleted:
        return
    for parent_id in sorted({entry.parent for entry in entries if entry.parent}):
        if await catalog.locations.get(parent_id):  # Its `delete` with `includeForks` must still reach these.
            for fork_id in await index.forks(session_id):
                await index.link(parent_id, fork_id)
    for account, counted in spent.items():
        await store.spend.forget(account, counted)
    for entry in entries + links:
        await index.remove(entry)
    await store.file_bytes.remove(session_id)
    if cursor:
        await catalog.cursors.remove(cursor)
    if location:
        await catalog.locations.remove(location)
    await store.blobs.remove(session_id, delete.TOMBSTONE, "1")  # Last, since it is what the next look finds.
