"""Finds what a crash between two writes left behind, and archives idle sessions.

It reads one header of each stream that has changed, and folds a log only to write to it. Any number may run at once.
"""

import asyncio
import logging
from collections.abc import Awaitable
from contextlib import suppress

from msgspec.structs import replace

from turnstream.bus.continuity import Interrupted
from turnstream.bus.streams import EXPECTED_SEQ, Conflict, NoStream, StreamStat
from turnstream.clock import system_clock
from turnstream.engine.run import work
from turnstream.protocol.errors import CommandError
from turnstream.protocol.wire import split
from turnstream.store import Store
from turnstream.store.files.collector import Collector
from turnstream.store.format.due_header import DUE_HEADER, parse_due
from turnstream.store.format.versions import Unreadable
from turnstream.store.lifecycle import create, delete, generations, rebuild
from turnstream.store.lifecycle.generations import ORPHAN_AFTER_MS
from turnstream.store.log.chain import head_seq
from turnstream.store.log.errors import Deleted
from turnstream.store.names import Generation
from turnstream.store.redaction import leftovers
from turnstream.store.tables import segments
from turnstream.store.tables.catalog import DELETED, NOWHERE, Leftovers, LogLocation, SweepMark, Versioned

logger = logging.getLogger(__name__)

INTERVAL_S = 2.0
SETTLE_MS = 1_000
"""A stream that changed more recently than this is left to its writer."""
BUSY_RECHECK_MS = 10_000
UNREADABLE_RECHECK_MS = 30_000
ERASE_SLICE_S = 5.0
"""How long one round may spend on erasing. What takes longer goes on in the next, and so holds up no repair."""
_AT_ONCE = 16


class Sweep:
    def __init__(self, store: Store, archive_after_s: float) -> None:
        self._store, self._archive_after_ms = store, int(archive_after_s * 1000)
        self._sweeping_leftovers: asyncio.Task[None] | None = None
        self._forget()

    def _forget(self) -> None:
        self._epoch = self._store.bus.continuity.epoch
        self._next_look: dict[StreamStat, int] = {}
        self._marks: dict[str, Versioned[SweepMark]] = {}
        self._marks_read = 0
        self._leftovers: dict[str, Versioned[Leftovers]] = {}
        self._leftovers_read = 0
        self._collector = Collector(self._store)

    async def run(self) -> None:
        while True:
            await self._attempt(self.once())
            await asyncio.sleep(max(0.1, min(INTERVAL_S, self._archive_after_ms / 1000)))

    async def once(self) -> None:
        store = self._store
        if self._epoch != store.bus.continuity.epoch:  # A restore brings back old marks, and lowers the revisions.
            self._forget()
        store.live_limit.begin_count()
        stats = sorted(await store.streams.stats(store.names.log("*")), key=lambda stat: stat.changed_ms)
        store.live_limit.counted([store.names.generation_of(stat.name).session_id for stat in stats])
        settle_ms = min(SETTLE_MS, self._archive_after_ms)
        self._next_look = {stat: self._next_look.get(stat, stat.changed_ms + settle_ms) for stat in stats}
        ready = [stat for stat in stats if self._next_look[stat] <= system_clock()]
        for batch in split(ready, _AT_ONCE):
            await asyncio.gather(*(self._attempt(self._look_unless_unreadable(stat, stats)) for stat in batch))
        await store.live_limit.shrink()

        async for mark in store.catalog.marks.scan(self._marks_read):
            self._marks_read = mark.revision
            if mark.value.at_ms:
                self._marks[mark.key] = mark
        async for entry in store.catalog.leftovers.scan(self._leftovers_read):
            self._leftovers_read, self._leftovers[entry.key] = entry.revision, entry
        self._sweep_leftovers()
        with suppress(TimeoutError):
            async with asyncio.timeout(ERASE_SLICE_S):
                for tombstone in await store.pending_deletes.all():
                    await self._attempt(delete.finish_pending(store, tombstone))
                for mark in [mark for mark in self._marks.values() if mark.value.at_ms <= store.clock()]:
                    # Move this mark to the end first, so that a slow one cannot starve the others.
                    self._marks[mark.key] = self._marks.pop(mark.key)
                    await self._attempt(self._act_on_mark(mark))
                for mark in [mark for mark in self._marks.values() if mark.value.is_deadline]:
                    await self._attempt(self._act_on_mark(mark))
                for staged in await self._collector.due():
                    await self._attempt(self._collector.collect(staged))
                for stream in sorted({*await store.catalog.large_commits.keys()} - {stat.name for stat in stats}):
                    await self._attempt(self._remove_late_blobs(stream))

    def _sweep_leftovers(self) -> None:
        """Beside the rounds, since correcting a long session's feed takes more than a slice, and cannot be resumed."""

        async def sweep(entry: Versioned[Leftovers]) -> None:
            await leftovers.sweep(self._store, entry)
            if self._leftovers.get(entry.key) == entry:
                del self._leftovers[entry.key]

        async def sweep_each() -> None:
            for entry in due:
                await self._attempt(sweep(entry))

        due = [entry for entry in self._leftovers.values() if leftovers.due_at(entry.value) <= self._store.clock()]
        if due and (not self._sweeping_leftovers or self._sweeping_leftovers.done()):
            self._sweeping_leftovers = self._store.background(sweep_each())

    async def _attempt(self, job: Awaitable[object]) -> None:
        """Run a job, and only log its failure: the next round finds the same work again."""
        try:
            with suppress(NoStream, Deleted, TimeoutError, Interrupted), self._store.bus.continuity.unbroken():
                await job
        except Exception as error:
            logger.warning("The sweep will try again: %s", error, exc_info=not isinstance(error, CommandError))

    async def _look_unless_unreadable(self, stat: StreamStat, all_stats: list[StreamStat]) -> None:
        try:
            await self._look(stat, all_stats)
        except Unreadable:
            self._next_look[stat] = system_clock() + UNREADABLE_RECHECK_MS
            raise

    async def _look(self, stat: StreamStat, all_stats: list[StreamStat]) -> None:
        generation = self._store.names.generation_of(stat.name)
        entry = await self._store.catalog.locations.get(generation.session_id)
        if entry and entry.value.token == generation.token:
            self._next_look[stat] = await self._look_at_live(stat, generation)
        elif entry and generations.is_over(generation, entry.value):
            # It lost its race, or has been archived.
            stored = await segments.begun(self._store.blobs, generation.session_id)
            await generations.remove(self._store, generation, entry.value, stored)
        elif entry and entry.value.token:
            return  # The entry is older than the stream, so it came from a leader that has been replaced.
        elif stat.changed_ms + ORPHAN_AFTER_MS <= system_clock():
            await self._deal_with_orphan(stat, generation, entry, all_stats)

    async def _look_at_live(self, stat: StreamStat, generation: Generation) -> int:
        """Returns when to look again, if the stream does not change."""
        store, session_id, now = self._store, generation.session_id, system_clock()
        last = await store.streams.last(stat.name, store.names.log(generation.token))
        if not last or last.seq != stat.last_seq:
            return now
        due = parse_due(last.header(DUE_HEADER))
        if work.Due("erase") in due:
            log = store.logs.handle(session_id)
            with suppress(Deleted):
                await log.refresh()
            if log.state.deleted or log.chain.location.deleted:  # Or the read was stale.
                await delete.delete(store, log)  # Its mark leads to the erasure.
            return now
        if work.Due("archive") in due:
            await store.logs.current(session_id)
            await store.archive(session_id)
            return now

        cursor = await store.catalog.cursors.get(session_id)
        behind = not cursor or cursor.value.seq < head_seq(last)
        store.live_limit.seen(session_id, busy=behind or any(item.agent for item in due))
        if behind:
            await store.queues.add_fanout(session_id, unless_queued=True)
        for item in due:
            if item.agent or item.at_ms:
                await store.queues.add(session_id, item, unless_queued=True)
        archive_at = stat.changed_ms + self._archive_after_ms
        if any(item.agent or 0 < item.at_ms <= store.clock() for item in due):
            return now + BUSY_RECHECK_MS
        if archive_at <= now and not behind:
            await store.archive(session_id)
        return now if behind else archive_at

    async def _deal_with_orphan(
        self,
        stat: StreamStat,
        generation: Generation,
        entry: Versioned[LogLocation] | None,
        all_stats: list[StreamStat],
    ) -> None:
        """Adopt or drop a stream that the catalog does not name.

        The process that made it may be frozen and not dead, so each case first makes sure that it cannot finish.
        """
        store, session_id = self._store, generation.session_id
        if entry:
            await store.catalog.locations.swap(
                session_id, replace(entry.value, generation=generation.number), entry.revision
            )
            return
        with suppress(Conflict):
            await store.streams.publish(store.names.log(generation.token), b"", {EXPECTED_SEQ: "0"})
        first = await store.streams.at(stat.name, [1])
        if first and first[0].data:
            siblings = [one for one in all_stats if store.names.generation_of(one.name).session_id == session_id]
            if await rebuild.restore(store, session_id, siblings) or await store.catalog.locations.get(session_id):
                return
            if stat.last_seq == generation.number == 1:  # A fork or import that came too late for its segments.
                await create.expect_segments(store, session_id)
                await generations.remove(store, generation, NOWHERE, [])
        elif first:
            await generations.remove(store, generation, NOWHERE, [])

    async def _remove_late_blobs(self, stream: str) -> None:
        """Remove what a large commit wrote after its stream was dropped. Its writer may have died since."""
        store, generation = self._store, self._store.names.generation_of(stream)
        note = await store.catalog.large_commits.get(stream)
        if not note or note.value + ORPHAN_AFTER_MS > system_clock():
            return
        if entry := await store.catalog.locations.get(generation.session_id):
            if entry.value.token == generation.token:
                return  # It is live, and its servers are silent.
            if generations.is_over(generation, entry.value):
                await store.blobs.remove_kind(generation.session_id, generation.token)
        await store.catalog.large_commits.remove(note)

    async def _act_on_mark(self, mark: Versioned[SweepMark]) -> None:
        store, session_id = self._store, mark.key
        if await store.catalog.marks.get(session_id) == mark:
            entry = await store.catalog.locations.get(session_id)
            if not entry and mark.value.commit:
                return  # The catalog is lost, and has yet to be rebuilt.
            if not entry:
                await store.blobs.erase(session_id, keep_kind=delete.TOMBSTONE)
                for listed in await store.index.entries_of(session_id):
                    await store.index.remove(listed)
                await store.catalog.marks.remove(mark)
            elif tombstone := entry.value.deleted:
                await delete.erase(store, tombstone)
                last_pass_at = tombstone.time + delete.PASSES_AFTER_MS[-1]
                if store.clock() < last_pass_at:
                    await delete.mark(store, session_id, last_pass_at)
                else:
                    await store.catalog.marks.remove(mark)
            elif mark.value.commit < entry.value.base:
                await store.catalog.marks.remove(mark)
            elif mark.value.commit == DELETED:
                return  # The delete is under way, and has yet to write its tombstone.
            elif mark.value.is_deadline:  # The reminder comes first, so that a crash loses nothing.
                await store.queues.add(session_id, work.Due("wait", at_ms=mark.value.at_ms))
                await store.catalog.marks.swap(session_id, replace(mark.value, at_ms=0), mark.revision)
        del self._marks[session_id]
