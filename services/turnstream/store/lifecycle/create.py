"""Creating and forking sessions. Each appears whole or not at all, and once for each `key` and `requestId`."""

import asyncio
from contextlib import suppress
from time import monotonic

from msgspec.structs import replace

from turnstream.engine.commands import decisions, lifecycle, memories
from turnstream.engine.commands.imported.history import History
from turnstream.engine.run import work
from turnstream.engine.state import Spawn, State
from turnstream.engine.step import Step
from turnstream.protocol import commands as cmd
from turnstream.protocol.errors import CommandError
from turnstream.protocol.events import SessionPoint
from turnstream.protocol.replies import AgentInfo, Created
from turnstream.store.format.commits import cut_after, parse
from turnstream.store.lifecycle import delete, generations
from turnstream.store.lifecycle.parts import StoreParts
from turnstream.store.log.errors import Deleted, Rewritten
from turnstream.store.log.session_log import SessionLog
from turnstream.store.names import new_session_id, nonce
from turnstream.store.tables.catalog import LogLocation, Reservation, SweepMark, hashed, key_within
from turnstream.store.tables.segments import Segment, SegmentWriter
from turnstream.store.tables.tenants import check_room

ABANDONED_AFTER_MS = 3_600_000
"""Segments whose fork or import has not appeared by then are removed."""
_FORK_WAIT_S = 1.0
_MAX_REDACTIONS = 10


async def create(store: StoreParts, command: cmd.Create, host: AgentInfo, history: History) -> Created:
    with store.bus.continuity.unbroken():  # A restore would take away the key that was bound to the session.
        return await _create(store, command, host, history)


async def _create(store: StoreParts, command: cmd.Create, host: AgentInfo, history: History) -> Created:
    decisions.check_head(State(), command)
    scope = f"tenant:{hashed(command.tenant)}" if command.tenant else ""
    reserved = await _reserve(store, command, scope)
    session_id = reserved.session_id
    if command.key:
        session_id = await bind_key(store, key_within(command.tenant, command.key), session_id)
    commit_id = hashed(command.request_id)[:8] if command.request_id else nonce()
    # Whoever finds the id with no session makes it, so a creator's crash holds nobody up.
    if not (command.key or command.request_id) or not await store.catalog.locations.get(session_id):
        if command.request_id and session_id != reserved.session_id:
            await store.catalog.reservations.put(_request_key(command, scope), replace(reserved, session_id=session_id))
        step = Step(State(), store.clock(), commit_id)
        lifecycle.create(step, session_id, command, host, history)
        if await begin(store, store.logs.new(session_id), step, []):
            return Created(session_id=session_id, created=True)
    elif session_id != reserved.session_id:
        return Created(session_id=session_id, created=False)
    return Created(session_id=session_id, created=not command.key or await _began_with(store, session_id, commit_id))


async def spawn(store: StoreParts, session_id: str, effect: Spawn, parent: State, host: AgentInfo) -> None:
    """Make a sub-agent's session, unless it has been made."""
    if not await store.catalog.locations.get(session_id):
        log = store.logs.new(session_id)
        step = log.step(State())
        lifecycle.spawn(step, session_id, effect, parent, host)
        kept_until_ms, files = 0, step.state.files
        if files.stored_bytes:
            check_room(files.stored_bytes, await store.tenants.room_for_files(parent))
            kept_until_ms = await expect_segments(store, session_id)
            await store.contents.copy(parent.session_id, session_id, files.contents.values())
        await begin(store, log, step, [], kept_until_ms)


async def _began_with(store: StoreParts, session_id: str, commit_id: str) -> bool:
    """Whether the session's first commit has this id. That tells which of several requests with one key made it."""
    chain = store.logs.handle(session_id).chain
    with suppress(Deleted):
        await chain.locate()
        return parse((await chain.read([1]))[0].data).id == commit_id
    return False


async def fork(store: StoreParts, parent: SessionLog, command: cmd.Fork) -> Created:
    with store.bus.continuity.unbroken():  # A restore would take away the segments that were copied so far.
        for _ in range(_MAX_REDACTIONS):
            if parent.needs_recheck:
                await parent.refresh()
            with suppress(Rewritten):
                return await _fork(store, parent, command)
        raise Rewritten(parent.session_id)


async def _fork(store: StoreParts, parent: SessionLog, command: cmd.Fork) -> Created:
    scope, head, rewrites = parent.session_id, parent.state, parent.chain.rewrites
    memories.check_command(head, command)
    if not (reserved := await _reserved(store, command, scope)):
        decisions.check_head(head, command)
    seq = reserved.seq if reserved else head.seq if command.seq is None else command.seq
    past = await parent.state_at(seq)
    decisions.check_boundary(past)
    reserved = reserved or await _reserve(store, command, scope, seq)
    if reserved.seq != seq:  # The same request, sent twice at once, saw another head.
        return await fork(store, await store.logs.current(scope), command)

    session_id = reserved.session_id
    while (entry := await store.catalog.locations.get(session_id)) and _is_abandoned(entry.value):
        session_id = f"{session_id.rpartition('-')[0]}-{hashed(session_id)[:10]}"  # The same for every repeat.
    if not entry:
        try:
            await _copy(store, parent, session_id, past, rewrites)
        except CommandError as cause:
            was_abandoned = isinstance(cause, Deleted) and cause.tombstone.session_id == session_id
            if cause.code == "failed":  # A file that seems damaged may just have been redacted.
                await parent.chain.locate()
            if not was_abandoned and parent.chain.rewrites == rewrites:
                raise
            await delete.abandon(store, session_id)
            raise Rewritten(scope) from None
    return Created(session_id=session_id, created=True)


async def _copy(store: StoreParts, parent: SessionLog, session_id: str, past: State, rewrites: int) -> None:
    seq = past.seq
    if past.files.stored_bytes:
        check_room(past.files.stored_bytes, await store.tenants.room_for_files(parent.state))
    kept_until_ms = await expect_segments(store, session_id)
    # Before the copy, so that a redaction of the parent either finds this fork, or is noticed by it below.
    point = SessionPoint(session_id=parent.session_id, seq=seq)
    await store.index.add(State(session_id=session_id, agent=past.agent, parent=point))
    writer, log = SegmentWriter(store.blobs, session_id), store.logs.new(session_id)
    number = await parent.chain.find(seq, parent.length)
    prev = ""
    async for batch in parent.chain.batches(1, number):
        prev = parent.chain.check_links(batch, prev)  # The parent may have been loaded from a snapshot past damage.
        store.room.take(sum(len(commit.data) for commit in batch))  # If it refuses, the sweep erases the rest.
        await writer.add(commit for commit in batch if commit.number < number)
    last = cut_after(batch[-1], seq)
    await writer.add([last])
    if last is batch[-1]:  # The fork has the notes that follow the event in its commit, and no later ones.
        past = await parent.state_after(number)
    if past.files.stored_bytes:
        await store.contents.copy(parent.session_id, session_id, past.files.contents.values())
        await parent.refresh()  # This raises if a delete has cut the copies short.
    log.length, log.hash = number, last.hash
    host = await store.catalog.agents.get(past.agent)  # The parent may have moved to another agent since.
    step = log.step(past)
    lifecycle.fork(step, session_id, parent.session_id, host.value if host else None)
    for later in await parent.redacted_events(one for one in parent.state.redactions if one > seq):
        lifecycle.vouch_again(step, later, seq, last_whole=number if last is batch[-1] else number - 1)
    written = await writer.finish()
    await parent.chain.locate()
    parent.chain.check_not_rewritten(rewrites)
    await begin(store, log, step, written, kept_until_ms)


async def settle_fork(store: StoreParts, session_id: str) -> None:
    """After its parent was redacted: return once the fork has appeared, or never will. Its maker then begins again."""
    give_up_at = monotonic() + _FORK_WAIT_S
    while not (entry := await store.catalog.locations.get(session_id)) and monotonic() < give_up_at:
        await asyncio.sleep(0.05)
    if not entry and not ((mark := await store.catalog.marks.get(session_id)) and not mark.value.commit):
        return  # It is not being copied: it has just appeared, or the catalog has lost it.
    if not entry or _is_abandoned(entry.value):
        await delete.abandon(store, session_id)


def _is_abandoned(location: LogLocation) -> bool:
    return bool(location.deleted and delete.is_abandoned(location.deleted))


async def expect_segments(store: StoreParts, session_id: str) -> int:
    """Have the sweep erase the session's segments if it never appears. Returns a time until which they are safe."""
    now = store.clock()
    await generations.mark(store, session_id, SweepMark(at_ms=now + ABANDONED_AFTER_MS))
    return now + ABANDONED_AFTER_MS // 2


async def begin(
    store: StoreParts, log: SessionLog, step: Step, inherited: list[Segment], kept_until_ms: int = 0
) -> bool:
    """Start a new session with this step. False if it exists already."""
    log.bytes_since_snapshot = sum(segment.size for segment in inherited)
    if began := await generations.begin(store, log, step, inherited, kept_until_ms):
        for item in filter(None, [*work.unclaimed(step.state), work.first_look(step.state)]):
            await store.queues.add(log.session_id, item)
    # Left in place, the mark would have the sweep erase this session if the catalog were lost.
    if (
        (inherited or kept_until_ms)
        and (mark := await store.catalog.marks.get(log.session_id))
        and not mark.value.commit
    ):
        await store.catalog.marks.remove(mark)
    return began


async def bind_key(store: StoreParts, key: str, proposed: str) -> str:
    """The session that has this `key_within`: the proposed one, unless another has it and is not deleted."""
    keys, revision = store.catalog.keys, 0
    while True:
        entry = await keys.swap(key, proposed, revision)
        location = None if entry.value == proposed else await store.catalog.locations.get(entry.value)
        if not (location and location.value.deleted):
            return entry.value
        revision = entry.revision


def _request_key(command: cmd.Write, scope: str) -> str:
    return hashed(f"{scope} {command.request_id}")


async def _reserved(store: StoreParts, command: cmd.Write, scope: str) -> Reservation | None:
    entry = command.request_id and await store.catalog.reservations.get(_request_key(command, scope))
    if entry:
        decisions.check_repeat(command, entry.value.digest)
    return entry.value if entry else None


async def _reserve(store: StoreParts, command: cmd.Write, scope: str, seq: int = 0) -> Reservation:
    reservation = Reservation(digest=decisions.digest(command), session_id=new_session_id(), seq=seq)
    if command.request_id:
        entry = await store.catalog.reservations.swap(_request_key(command, scope), reservation, 0)
        decisions.check_repeat(command, entry.value.digest)
        return entry.value
    return reservation
