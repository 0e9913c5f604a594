"""Giving a session a stream, and taking it away.

A generation goes live by a compare-and-set on the catalog, once its stream has its first commit. It ends with a
closing commit, after which anyone may copy it to segments and drop it. Stream names are never used twice, so a late
append or drop cannot reach a later generation.
"""

from typing import TYPE_CHECKING

from msgspec.structs import replace

from turnstream.engine import notes, views, work
from turnstream.engine.step import Step
from turnstream.protocol.errors import CommandError
from turnstream.store.format.commits import FORMAT, parse
from turnstream.store.jetstream.bus import NoAnswer
from turnstream.store.jetstream.names import Generation, nonce, now_ms
from turnstream.store.jetstream.streams import Conflict, Patience
from turnstream.store.tables import segments
from turnstream.store.tables.blobs import CHUNK_BYTES
from turnstream.store.tables.catalog import Mark, Place
from turnstream.store.work.queues import due_header

if TYPE_CHECKING:
    from turnstream.store.log.session_log import SessionLog
    from turnstream.store.store import Store

SNAPSHOT_AFTER_BYTES = 8 * 1024
"""Less than this is as quick to fold again as a snapshot is to load."""


async def begin(log: "SessionLog", step: Step, earlier: list[segments.Segment], kept_until_ms: int = 0) -> bool:
    """Make the step the first commit of a new stream. False if another generation went live instead.

    `kept_until_ms` is for `earlier` segments that no catalog entry names yet, and that the sweep may erase after it.
    """
    store, chain = log.store, log.chain
    generation, revision = Generation(log.session_id, chain.place.generation + 1, nonce(12)), chain.revision
    place = Place(v=FORMAT, generation=generation.number, token=generation.token, segments=earlier)
    commit, _ = log.draft(step)
    stream = store.names.log_stream(generation)

    await store.room.admit(log.session_id)
    await store.streams.create(stream, store.names.log(generation.token), deny_delete=True, deny_purge=True)
    patience = Patience()
    while True:
        try:
            await chain.write(generation, place.base, commit, due_header(step.state))
            break
        except (NoAnswer, Conflict) as cause:
            # A new stream may not have its leader yet. Or it has lost its race, and the sweep has dropped it.
            if (now := await store.catalog.places.get(log.session_id)) and now.revision != revision:
                break
            if isinstance(cause, Conflict) and any(first.data for first in await store.streams.at(stream, [1])):
                break  # An earlier attempt was stored. An empty message would be the sweep's, giving up on us.
            await patience.pause(cause)
    if kept_until_ms and now_ms() > kept_until_ms:
        raise CommandError("unavailable", "Copying the log took so long that it was given up on. Try again.")
    if not revision:
        await store.index.add(step.state)

    held = await store.catalog.places.swap(log.session_id, place, revision)
    if held.value.token != generation.token:
        await store.streams.drop(stream)
    chain.move_to(held)
    if held.value.token != generation.token:
        return False
    chain.remember(commit)
    log.took(commit, step)
    return True


async def wake(log: "SessionLog") -> None:
    """Give an archived session a stream again, or find that someone has. The caller holds the log's lock."""
    await finish_archiving(log)
    if not log.chain.place.token and log.chain.place.base == log.length:
        step = Step(log.state, now_ms(), nonce())
        step.note(notes.Woken())
        await begin(log, step, log.chain.place.segments)


async def archive(log: "SessionLog") -> bool:
    """Take the stream of a session that is at rest and whose events are all on the feed."""
    cursor = await log.store.catalog.cursors.get(log.session_id)
    fed = cursor.value.seq if cursor else 0
    await log.commit(lambda step: work.archive(step) if step.state.seq <= fed else None)
    async with log.locked():
        await finish_archiving(log)
    return log.state.archived


async def finish_archiving(log: "SessionLog") -> None:
    """If the stream has its closing commit, move it to segments. The caller holds the log's lock."""
    store, chain = log.store, log.chain
    place, revision, generation = chain.place, chain.revision, chain.generation
    if not (generation and log.state.archived and log.length > place.base):
        return
    # A short last segment is written anew with what follows it, so that frequent wakes do not pile segments up.
    tail = place.segments[-1] if place.segments else None
    tail = tail if tail and tail.size < segments.TARGET_BYTES and tail.origin == log.session_id else None
    writer, prev, largest = segments.SegmentWriter(store.blobs, log.session_id), None, 0
    async for batch in chain.batches(tail.first if tail else place.base + 1, log.length):
        for commit in batch:
            if prev and parse(commit.data).prev != prev:
                raise CommandError("failed", f"The log of {log.session_id} is damaged. Run `turnstream verify` on it.")
            prev, largest = commit.hash, max(largest, len(commit.data))
        await writer.add(batch)
    written = await writer.finish()
    if log.bytes_since_snapshot > SNAPSHOT_AFTER_BYTES:
        await log.save_snapshot()
    if waiting := work.waiting(log.state):
        await mark(store, log.session_id, Mark(at_ms=waiting.at_ms, commit=log.length))
    elif place.segments and (old := await store.catalog.marks.get(log.session_id)) and old.value.commit < log.length:
        await store.catalog.marks.remove(old)

    kept = place.segments[:-1] if tail else place.segments
    archived = replace(
        place, token=None, segments=kept + written, archived=views.session_info(log.state, archived=True)
    )
    chain.move_to(await store.catalog.places.swap(log.session_id, archived, revision))
    if chain.place.token == generation.token:
        return
    has_blobs = largest > min(CHUNK_BYTES, store.bus.max_bytes)
    await retire(store, generation, chain.place, [tail, *written] if tail else written, has_blobs=has_blobs)
    store.room.left(log.session_id)


async def retire(
    store: "Store", generation: Generation, place: Place, stored: list[segments.Segment], *, has_blobs: bool = True
) -> None:
    """Remove a generation that is over, and those of the `stored` segments that have been replaced.

    The stream goes last, since it is what the sweep finds after a crash.
    """
    for segment in stored:
        if segment.last <= place.base and segment not in place.segments:
            await store.blobs.remove(generation.session_id, segments.KIND, segment.name)
    if has_blobs:
        await store.blobs.remove_kind(generation.session_id, generation.token)
    await store.streams.drop(store.names.log_stream(generation))


async def mark(store: "Store", session_id: str, new: Mark) -> None:
    """Mark the session for the sweep, unless it has a mark from later in its log."""
    held = await store.catalog.marks.swap(session_id, new, 0)
    while held.value != new and held.value.commit <= new.commit:
        held = await store.catalog.marks.swap(session_id, new, held.revision)
