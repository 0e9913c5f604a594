"""Holding a request until its work is finished."""

import asyncio
from time import monotonic

import msgspec

from turnstream.engine.run import work
from turnstream.engine.views.outcomes import ENDINGS, Waiting
from turnstream.protocol import commands as cmd
from turnstream.protocol.errors import CommandError
from turnstream.protocol.events import EVENT_TYPES
from turnstream.protocol.limits import MAX_WAIT_S
from turnstream.protocol.replies import Done
from turnstream.protocol.wire import JsonObject, Wire
from turnstream.scheduling.claims import Claims
from turnstream.store.log.session_log import HEAD_CHECK_S, SessionLog

HOOK_WAIT_S = 5.0
"""How long a close waits for the advisory hooks, whose worker may be down."""
SLOWEST_HEAD_CHECK_S = 30.0


async def outcome(claims: Claims, log: SessionLog, command: cmd.Waitable, reply: JsonObject) -> Wire:
    """Wait for the command's work to end. The caller must be inside `log.watched()`."""
    waiting, began_at, resets = Waiting(command, reply), monotonic(), log.resets
    seen, number = reply["seq"] - 1, await log.chain.find(reply["seq"], log.length)
    while (waited_s := monotonic() - began_at) < MAX_WAIT_S:
        log.check_not_reset(resets)
        state, length = log.state, log.length
        async for _, events in log.chain.announcements(number, length):
            for event in events:
                if event.seq > seen and event.type in ENDINGS:
                    waiting.see(msgspec.json.decode(event.data, type=EVENT_TYPES[event.type]))
        number = length + 1
        if final := waiting.outcome(state):
            return final
        if state.closed and waited_s > HOOK_WAIT_S:
            return Done(seq=state.seq)
        if log.length == length:
            # Commits are announced, and the check is only for an announcement that is lost. A long wait needs few.
            await log.wait_for_change(min(max(HEAD_CHECK_S, waited_s / 10), SLOWEST_HEAD_CHECK_S))
        if log.length == length:
            await reap_stopping(claims, log)
    raise CommandError("unavailable", f"It is not finished after {MAX_WAIT_S} s. Send the same request to wait on.")


async def reap_stopping(claims: Claims, log: SessionLog) -> None:
    """An abort is carried out by the claim's holder. If that is gone, this process writes the closing events."""
    if lanes := [lane for lane in log.state.claims if work.stopping(log.state, lane)]:
        await asyncio.gather(*(claims.reap(log, lane) for lane in lanes))
