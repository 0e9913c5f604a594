"""Keeps a row for every session, and writes nothing to do so.

The catalog's stream already tells of every change, whichever version made it: a session's entry is written when it is
made, archived, woken or deleted, and its cursor when its events reach the feed. An archived session's row comes from
its entry, and a live one's from its log. The announcements of commits only bring the news sooner.
"""

import asyncio
import logging
from contextlib import aclosing, suppress
from time import monotonic

from nats.aio.msg import Msg

from turnstream.api.listing.rows import Rows
from turnstream.bus.bulk import read_between
from turnstream.bus.retry import RETRY_FOR_S
from turnstream.bus.streams import Stored
from turnstream.chores import start_chore
from turnstream.engine.views.state_views import unreadable_session
from turnstream.protocol.errors import CommandError
from turnstream.protocol.replies import SessionInfo
from turnstream.store import Store
from turnstream.store.format.versions import Damaged, NewerFormat, Unreadable
from turnstream.store.lifecycle.listed import from_log, unreadable_info
from turnstream.store.log.errors import Deleted, NotFound
from turnstream.store.tables.catalog import LogLocation

logger = logging.getLogger(__name__)

POLL_S = 0.5
LOAD_WAIT_S = 8.0
"""How long a search waits for the catalog, and for the sessions that are new in it."""
CATCH_UP_WAIT_S = 1.0
"""How long a search then waits for the latest changes of other sessions, before it makes do without them."""
_MAX_READ_AGAIN = 20_000
"""More entries than the catalog gets while a leader is being replaced."""
_LOGS_AT_ONCE = 16
_ANY_COMMIT = 2**53


class Projection:
    def __init__(self, store: Store) -> None:
        self._store, self._stream = store, store.names.stream("catalog")
        self._rows = Rows()
        self._tasks: set[asyncio.Task[None]] = set()
        self._first_reads: set[asyncio.Task[None]] = set()
        self._slots, self._wanted = asyncio.Semaphore(_LOGS_AT_ONCE), asyncio.Event()
        self._next_round = asyncio.Event()
        self._follower: asyncio.Task[None] | None = None
        self._failure = ""
        self._forget()

    def _forget(self) -> None:
        self._epoch, self._position, self._loaded = self._store.bus.continuity.epoch, 0, False
        self._rows.clear()
        self._sure_to = 0  # No entry up to this position can have been missed.
        self._unsure_to, self._unsure_since = 0, monotonic()
        self._new: set[str] = set()  # The sessions whose first read has yet to begin.
        self._live: dict[str, int] = {}  # The head at which each live session's row was made.
        self._behind: dict[str, int] = {}  # The commit up to which each of these has to be read.

    async def current(self) -> Rows | None:
        """The rows, with all that was announced before this call. None if that takes too long."""
        self._follower = self._follower or start_chore(self._follow)
        self._wanted.set()
        try:
            await asyncio.wait_for(self._next_round.wait(), LOAD_WAIT_S)
        except TimeoutError:
            return None
        # One log that cannot be reached must not stop every search, so these waits end without a failure.
        for reads, wait_s in ((self._first_reads, LOAD_WAIT_S), (self._tasks, CATCH_UP_WAIT_S)):
            if reads:
                await asyncio.wait(reads, timeout=wait_s)
        if self._failure:
            raise CommandError("unavailable", f"The sessions cannot be searched just now: {self._failure}")
        return self._rows if self._is_loaded() else None

    async def close(self) -> None:
        if tasks := [*self._tasks, *filter(None, [self._follower])]:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        self._rows.close()

    def _is_loaded(self) -> bool:
        return self._loaded and self._epoch == self._store.bus.continuity.epoch

    async def _follow(self) -> None:
        bus = self._store.bus
        subscription = await bus.subscribe(self._store.names.head("*"), self._on_commit)
        try:
            while True:
                self._wanted.clear()
                this_round, self._next_round = self._next_round, asyncio.Event()
                try:
                    await self._catch_up()
                    self._failure = ""
                except Exception as error:
                    self._failure = error.message if isinstance(error, CommandError) else "the api's log says why."
                    logger.warning("Search is behind: %s", error, exc_info=not isinstance(error, CommandError))
                    await asyncio.sleep(POLL_S)
                this_round.set()
                with suppress(TimeoutError):
                    async with asyncio.timeout(POLL_S):
                        await self._wanted.wait()
        finally:
            await bus.unsubscribe(subscription)

    async def _on_commit(self, message: Msg) -> None:
        if (session_id := message.subject.rpartition(".")[2]) in self._live:
            self._behind[session_id] = max(int(message.data), self._behind.get(session_id, 0))

    async def _catch_up(self) -> None:
        streams, continuity = self._store.streams, self._store.bus.continuity
        epoch, last = continuity.epoch, await streams.last_seq(self._stream)
        if self._epoch != continuity.epoch or last < self._position:  # The store may have been restored.
            self._forget()
        if epoch != self._epoch:
            return await self._catch_up()
        if self._loaded and self._store.bus.clustered and monotonic() - self._unsure_since > RETRY_FOR_S:
            self._go_back()
        await self._read_catalog(last)
        if not self._loaded:  # An entry that was replaced during that long read has moved past its end.
            await self._read_catalog(await streams.last_seq(self._stream))
            self._unsure_to, self._unsure_since = self._position, monotonic()
        behind, self._behind = self._behind, {}
        for session_id, number in behind.items():
            self._start_read(session_id, number)
        if not self._loaded and self._tasks:
            await asyncio.wait(self._tasks)
        self._loaded = True
        return None

    def _go_back(self) -> None:
        """A leader that has been replaced may have denied having the newest entries, so they are read again later."""
        reached = self._position
        self._position = max(self._sure_to, self._unsure_to - _MAX_READ_AGAIN)
        self._sure_to, self._unsure_to, self._unsure_since = self._unsure_to, reached, monotonic()

    async def _read_catalog(self, last: int) -> None:
        async with aclosing(read_between(self._store.streams, self._stream, self._position, last)) as batches:
            async for batch in batches:
                for message in batch:
                    with suppress(Unreadable):
                        self._apply(message)
                self._position = batch[-1].seq
        self._position = max(self._position, last)

    def _apply(self, message: Stored) -> None:
        catalog = self._store.catalog
        _, _, table, session_id = message.subject.split(".", 3)
        if table == "session":
            try:
                self._move(session_id, catalog.locations.entry(session_id, message).value)
            except Unreadable:
                self._move(session_id, LogLocation(v=1))
        elif table == "cursor" and session_id in self._live:
            if catalog.cursors.entry(session_id, message).value.seq > self._live[session_id]:
                self._behind[session_id] = _ANY_COMMIT
        elif table == "outcome":
            found = catalog.outcomes.entry(session_id, message).value
            self._rows.set_outcome(session_id, found.updated_at, found.outcome)

    def _move(self, session_id: str, location: LogLocation) -> None:
        if location.archived or location.deleted:
            self._live.pop(session_id, None)
            self._behind.pop(session_id, None)
            self._new.discard(session_id)
        if location.deleted:
            self._rows.remove(session_id)
        elif location.archived:
            self._rows.put(location.archived, has_outcome=location.knows_outcome)
        else:
            self._live[session_id], self._behind[session_id] = 0, _ANY_COMMIT
            if session_id not in self._rows:  # Even if its log cannot be read, a `list` with no filter must find it.
                self._rows.put(unreadable_session(session_id, "", "It has not been read yet."))
                self._new.add(session_id)

    def _start_read(self, session_id: str, number: int) -> None:
        """Each log is read in a task of its own, so that one which is slow holds up no other."""
        task = asyncio.create_task(self._read_log(session_id, number))
        for tasks in (self._tasks, self._first_reads) if session_id in self._new else (self._tasks,):
            tasks.add(task)
            task.add_done_callback(tasks.discard)
        self._new.discard(session_id)

    async def _read_log(self, session_id: str, number: int) -> None:
        live = self._live
        try:
            async with self._slots:
                info, head = await self._info_from_log(session_id, number)
        except Exception as error:
            logger.debug("Search will read a session again: %s", error, extra={"session_id": session_id})
            if session_id in self._live:
                self._behind[session_id] = _ANY_COMMIT
            return
        if live is self._live and head >= live.get(session_id, _ANY_COMMIT):
            live[session_id] = head
            self._rows.put(info) if info else self._rows.remove(session_id)

    async def _info_from_log(self, session_id: str, number: int) -> tuple[SessionInfo | None, int]:
        log = self._store.logs.handle(session_id)
        try:
            if log.length < number or log.needs_recheck:  # What this process has written needs no read.
                await log.refresh()
        except (NotFound, Deleted):
            return None, self._live.get(session_id, 0)
        except (Damaged, NewerFormat) as error:
            return await unreadable_info(self._store, log, error), self._live.get(session_id, 0)
        return from_log(log), log.state.seq
