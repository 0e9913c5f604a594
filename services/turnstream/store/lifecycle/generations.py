"""A *generation* is one stream of a session's log. A session gets one when it is made, and again when it wakes.

A generation goes live by a compare-and-set on the catalog, once its stream has its first commit. It ends with a
closing commit, after which anyone may copy it to segments and drop it. Stream names are never used twice, so a late
append or drop cannot reach a later generation.
"""

from turnstream.engine.step import Step
from turnstream.protocol.errors import CommandError
from turnstream.store.format.due_header import due_header
from turnstream.store.jetstream.bus import NoAnswer
from turnstream.store.jetstream.names import Generation, nonce
from turnstream.store.jetstream.retry import RetryDeadline
from turnstream.store.jetstream.streams import Conflict
from turnstream.store.lifecycle.parts import Parts
from turnstream.store.log.session_log import SessionLog
from turnstream.store.tables import segments
from turnstream.store.tables.catalog import LogLocation, SweepMark


async def begin(
    store: Parts, log: SessionLog, step: Step, earlier: list[segments.Segment], kept_until_ms: int = 0
) -> bool:
    """Make the step the first commit of a new stream. False if another generation went live instead.

    `kept_until_ms` is for `earlier` segments that no catalog entry names yet, and that the sweep may erase after it.
    """
    chain = log.chain
    generation, revision = Generation(log.session_id, chain.location.generation + 1, nonce(12)), chain.revision
    location = LogLocation(v=step.state.format, generation=generation.number, token=generation.token, segments=earlier)
    commit, _ = log.encode_commit(step)
    stream = store.names.log_stream(generation)

    await store.live_limit.admit(log.session_id)
    await store.streams.create(stream, store.names.log(generation.token), deny_delete=True, deny_purge=True)
    deadline = RetryDeadline()
    while True:
        try:
            await chain.write(generation, location.base, commit, due_header(step.state))
            break
        except (NoAnswer, Conflict) as cause:
            # A new stream may not have its leader yet. Or it has lost its race, and the sweep has dropped it.
            if (now := await store.catalog.locations.get(log.session_id)) and now.revision != revision:
                break
            if isinstance(cause, Conflict) and any(first.data for first in await store.streams.at(stream, [1])):
                break  # An earlier attempt was stored. An empty message would be the sweep's, giving up on us.
            await deadline.pause(cause)
    if kept_until_ms and store.clock() > kept_until_ms:
        raise CommandError("unavailable", "Copying the log took so long that it was given up on. Try again.")
    if not revision:
        await store.index.add(step.state)

    entry = await store.catalog.locations.swap(log.session_id, location, revision)
    if entry.value.token != generation.token:
        await store.streams.drop(stream)
    chain.move_to(entry)
    if entry.value.token != generation.token:
        return False
    chain.remember(commit)
    log.on_committed(commit, step)
    return True


async def retire(
    store: Parts,
    generation: Generation,
    location: LogLocation,
    stored: list[segments.Segment],
    *,
    has_blobs: bool = True,
) -> None:
    """Remove a generation that is over, and those of the `stored` segments that have been replaced.

    The stream goes last, since it is what the sweep finds after a crash.
    """
    for segment in stored:
        if segment.last <= location.base and segment not in location.segments:
            await store.blobs.remove(generation.session_id, segments.KIND, segment.name)
    if has_blobs:
        await store.blobs.remove_kind(generation.session_id, generation.token)
    await store.streams.drop(store.names.log_stream(generation))


async def mark(store: Parts, session_id: str, new: SweepMark) -> None:
    """Mark the session for the sweep, unless it has a mark from later in its log."""
    await store.catalog.marks.put_unless_outranked(session_id, new, lambda mark: mark.commit)
