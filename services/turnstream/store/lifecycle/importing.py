"""Making a session from an exported log."""

from collections.abc import AsyncIterator, Callable, Iterable, Iterator

import msgspec

from turnstream.engine import loop
from turnstream.engine.commands import lifecycle
from turnstream.engine.file_map import Content
from turnstream.engine.run import work
from turnstream.engine.state import State
from turnstream.protocol.errors import CommandError
from turnstream.protocol.files import clean_path
from turnstream.protocol.limits import MAX_WORKING_CHILDREN
from turnstream.protocol.subjects import NAME
from turnstream.store.format.audit import BrokenChain, Verified, Verifier, split_export
from turnstream.store.format.commits import Commit, Envelopes, unpack
from turnstream.store.format.contents import Piece, check_end, pieces_of
from turnstream.store.lifecycle import create, import_guard
from turnstream.store.lifecycle.memories import find_memory
from turnstream.store.lifecycle.parts import StoreParts
from turnstream.store.log.session_log import fold_records
from turnstream.store.names import new_session_id
from turnstream.store.tables.catalog import key_within
from turnstream.store.tables.guards import Guard
from turnstream.store.tables.segments import SegmentWriter
from turnstream.store.tables.tenants import check_room

_BATCH = 256


async def import_session(store: StoreParts, lines: Iterable[bytes | Piece], progress: Callable[[int], None]) -> str:
    """Check the whole log, then store it. It keeps its id and key where they are free. Returns the id."""
    verifier, (commits, pieces) = Verifier(), split_export(lines)
    chain = [verifier.add(data) for data in commits]
    source = verifier.finish()
    state = _fold(chain)
    if state.deleted:
        raise BrokenChain("The log is of a deleted session, so there is nothing to go on from.")
    if state.memory and state.key and (present := await find_memory(store, state.key, state.tenant)):
        raise CommandError("conflict", f"This memory exists, as {present.session_id}. Delete that to replace it.")
    if state.files.stored_bytes:
        check_room(state.files.stored_bytes, await store.tenants.room_for_files(State(tenant=state.tenant)))
    guard = await store.guards.of(state)
    await import_guard.check_commits(guard, chain)
    with store.bus.continuity.unbroken():  # A restore would take away the segments that were copied so far.
        return await _store(store, guard, chain, source, state, verifier.contents, pieces, progress)


async def _store(
    store: StoreParts,
    guard: Guard,
    chain: list[Commit],
    source: Verified,
    state: State,
    contents: list[Content],
    pieces: Iterator[bytes | Piece],
    progress: Callable[[int], None],
) -> str:
    session_id = new_session_id() if await store.catalog.locations.get(source.session_id) else source.session_id
    kept_until_ms = await create.expect_segments(store, session_id)
    await _store_contents(store, guard, session_id, contents, pieces)
    writer = SegmentWriter(store.blobs, session_id)
    for start in range(0, len(chain), _BATCH):
        await writer.add(chain[start : start + _BATCH])
        progress(min(start + _BATCH, len(chain)))
    log = store.logs.new(session_id)
    log.length, log.hash = source.commits, source.hash
    step = log.step(state)
    loop.decide_and_apply_due(step, lambda step: lifecycle.adopt(step, session_id))
    if guard:
        lifecycle.mark_guarded(step)
    if not await create.begin(store, log, step, await writer.finish(), kept_until_ms):
        raise CommandError("conflict", f"The session {session_id} appeared during the import. Import the file again.")
    if step.state.key:
        await create.bind_key(store, key_within(state.tenant, step.state.key, memory=state.memory), session_id)
    if parent := step.state.spawned_by:  # It may have been imported already, from before it heard this child's answer.
        await store.queues.add(parent.session_id, work.Due("wait", at_ms=work.AT_ONCE))
    return session_id


async def _store_contents(
    store: StoreParts, guard: Guard, session_id: str, contents: list[Content], pieces: Iterator[bytes | Piece]
) -> None:
    """Files are too large to be checked before they are stored. If one is broken, the sweep erases them all."""

    async def chunks(content: Content) -> AsyncIterator[bytes]:
        for chunk in pieces_of(content, pieces):
            yield chunk

    for content in contents:
        await store.contents.write(session_id, content.blob, import_guard.checked_file(guard, content, chunks(content)))
    check_end(pieces)


def _fold(chain: list[Commit]) -> State:
    state = State()
    for commit in chain:
        try:
            whole = unpack(commit, Envelopes(chain, commit.number))
            fold_records(state, whole.records)
            # These become parts of subjects.
            names = [commit.origin, state.agent, state.parent.session_id if state.parent else "-"]
            names += [record["type"] for record in whole.records] + [hook.agent for hook in state.hooks]
            names += [state.run.agent, state.run.guest_token or "-"] if state.run else []
            names += [*state.child_ids[-MAX_WORKING_CHILDREN:], *(effect.target for effect in state.effects)]
            paths = [record["path"] for record in whole.records if record["type"] == "file_written"]
            names += [state.spawned_by.session_id] if state.spawned_by else []
            sound = not whole.missing and all(NAME.fullmatch(name) for name in names)
            sound = sound and all(clean_path(path) == path for path in paths)
        except (
            msgspec.ValidationError,
            AssertionError,
            AttributeError,
            CommandError,
            LookupError,
            StopIteration,
            TypeError,
            ValueError,
        ):
            sound = False
        if not sound:
            raise BrokenChain(f"Commit {commit.number} is not one that turnstream writes. Export the session again.")
    return state
