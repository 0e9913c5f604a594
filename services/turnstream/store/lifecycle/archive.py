"""Moving an idle session's commits from its stream to segments, and giving it a stream again."""

import asyncio
from time import monotonic

from msgspec.structs import replace

from turnstream.engine import notes
from turnstream.engine.commands import lifecycle
from turnstream.engine.redaction.decisions import HOLD_MS
from turnstream.engine.run import work
from turnstream.store.format.commits import parse
from turnstream.store.format.versions import Damaged
from turnstream.store.lifecycle.generations import begin, is_over, mark, queue_work, remove
from turnstream.store.lifecycle.listed import for_catalog
from turnstream.store.lifecycle.parts import StoreParts
from turnstream.store.log import snapshots
from turnstream.store.log.session_log import SessionLog
from turnstream.store.tables import segments
from turnstream.store.tables.catalog import SweepMark

SNAPSHOT_AFTER_BYTES = 8 * 1024
"""Less than this is as quick to fold again as a snapshot is to load."""
_SEAL_POLL_S = 0.02


async def wake(store: StoreParts, log: SessionLog) -> None:
    """Give an archived session a stream again, or find that someone has. The caller holds the log's lock."""
    await finish_archiving(store, log)
    if not log.chain.location.token and log.chain.location.base == log.length:
        await _begin_after(store, log, log.chain.location.segments)


async def reopen(store: StoreParts, log: SessionLog) -> None:
    """Wait for the redaction that has sealed the log. If it seems to have died, go on with the log as it is.

    The log is never archived in between, since only its stream would lead the sweep to its work after a crash.
    """
    chain, wait_ms = log.chain, min(HOLD_MS, log.state.held_until - store.clock())
    give_up_at = monotonic() + wait_ms / 1000
    while (length := await chain.length()) == log.length and monotonic() < give_up_at:
        await asyncio.sleep(_SEAL_POLL_S)
    location, revision, generation = chain.location, chain.revision, chain.generation
    if length != log.length or (generation and location.base >= length):
        return
    writer = segments.SegmentWriter(store.blobs, log.session_id, location.edition)
    async for batch in chain.batches(location.base + 1, length):
        await writer.add(batch)
    written = await writer.finish()
    if chain.revision == revision and await _begin_after(store, log, location.segments + written):
        await queue_work(store, log)
    if generation and is_over(generation, chain.location):
        await remove(store, generation, chain.location, written)


async def _begin_after(store: StoreParts, log: SessionLog, earlier: list[segments.Segment]) -> bool:
    step, edition = log.step(log.state), log.chain.location.edition
    step.note(notes.Woken(edition=edition))
    return await begin(store, log, step, earlier, edition=edition)


async def archive(store: StoreParts, log: SessionLog) -> bool:
    """Archive the session, if it needs no worker and its events are all on the feed. Returns whether it is archived."""
    cursor = await store.catalog.cursors.get(log.session_id)
    fed = cursor.value.seq if cursor else 0
    await log.commit(lambda step: lifecycle.archive(step) if step.state.seq <= fed else None)
    async with log.locked():
        await finish_archiving(store, log)
    return log.state.archived and not log.state.sealed


async def record_waiting(store: StoreParts, log: SessionLog, *, was_archived: bool = False) -> None:
    """Store what an archived session waits for: a reminder of its deadline, and a mark if its run waits."""
    state, session_id = log.state, log.session_id
    if at_ms := work.next_look_ms(state, store.clock()):
        await store.queues.add(session_id, work.Due("wait", at_ms=at_ms))
    if work.waits_for_others(state):
        await mark(store, session_id, SweepMark(commit=log.length))
    elif was_archived:
        await _remove_mark(store, session_id, up_to_commit=log.length - 1)


async def _remove_mark(store: StoreParts, session_id: str, up_to_commit: int) -> None:
    if (old := await store.catalog.marks.get(session_id)) and old.value.commit <= up_to_commit:
        await store.catalog.marks.remove(old)


async def finish_archiving(store: StoreParts, log: SessionLog) -> None:
    """If the stream has its closing commit, move it to segments. The caller holds the log's lock."""
    chain = log.chain
    location, revision, generation = chain.location, chain.revision, chain.generation
    if not (generation and log.state.archived and log.length > location.base) or log.state.sealed:
        return
    # A short last segment is written anew with what follows it, so that frequent wakes do not pile segments up.
    tail = location.segments[-1] if location.segments else None
    tail = tail if tail and tail.size < segments.TARGET_BYTES and tail.origin == log.session_id else None
    writer, prev, largest = segments.SegmentWriter(store.blobs, log.session_id, location.edition), None, 0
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
    await record_waiting(store, log, was_archived=bool(location.segments))

    kept = location.segments[:-1] if tail else location.segments
    archived = replace(
        location,
        v=log.state.format,
        token=None,
        segments=kept + written,
        archived=for_catalog(store, log.state),
        has_outcome=True,
    )
    chain.move_to(await store.catalog.locations.swap(log.session_id, archived, revision))
    if chain.location.token == generation.token:
        return
    if chain.location.generation > location.generation:
        # This process was slow, and the session has woken since. So a mark that was just written is out of date.
        await _remove_mark(store, log.session_id, up_to_commit=log.length)
    # The size counts too, since the first release leaves no sign that it has begun a blob.
    has_blobs = largest > store.blobs.chunk_bytes or await chain.has_begun_a_blob(generation)
    await remove(store, generation, chain.location, [tail, *written] if tail else written, has_blobs=has_blobs)
    store.live_limit.left(log.session_id)
