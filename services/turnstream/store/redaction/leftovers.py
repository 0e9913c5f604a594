"""Removing every old copy of a log that has been rewritten. None of it needs the text, so the sweep can do it too."""

from msgspec.structs import replace

from turnstream.store.files.collector import blobs_named_by
from turnstream.store.lifecycle import generations
from turnstream.store.lifecycle.delete import PASSES_AFTER_MS
from turnstream.store.lifecycle.parts import StoreParts
from turnstream.store.log import snapshots
from turnstream.store.log.errors import Deleted
from turnstream.store.log.restores import announce_redaction
from turnstream.store.names import Generation
from turnstream.store.redaction import feed
from turnstream.store.tables import segments
from turnstream.store.tables.catalog import Leftovers, Versioned


async def expect(store: StoreParts, session_id: str, generation: Generation | None, blobs: list[str]) -> None:
    """Before a rewritten log is put in place: note what that will leave behind, besides what earlier ones have."""
    table, now = store.catalog.leftovers, store.clock()
    entry = await table.get(session_id)
    while True:
        old = entry.value if entry else Leftovers(since_ms=now)
        streams = {*old.streams, *([store.names.log_stream(generation)] if generation else [])}
        new = Leftovers(since_ms=now, streams=sorted(streams), blobs=sorted({*old.blobs, *blobs}))
        if (entry := await table.swap(session_id, new, entry.revision if entry else 0)).value == new:
            return


def due_at(leftovers: Leftovers) -> int:
    """The sweep goes over them more than once, since a slow or frozen process may still write a copy."""
    return leftovers.since_ms + PASSES_AFTER_MS[leftovers.passes]


async def remove(store: StoreParts, session_id: str, leftovers: Leftovers) -> None:
    """All but the feed's events. It removes only what the log no longer needs, so it is safe at any time."""
    with store.bus.continuity.unbroken():
        log = await store.logs.current(session_id)
        state, location = log.state, log.chain.location
        announce_redaction(store.bus, store.names, session_id)
        await generations.remove_replaced(store, session_id, location, await segments.begun(store.blobs, session_id))
        for generation in map(store.names.generation_of, leftovers.streams):
            if generations.is_over(generation, location):
                await generations.remove(store, generation, location, [])
        await snapshots.remove_outdated(store.blobs, session_id)
        await snapshots.remove_unredacted(store.blobs, state)
        for blob in set(leftovers.blobs) - await blobs_named_by(log):
            await store.contents.drop(session_id, blob)
        if not leftovers.passes:  # A transfer is soon gone by itself, and a later one belongs to somebody's request.
            await store.transfers.erase(session_id)


async def sweep(store: StoreParts, entry: Versioned[Leftovers]) -> None:
    table, session_id, leftovers = store.catalog.leftovers, entry.key, entry.value
    if await table.get(session_id) != entry:
        return
    try:
        await remove(store, session_id, replace(leftovers, passes=leftovers.passes + 1))
        # While the fanout service has yet to reach a `redacted`, that one corrects the feed.
        log = await store.logs.current(session_id)
        if await feed.has_reached(store, log):
            await feed.correct(store, log, log.state.redactions)
    except Deleted:
        await table.remove(entry)
        return
    if leftovers.passes + 1 < len(PASSES_AFTER_MS):
        await table.swap(session_id, replace(leftovers, passes=leftovers.passes + 1), entry.revision)
    else:
        await table.remove(entry)
