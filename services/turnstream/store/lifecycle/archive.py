"""Moving an idle session's commits from its stream to segments, and giving it a stream again."""

from msgspec.structs import replace

from turnstream.engine import lifecycle, notes, views, work
from turnstream.store.format.commits import parse
from turnstream.store.format.versions import Damaged
from turnstream.store.lifecycle.generations import begin, mark, retire
from turnstream.store.lifecycle.parts import Parts
from turnstream.store.log import snapshots
from turnstream.store.log.session_log import SessionLog
from turnstream.store.tables import segments
from turnstream.store.tables.catalog import SweepMark

SNAPSHOT_AFTER_BYTES = 8 * 1024
"""Less than this is as quick to fold again as a snapshot is to load."""


async def wake(store: Parts, log: SessionLog) -> None:
    """Give an archived session a stream again, or find that someone has. The caller holds the log's lock."""
    await finish_archiving(store, log)
    if not log.chain.location.token and log.chain.location.base == log.length:
        step = log.step(log.state)
        step.note(notes.Woken())
        await begin(store, log, step, log.chain.location.segments)


async def archive(store: Parts, log: SessionLog) -> bool:
    """Take the stream of a session that is at rest and whose events are all on the feed."""
    cursor = await store.catalog.cursors.get(log.session_id)
    fed = cursor.value.seq if cursor else 0
    await log.commit(lambda step: lifecycle.archive(step) if step.state.seq <= fed else None)
    async with log.locked():
        await finish_archiving(store, log)
    return log.state.archived


async def finish_archiving(store: Parts, log: SessionLog) -> None:
    """If the stream has its closing commit, move it to segments. The caller holds the log's lock."""
    chain = log.chain
    location, revision, generation = chain.location, chain.revision, chain.generation
    if not (generation and log.state.archived and log.length > location.base):
        return
    # A short last segment is written anew with what follows it, so that frequent wakes do not pile segments up.
    tail = location.segments[-1] if location.segments else None
    tail = tail if tail and tail.size < segments.TARGET_BYTES and tail.origin == log.session_id else None
    writer, prev, largest = segments.SegmentWriter(store.blobs, log.session_id), None, 0
    async for batch in chain.batches(tail.first if tail else location.base + 1, log.length):
        for commit in batch:
            if prev and parse(commit.data).prev != prev:
                raise Damaged(log.session_id, f"its chain of hashes breaks at commit {commit.number}")
            prev, largest = commit.hash, max(largest, len(commit.data))
        await writer.add(batch)
    written = await writer.finish()
    if log.bytes_since_snapshot > SNAPSHOT_AFTER_BYTES:
        await log.save_snapshot()
        await snapshots.remove_outdated(store.blobs, log.session_id)
    if waiting := work.waiting(log.state):
        await mark(store, log.session_id, SweepMark(at_ms=waiting.at_ms, commit=log.length))
    elif location.segments and (old := await store.catalog.marks.get(log.session_id)) and old.value.commit < log.length:
        await store.catalog.marks.remove(old)

    kept = location.segments[:-1] if tail else location.segments
    archived = replace(
        location,
        v=log.state.format,
        token=None,
        segments=kept + written,
        archived=views.session_info(log.state, archived=True),
    )
    chain.move_to(await store.catalog.locations.swap(log.session_id, archived, revision))
    if chain.location.token == generation.token:
        return
    has_blobs = largest > store.blobs.chunk_bytes
    await retire(store, generation, chain.location, [tail, *written] if tail else written, has_blobs=has_blobs)
    store.live_limit.left(log.session_id)
