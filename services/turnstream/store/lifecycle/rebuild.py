"""Rebuilding the catalog from the streams, segments and tombstones."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from msgspec.structs import replace

from turnstream.bus.streams import StreamStat
from turnstream.engine.run import work
from turnstream.engine.state import State
from turnstream.protocol.errors import CommandError
from turnstream.store.format.commits import parse
from turnstream.store.format.versions import Damaged, Unreadable, reading
from turnstream.store.lifecycle import create, delete
from turnstream.store.lifecycle.archive import record_waiting
from turnstream.store.lifecycle.listed import for_catalog, record_outcome
from turnstream.store.lifecycle.parts import StoreParts
from turnstream.store.log.chain import Chain
from turnstream.store.log.errors import Deleted, Missing, NotFound
from turnstream.store.names import Generation
from turnstream.store.tables import segments
from turnstream.store.tables.catalog import Cursor, LogLocation, Versioned, key_within
from turnstream.store.tables.segments import Segment, edition_number

logger = logging.getLogger(__name__)

T = TypeVar("T")

_AT_ONCE = 32


async def rebuild_catalog(store: StoreParts, progress: Callable[[int], None]) -> int:
    """Restore every entry that is missing, and return how many sessions there are. It is safe while services run."""
    streams, stored, deleted = await _survey(store)
    session_ids, found = sorted(streams.keys() | stored.keys() | deleted), []
    for start in range(0, len(session_ids), _AT_ONCE):
        batch = session_ids[start : start + _AT_ONCE]
        states = await asyncio.gather(
            *(_unless_unreadable(_restore_entry(store, one, streams[one], stored[one])) for one in batch)
        )
        found += [_index_fields(state) for state in states if state]
        progress(start + len(batch))
    for state in sorted(found, key=lambda state: state.created_at):
        await store.index.add(state)
    # Last, so that if this is interrupted, the sweep still finds each stream that has no entry, and lists it.
    for session_id, stats in streams.items():
        if stats and not await store.catalog.locations.get(session_id):
            await _unless_unreadable(restore(store, session_id, stats))
    return len(found)


async def all_sessions(store: StoreParts) -> set[str]:
    """The id of every session, deleted or not. Any that the catalog has lost gets its entry back."""
    streams, stored, deleted = await _survey(store)
    # A stream with one commit, or segments with a mark of no commits, may be a session that is still being made.
    begun = {session_id for session_id, stats in streams.items() if any(stat.last_seq > 1 for stat in stats)}
    for session_id in (begun | stored.keys() | deleted) - {*await store.catalog.locations.keys()}:
        if not (mark := await store.catalog.marks.get(session_id)) or mark.value.commit:
            await _unless_unreadable(restore(store, session_id, streams[session_id], stored[session_id]))
    return {*await store.catalog.locations.keys()}


async def check_absent(store: StoreParts, session_id: str) -> None:
    """Before giving up on a session that has no entry: raise if the catalog has only lost it."""
    if await segments.stored(store.blobs, session_id) or await _streams_of(store, session_id):
        raise CommandError(
            "unavailable",
            f"The session {session_id} is stored, but the catalog lacks it. "
            "If that lasts, run `turnstream rebuild-catalog`.",
        )


async def _survey(store: StoreParts) -> tuple[dict[str, list[StreamStat]], dict[str, list[Segment]], set[str]]:
    """The streams and the segments, by session, and the sessions that have a tombstone."""
    streams: dict[str, list[StreamStat]] = defaultdict(list)
    stored: dict[str, list[Segment]] = defaultdict(list)
    for stat in await store.streams.stats(store.names.log("*"), whole=True):
        streams[store.names.generation_of(stat.name).session_id].append(stat)
    for session_id, name in await store.blobs.names(segments.KIND):
        stored[session_id].append(Segment.named(name))
    return streams, stored, {session_id for session_id, _ in await store.blobs.names(delete.TOMBSTONE)}


async def _streams_of(store: StoreParts, session_id: str) -> list[StreamStat]:
    stats = await store.streams.stats(store.names.log("*"), whole=True)
    return [stat for stat in stats if store.names.generation_of(stat.name).session_id == session_id]


async def _unless_unreadable(job: Awaitable[T]) -> T | None:
    try:
        return await job
    except Unreadable as error:
        logger.warning("%s", error)
        return None


async def heal(store: StoreParts, chain: Chain) -> None:
    """For an entry that names a stream or segment that is gone: replace it, if the log has only moved on without it.

    An earlier state of the log is never taken, since that would lose history unseen.
    """
    session_id, named, revision = chain.session_id, chain.location, chain.revision
    with store.bus.continuity.unbroken():
        streams = await _streams_of(store, session_id)
        found = await _find_location(store, session_id, streams, await segments.stored(store.blobs, session_id))
        if not found or not (found.deleted or found.base > named.base):
            return
        # A stream's number must not fall, or a generation that is over could seem to be under way.
        found = found if found.token else replace(found, generation=max(found.generation, named.generation))
        await store.catalog.locations.swap(session_id, found, revision)
    logger.warning("The catalog was behind the log, and has been corrected.", extra={"session_id": session_id})


async def restore(
    store: StoreParts, session_id: str, streams: list[StreamStat], stored: list[Segment] | None = None
) -> bool:
    """Give one session that has no entry its entry. False if the beginning of its log is gone."""
    stored = await segments.stored(store.blobs, session_id) if stored is None else stored
    if location := await _find_location(store, session_id, streams, stored):
        if not location.deleted:  # First, since nothing looks at the session again once it has its entry.
            with suppress(Damaged):  # It still gets its entry, so that it can be forked and deleted.
                state = await _state_in(store, session_id, location)
                location = replace(location, v=state.format)
                await store.index.add(state)
        await _restore_entries(store, await store.catalog.locations.swap(session_id, location, 0))
    return bool(location)


async def _restore_entry(
    store: StoreParts, session_id: str, streams: list[StreamStat], stored: list[Segment]
) -> State | None:
    if not (entry := await store.catalog.locations.get(session_id)):
        if not (location := await _find_location(store, session_id, streams, stored)):
            return None
        if location.token:
            return await _state_in(store, session_id, location)
        entry = await store.catalog.locations.swap(session_id, location, 0)
    return await _restore_entries(store, entry)


async def _restore_entries(store: StoreParts, entry: Versioned[LogLocation]) -> State | None:
    """Restore the session's key, cursor, mark and spend. Returns None if it is deleted."""
    session_id, log = entry.key, store.logs.new(entry.key)
    try:
        log.chain.move_to(entry)
        state = await log.refresh()
    except Deleted:
        await delete.mark(store, session_id, at_ms=1)
        return None
    await store.spend.count(state, every_month=True)
    await store.file_bytes.count(state)
    if state.key:
        await create.bind_key(store, key_within(state.tenant, state.key, memory=state.memory), session_id)
    if state.archived and not log.chain.location.token:
        # Only what is on the feed is ever archived. A live session's events go on the feed again.
        await store.catalog.cursors.swap(session_id, Cursor(commit=log.chain.location.base, seq=state.seq), 0)
        await record_waiting(store, log)
    if not log.chain.location.knows_outcome:
        await record_outcome(store, state)
    if due := work.first_look(state):
        await store.queues.add(session_id, due)
    return state


async def _find_location(
    store: StoreParts, session_id: str, streams: list[StreamStat], stored: list[Segment]
) -> LogLocation | None:
    if tombstone := await delete.read_tombstone(store, session_id):
        return LogLocation(v=1, deleted=tombstone)
    # Of racing streams, only the one that went live has more than its first commit.
    for stat in sorted(
        streams, key=lambda stat: (store.names.generation_of(stat.name).number, stat.last_seq), reverse=True
    ):
        generation: Generation = store.names.generation_of(stat.name)
        first = await store.streams.at(stat.name, [1])
        if first and first[0].data:
            with reading(session_id, "the first commit of its stream"):
                envelope = parse(await store.logs.new(session_id).chain.body(generation, first[0]))
                edition = next((one.get("edition", "") for one in envelope.records if one["type"] == "_woken"), "")
            last = max((segment.last for segment in stored if envelope.prev.startswith(segment.hash)), default=0)
            if (earlier := _lead_up_to(last, edition, stored) if envelope.prev else []) is not None:
                live = LogLocation(v=1, generation=generation.number, token=generation.token)
                return replace(live, segments=earlier, edition=edition)
    # An edition that went live has more commits than the one before it. So of two that end together, the older counts.
    end = max(stored, key=lambda segment: (segment.last, -edition_number(segment.edition)), default=None)
    if not (end and (earlier := _lead_up_to(end.last, end.edition, stored))):
        return None
    generation_number = max((store.names.generation_of(stat.name).number for stat in streams), default=0)
    location = LogLocation(v=1, generation=generation_number, segments=earlier, edition=end.edition)
    try:
        state = await _state_in(store, session_id, location)
    except Damaged:
        return location if earlier[-1].origin == session_id else None
    if not state.archived or state.session_id != session_id:
        return None  # A fork or import that never appeared.
    return replace(location, v=state.format, archived=for_catalog(store, state), has_outcome=True)


async def _state_in(store: StoreParts, session_id: str, location: LogLocation) -> State:
    """The state after the first commit of this location's stream. Another location may yet be the one that counts."""
    log = store.logs.new(session_id)
    log.chain.move_to(Versioned(session_id, location, 0))
    try:
        with store.bus.continuity.unbroken():
            await log.fold_to(location.base + bool(location.token))
    except NotFound:  # The chain missed a commit, and asked the catalog where it has gone.
        raise Missing(session_id, "some of its commits are missing") from None
    return log.state


def _lead_up_to(last: int, edition: str, stored: list[Segment]) -> list[Segment] | None:
    """The segments from the first commit to `last`. An edition keeps the first segments of earlier ones."""
    by_last: dict[int, list[Segment]] = defaultdict(list)
    for segment in sorted(stored, key=lambda segment: (-edition_number(segment.edition), segment.first)):
        by_last[segment.last].append(segment)
    found: list[Segment] = []
    while last or not found:
        number = edition_number(edition)
        fitting = [one for one in by_last[last] if one.edition == edition or edition_number(one.edition) < number]
        if not fitting:
            return None
        found.append(fitting[0])
        last, edition = fitting[0].first - 1, fitting[0].edition
    return found[::-1]


def _index_fields(state: State) -> State:
    return State(session_id=state.session_id, agent=state.agent, parent=state.parent, created_at=state.created_at)
