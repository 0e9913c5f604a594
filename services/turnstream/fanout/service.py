"""Copies each session's events from its log to the feed, then moves its cursor. Overlap makes repeats, never gaps."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from contextvars import copy_context
from weakref import WeakValueDictionary

from turnstream.protocol.errors import CommandError
from turnstream.scheduling.consumer import Consumer
from turnstream.store import Store
from turnstream.store.format.commits import Announcement
from turnstream.store.format.versions import Unreadable
from turnstream.store.log.errors import Deleted
from turnstream.store.log.session_log import SessionLog
from turnstream.store.redaction import feed
from turnstream.store.tables.catalog import Cursor
from turnstream.store.tables.feed import BURST_BYTES, BURST_EVENTS
from turnstream.store.tables.queues import Item

SESSIONS_AT_ONCE = 64
DRAIN_S = 5.0


@asynccontextmanager
async def serve_fanout(store: Store, feed_retention_s: float | None) -> AsyncIterator[None]:
    if feed_retention_s:
        await store.streams.set_max_age(store.names.feed_stream, feed_retention_s)
    turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def fill_in_turn(session_id: str) -> None:
        async with turns.setdefault(session_id, asyncio.Lock()):
            with store.bus.continuity.unbroken():  # A cursor must not pass events that a restore took off the feed.
                await fill(store, session_id)

    async def handle(item: Item) -> None:
        await fill_in_turn(item.session_id)

    async def fill_or_queue(session_id: str) -> None:
        try:
            try:
                while has_more[session_id]:
                    has_more[session_id] = False
                    await fill_in_turn(session_id)
            finally:
                del has_more[session_id]
        except Exception:  # The queue tries again, and logs what goes on failing.
            await store.queues.add_fanout(session_id)

    def fill_here(session_id: str) -> bool:
        """What this process has logged need not go through the queue, unless it is too busy."""
        if session_id not in has_more:
            if len(has_more) >= SESSIONS_AT_ONCE:
                return False
            filling.add(task := context.run(store.background, fill_or_queue(session_id)))
            task.add_done_callback(filling.discard)
        has_more[session_id] = True
        return True

    filling: set[asyncio.Task[None]] = set()
    has_more: dict[str, bool] = {}  # For each session that is being filled: whether it has logged more meanwhile.
    context = copy_context()  # The service's own, and not that of the command which made the commit.
    consumer = Consumer(store.streams, store.names, "fanout", "all", handle, SESSIONS_AT_ONCE)
    await consumer.start()
    store.notices.fill_here = fill_here
    try:
        yield
    finally:
        store.notices.fill_here = None
        # What this process has logged goes on the feed before it leaves.
        with suppress(TimeoutError, CommandError):
            async with asyncio.timeout(DRAIN_S):
                for session_id in store.notices.waiting:
                    await fill_in_turn(session_id)
                if filling:
                    await asyncio.wait(filling)
        await consumer.stop(DRAIN_S)


async def fill(store: Store, session_id: str) -> None:
    log, cursors = store.logs.handle(session_id), store.catalog.cursors
    chain = log.chain
    length, entry = await asyncio.gather(chain.length(), cursors.get(session_id))
    cursor, revision = (entry.value, entry.revision) if entry else (Cursor(), 0)
    store.logs.keep(log)  # With it stay the commits that the next ones refer to.
    if chain.location.v > 1 and not cursor.deleted:  # A tenant's session is in format 2 from its first commit.
        await _count_spend(store, log, length)
    inherited = chain.location.inherited(session_id)
    first = max(cursor.commit, inherited.last if inherited else 0) + 1
    batch: list[tuple[str, Announcement]] = []
    size = 0
    async for commit, events in chain.announcements(first, 0 if cursor.deleted else length):
        if redactions := [event.seq for event in events if event.type == "redacted"]:
            # The repeats go first, or a reader that is behind would meet later events before them.
            await store.feed.publish(session_id, batch)
            await log.refresh()
            await feed.correct(store, log, redactions)
            batch, size = [], 0
        batch += [(commit.hash, event) for event in events]
        size += sum([len(event.data) for event in events])
        if batch and (commit.number == length or len(batch) >= BURST_EVENTS or size >= 4 * BURST_BYTES):
            await store.feed.publish(session_id, batch)
            reached = Cursor(commit=commit.number, seq=commit.seq)
            while cursor.commit < reached.commit and not cursor.deleted:
                _, cursor, revision = await cursors.swap(session_id, reached, revision)
            if cursor.deleted:
                await store.feed.erase(session_id)
                return
            if cursor != reached:  # Another process has gone further, perhaps past a redaction of what was just sent.
                await chain.locate()
                await feed.correct(store, log, (await log.refresh()).redactions if chain.location.edition else ())
            batch, size = [], 0


async def _count_spend(store: Store, log: SessionLog, length: int) -> None:
    """A writer counts what it logs, unless it dies first. This makes up for that, before the cursor moves past it."""
    if log.state.tenant or not log.length:
        with suppress(Unreadable, Deleted):
            is_current = log.length >= length > 0 and not log.needs_recheck
            await store.spend.count(log.state if is_current else await log.refresh())
