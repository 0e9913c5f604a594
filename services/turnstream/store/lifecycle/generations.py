"""A *generation* is one stream of a session's log. A session gets one when it is made, and again when it wakes.

A generation goes live by a compare-and-set on the catalog, once its stream has its first commit. It ends with a
closing commit, after which anyone may copy it to segments and drop it. Stream names are never used twice, so a late
append or drop cannot reach a later generation.

Dropping a stream that the catalog names would end its session for good, and a cluster's answers can mislead. A write
may be refused because of its own first copy, which is still being replicated. A read may come from a leader that has
been replaced. So a stream is dropped only on evidence that no later write can overturn: see `is_over`.
"""

from time import monotonic

from turnstream.bus.core import NoAnswer
from turnstream.bus.retry import RetryDeadline
from turnstream.bus.streams import Conflict, StoreFull
from turnstream.engine.run import work
from turnstream.engine.step import Step
from turnstream.folders.chunks import run_all
from turnstream.protocol.errors import CommandError
from turnstream.store.format.commits import Commit
from turnstream.store.format.due_header import due_header
from turnstream.store.lifecycle.parts import StoreParts
from turnstream.store.log.session_log import SessionLog
from turnstream.store.names import Generation, nonce
from turnstream.store.tables import segments
from turnstream.store.tables.catalog import LogLocation, SweepMark

ORPHAN_AFTER_MS = 30_000
"""The sweep leaves a stream that the catalog does not name to its creator for this long."""
_CREATOR_HAS_S = 0.8 * ORPHAN_AFTER_MS / 1000
"""How much of that time the creator counts on. The rest allows for clocks that differ."""


def is_over(generation: Generation, location: LogLocation) -> bool:
    """Whether the generation can never be live from now on. That stays true however old this location is."""
    return bool(location.deleted) or (location.token != generation.token and location.generation >= generation.number)


async def begin(
    store: StoreParts,
    log: SessionLog,
    step: Step,
    earlier: list[segments.Segment],
    kept_until_ms: int = 0,
    edition: str = "",
) -> bool:
    """Make the step the first commit of a new stream. False if another generation went live instead.

    `kept_until_ms` is for `earlier` segments that no catalog entry names yet, and that the sweep may erase after it.
    """
    chain, locations = log.chain, store.catalog.locations
    generation, revision = Generation(log.session_id, chain.location.generation + 1, nonce(12)), chain.revision
    location = LogLocation(
        v=step.state.format, generation=generation.number, token=generation.token, segments=earlier, edition=edition
    )
    commit, _ = log.encode_commit(step)
    stream = store.names.log_stream(generation)

    await store.live_limit.admit(log.session_id)
    ours_until = monotonic() + _CREATOR_HAS_S
    await _create_stream(store, generation)
    if not revision and monotonic() > ours_until:
        # The sweep may have given up on the stream, and a second sweep's drop may still be on its way.
        raise CommandError(
            "unavailable", "Making the session's stream took so long that it was given up on. Try again."
        )
    try:
        await _write_first_commit(store, log, generation, location.base, commit, due_header(step.state), revision)
        if kept_until_ms and store.clock() > kept_until_ms:
            raise CommandError("unavailable", "Copying the log took so long that it was given up on. Try again.")
        if not revision:
            await store.index.add(step.state)
    except StoreFull:
        if monotonic() < ours_until:  # After that, the sweep may have given it an entry.
            await store.streams.drop(stream)
        raise

    deadline = RetryDeadline()
    while (entry := await locations.swap(log.session_id, location, revision)).revision == revision:
        # It was refused, yet nothing has changed. The write that is in the way may be our own.
        await deadline.pause("a write is still being replicated")
    if is_over(generation, entry.value):
        await store.streams.drop(stream)
    chain.move_to(entry)
    if entry.value.token != generation.token:
        return False
    chain.remember(commit)
    log.on_committed(commit, step)
    return True


async def queue_work(store: StoreParts, log: SessionLog) -> None:
    """For a generation that follows a sealed one, in which workers found nothing to do."""
    for item in work.unclaimed(log.state):
        await store.queues.add(log.session_id, item)


async def put_back(store: StoreParts, generation: Generation, commit: Commit, due: str) -> None:
    """Make a stream that begins with a commit from a backup. The caller gives the session its entry in the catalog."""
    await _create_stream(store, generation)
    await _write_first_commit(
        store, store.logs.new(generation.session_id), generation, commit.number - 1, commit, due, 0
    )


async def _create_stream(store: StoreParts, generation: Generation) -> None:
    names = store.names
    await store.streams.create(
        names.log_stream(generation), names.log(generation.token), deny_delete=True, deny_purge=True
    )


async def _write_first_commit(
    store: StoreParts, log: SessionLog, generation: Generation, base: int, commit: Commit, due: str, revision: int
) -> None:
    """Return once the commit is stored, or the catalog is past `revision`, so that the generation cannot go live."""
    deadline, stream = RetryDeadline(), store.names.log_stream(generation)
    while True:
        try:
            await log.chain.write(generation, base, commit, due)
            return
        except (NoAnswer, Conflict) as cause:
            # A new stream may not have its leader yet. Or it has lost its race, and the sweep has dropped it.
            if (now := await store.catalog.locations.get(log.session_id)) and now.revision > revision:
                return
            if isinstance(cause, Conflict) and any(first.data for first in await store.streams.at(stream, [1])):
                return  # An earlier attempt was stored. The sweep writes an empty message when it gives up.
            await deadline.pause(cause)


async def remove(
    store: StoreParts,
    generation: Generation,
    location: LogLocation,
    stored: list[segments.Segment],
    *,
    has_blobs: bool = True,
) -> None:
    """Remove a generation that is over, and those of the `stored` segments that have been replaced.

    The stream goes last, since it is what the sweep finds after a crash.
    """
    await remove_replaced(store, generation.session_id, location, stored)
    if has_blobs:
        await store.blobs.remove_kind(generation.session_id, generation.token)
    await store.streams.drop(store.names.log_stream(generation))


async def remove_replaced(
    store: StoreParts, session_id: str, location: LogLocation, stored: list[segments.Segment]
) -> None:
    """Segments of a later edition stay, since the redaction that is writing them may yet put them in place."""
    edition = segments.edition_number(location.edition)
    await run_all(
        store.blobs.remove(session_id, segments.KIND, segment.name)
        for segment in set(stored) - set(location.segments)
        if segment.last <= location.base and segments.edition_number(segment.edition) <= edition
    )


async def mark(store: StoreParts, session_id: str, new: SweepMark) -> None:
    """Mark the session for the sweep, unless it has a mark from later in its log."""
    await store.catalog.marks.put_unless_outranked(session_id, new, lambda mark: mark.commit)
