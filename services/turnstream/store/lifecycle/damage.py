"""The way out of a damaged log: a fork from its last good point."""

import logging
from contextlib import suppress

from msgspec.structs import replace

from turnstream.engine.state import State
from turnstream.protocol import commands as cmd
from turnstream.protocol.errors import CommandError
from turnstream.protocol.replies import Created
from turnstream.store.format.commits import is_event
from turnstream.store.format.versions import Damaged, reading
from turnstream.store.lifecycle import create
from turnstream.store.lifecycle.parts import StoreParts
from turnstream.store.log.chain import Chain
from turnstream.store.log.errors import BrokenLink
from turnstream.store.log.session_log import SessionLog, fold_records

logger = logging.getLogger(__name__)


async def fork(store: StoreParts, session_id: str, command: cmd.Fork) -> Created:
    """Fork the session. If it is damaged, the point is its last good one, unless the command names an earlier one."""
    try:
        return await create.fork(store, await store.logs.current(session_id), command)
    except Damaged as damage:
        cause = damage.what
    with store.bus.continuity.unbroken():
        (point, length), _ = await _sound_part(store.logs.new(session_id).chain)
        if not point:
            raise CommandError(
                "failed",
                f"The session {session_id} is damaged ({cause}), and has no good point to fork from. "
                "Delete it, and import it again if you have an export.",
            )
        if (seq := point if command.seq is None else command.seq) > point:
            raise CommandError(
                "not_a_boundary",
                f"The session {session_id} is damaged ({cause}), and its last good point is {point}. "
                "Fork it there, or earlier.",
            )
        parent = store.logs.new(session_id)
        await parent.fold_to(length)
        created = await create.fork(store, parent, replace(command, seq=seq))
    logger.warning("The damaged session was forked at %s.", seq, extra={"session_id": session_id})
    return created


async def children_of(store: StoreParts, log: SessionLog) -> tuple[str, ...]:
    """The session's sub-agents. If it is damaged, those that its sound part names."""
    with suppress(Damaged):
        return (await log.refresh()).child_ids
    with suppress(Damaged):  # Its entry in the catalog may be what is damaged.
        return (await _sound_part(store.logs.new(log.session_id).chain))[1].child_ids
    return ()


async def _sound_part(chain: Chain) -> tuple[tuple[int, int], State]:
    """The last boundary before any damage with the number of its commit, and the state where the damage begins.

    It trusts no snapshot, and no cache.
    """
    length = await chain.length_despite_damage()
    state, prev = State(), ""
    point = point_before = 0, 0
    try:
        async for commit in chain.one_by_one(length):
            number = commit.number
            [whole] = await chain.unpack([commit])
            if whole.prev != prev:
                raise BrokenLink(chain.session_id, number)
            reached = point
            with reading(chain.session_id, f"commit {number}"):
                for record in whole.records:
                    fold_records(state, [record])
                    if is_event(record) and state.at_boundary:
                        reached = state.seq, number
            point_before, point, prev = point, reached, commit.hash
    except BrokenLink:
        return point_before, state  # The commit before the break may be the one that was edited.
    except Damaged:
        pass
    return point, state
