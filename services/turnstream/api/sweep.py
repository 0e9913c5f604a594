"""Finds what a crash between two writes left behind, ends approvals that have expired, and archives idle sessions.

It reads one header of each stream that has changed, and folds a log only to write to it. Any number may run at once.
"""

import asyncio
import logging
from collections.abc import Awaitable
from contextlib import suppress

from msgspec.structs import replace

from turnstream.engine import loop, work
from turnstream.protocol.errors import CommandError
from turnstream.store.jetstream.names import Generation, now_ms
from turnstream.store.jetstream.streams import EXPECTED_SEQ, Conflict, NoStream, StreamStat
from turnstream.store.lifecycle import create as sessions
from turnstream.store.lifecycle import delete as deletion
from turnstream.store.lifecycle import generations, rebuild
from turnstream.store.log.chain import DUE_HEADER, Deleted, head_seq
from turnstream.store.store import Store
from turnstream.store.tables import segments
from turnstream.store.tables.catalog import NOWHERE, Held, Mark, Place
from turnstream.store.work.queues import parse_due

logger = logging.getLogger(__name__)

INTERVAL_S = 2.0
SETTLE_MS = 1_000
"""A stream that changed more recently than this is left to its writer."""
BUSY_RECHECK_MS = 10_000
ORPHAN_AFTER_MS = 30_000
"""A stream that the catalog does not name is left this long for its creator."""
ERASE_SLICE_S = 5.0
"""A long session is erased over several rounds, so that it does not hold up the repairs."""
_AT_ONCE = 16
_NEVER = 2**62


class Sweep:
    def __init__(self, store: Store, archive_after_s: float) -> None:
        self._store, self._archive_after_ms = store, int(archive_after_s * 1000)
        self._next_look: dict[StreamStat, int] = {}
        self._timers: dict[str, Held[Mark]] = {}
        self._marks_read = 0

    async def run(self) -> None:
        while True:
            await self._attempt(self.once())
            await asyncio.sleep(max(0.1, min(INTERVAL_S, self._archive_after_ms / 1000)))

    async def once(self) -> None:
        store = self._store
        store.room.begin_count()
        stats = sorted(await store.streams.stats(store.names.log("*")), key=lambda stat: stat.changed_ms)
        store.room.counted([store.names.generation_of(stat.name).session_id for stat in stats])
        settle_ms = min(SETTLE_MS, self._archive_after_ms)
        self._next_look = {stat: self._next_look.get(stat, stat.changed_ms + settle_ms) for stat in stats}
        ready = [stat for stat in stats if self._next_look[stat] <= now_ms()]
        for start in range(0, len(ready), _AT_ONCE):
            await asyncio.gather(*(self._attempt(self._look(stat, stats)) for stat in ready[start : start + _AT_ONCE]))
        for _ in range(len(store.room) - store.room.limit):
            if len(store.room) > store.room.limit:
                await store.room.evict()

        async for mark in store.catalog.marks.scan(self._marks_read):
            self._marks_read = mark.revision
            self._timers[mark.key] = mark
        for mark in [mark for mark in self._timers.values() if mark.value.at_ms <= now_ms()]:
            await self._attempt(self._attend(mark))

    async def _attempt(self, job: Awaitable[None]) -> None:
        """What fails is found again next time."""
        try:
            with suppress(NoStream, Deleted, TimeoutError):
                await job
        except Exception as error:
            logger.warning("The sweep will try again: %s", error, exc_info=not isinstance(error, CommandError))

    async def _look(self, stat: StreamStat, all_stats: list[StreamStat]) -> None:
        generation = self._store.names.generation_of(stat.name)
        held = await self._store.catalog.places.get(generation.session_id)
        if held and held.value.token == generation.token:
            self._next_look[stat] = await self._look_at_live(stat, generation)
        elif held and (held.value.deleted or held.value.token or generation.number <= held.value.generation):
            # It lost its race, or has been archived.
            stored = await segments.stored(self._store.blobs, generation.session_id)
            await generations.retire(self._store, generation, held.value, stored)
        elif stat.changed_ms + ORPHAN_AFTER_MS <= now_ms():
            await self._deal_with_orphan(stat, generation, held, all_stats)

    async def _look_at_live(self, stat: StreamStat, generation: Generation) -> int:
        """Returns when to look again, if the stream does not change."""
        store, session_id, now = self._store, generation.session_id, now_ms()
        last = await store.streams.last(stat.name, store.names.log(generation.token))
        if not last or last.seq != stat.last_seq:
            return now
        due = parse_due(last.header(DUE_HEADER))
        if work.Due("erase") in due:
            log = store.handle(session_id)
            with suppress(Deleted):
                await log.refresh()
            await deletion.entomb(log)  # Its mark leads to the erasure.
            return now
        if work.Due("archive") in due:
            await store.current(session_id)
            await store.archive(session_id)
            return now

        cursor = await store.catalog.cursors.get(session_id)
        behind = not cursor or cursor.value.seq < head_seq(last)
        if behind:
            await store.queues.add_fanout(session_id, unless_queued=True)
        for item in due:
            if item.agent:
                await store.queues.add(session_id, item, unless_queued=True)
        expires_at = min((item.at_ms for item in due if item.lane == "wait" and item.at_ms), default=_NEVER)
        archive_at = stat.changed_ms + self._archive_after_ms
        if expires_at <= now:
            await (await store.log(session_id)).commit(loop.tidy)
        elif any(item.agent for item in due):
            return min(expires_at, now + BUSY_RECHECK_MS)
        elif archive_at <= now and not behind:
            await store.archive(session_id)
        return now if behind else min(expires_at, archive_at)

    async def _deal_with_orphan(
        self, stat: StreamStat, generation: Generation, held: Held[Place] | None, all_stats: list[StreamStat]
    ) -> None:
        """Its creator may only be frozen, so each way out first makes sure that the creator cannot finish."""
        store, session_id = self._store, generation.session_id
        if held:
            await store.catalog.places.swap(
                session_id, replace(held.value, generation=generation.number), held.revision
            )
            return
        with suppress(Conflict):
            await store.streams.publish(store.names.log(generation.token), b"", {EXPECTED_SEQ: "0"})
        first = await store.streams.at(stat.name, [1])
        if first and first[0].data:
            siblings = [one for one in all_stats if store.names.generation_of(one.name).session_id == session_id]
            if await rebuild.restore(store, session_id, siblings) or await store.catalog.places.get(session_id):
                return
            if stat.last_seq == generation.number == 1:  # A fork or import that came too late for its segments.
                await sessions.expect_segments(store, session_id)
                await generations.retire(store, generation, NOWHERE, [])
        elif first:
            await generations.retire(store, generation, NOWHERE, [])

    async def _attend(self, mark: Held[Mark]) -> None:
        store, session_id = self._store, mark.key
        if await store.catalog.marks.get(session_id) == mark:
            held = await store.catalog.places.get(session_id)
            if not held and mark.value.commit:
                return  # The catalog is lost, and has yet to be rebuilt.
            if not held:
                await store.blobs.erase(session_id, keep_kind=deletion.TOMBSTONE)
                await store.catalog.marks.remove(mark)
            elif tombstone := held.value.deleted:
                async with asyncio.timeout(ERASE_SLICE_S):
                    await deletion.erase(store, tombstone)
                last_pass_at = tombstone.time + deletion.PASSES_AFTER_MS[-1]
                if now_ms() < last_pass_at:
                    await deletion.mark(store, session_id, last_pass_at)
                else:
                    await store.catalog.marks.remove(mark)
            elif mark.value.commit < held.value.base:
                await store.catalog.marks.remove(mark)
            elif mark.value.at_ms:
                log = await store.current(session_id)
                await log.commit(loop.tidy)
                if log.state.archived and work.waiting(log.state):
                    return
                await store.catalog.marks.remove(mark)
        del self._timers[session_id]
