"""One process's way into a namespace. It puts the layers together, and says what follows each commit."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from contextlib import nullcontext, suppress
from typing import Any, Self

from nats.aio.client import Client as Connection

from turnstream.bus.capacity import Capacity
from turnstream.bus.continuity import Interrupted
from turnstream.bus.core import Bus
from turnstream.bus.server import check_jetstream, check_server_version
from turnstream.bus.streams import Streams, TooManyStreams
from turnstream.clock import Clock, system_clock
from turnstream.engine.run import work
from turnstream.engine.step import Step
from turnstream.protocol.errors import CommandError, ConfigError
from turnstream.store.format.commits import Commit
from turnstream.store.lifecycle import archive, rebuild
from turnstream.store.lifecycle.live_limit import LiveStreamLimit
from turnstream.store.log.logs import Logs
from turnstream.store.log.restores import RestoreWatch
from turnstream.store.log.session_log import LogHooks, SessionLog
from turnstream.store.names import Names
from turnstream.store.tables.guards import Guards
from turnstream.store.tables.notices import AT_REST_S, Notices
from turnstream.store.tables.queues import Queues
from turnstream.store.tables.replicas import settle_replicas
from turnstream.store.tables.room import Room
from turnstream.store.tables.tables import Tables
from turnstream.store.tables.tenants import NO_LIMITS, Limits, Tenants

logger = logging.getLogger(__name__)

SPARE_STREAMS = 1
"""Kept free of an account's max_streams, since a pending delete needs one."""


class Store(Tables):
    def __init__(
        self,
        streams: Streams,
        names: Names,
        *,
        clock: Clock,
        max_live_sessions: int,
        cache_bytes: int,
        tenant_limits: Limits = NO_LIMITS,
    ) -> None:
        super().__init__(streams, names)
        self.clock = clock
        self.tenants = Tenants(streams, names, self.spend, self.file_bytes, tenant_limits)
        self.guards = Guards(self.bus, names, self.catalog, clock)
        self.room = Room(Capacity(streams, names.namespace), self.background)
        self.queues = Queues(self.streams, names, self.reminders, clock)
        hooks = LogHooks(
            wake=self._wake,
            heal=lambda chain: rebuild.heal(self, chain),
            on_commit=self._on_commit,
            enqueue=self.queues.add,
        )
        self.logs = Logs(self, clock, hooks, cache_bytes)
        self._restores = RestoreWatch(self.bus, names, self.logs)
        self.notices = Notices(lambda session_id: self.background(self.queues.add_fanout(session_id)))
        self.live_limit = LiveStreamLimit(max_live_sessions, self._archive_for_room)
        self.observers: list[Callable[[Step], None]] = []  # Each is shown every step that this process commits.
        self._tasks: set[asyncio.Task[None]] = set()

    @classmethod
    async def open(
        cls,
        nc: Connection,
        namespace: str,
        *,
        clock: Clock = system_clock,
        replicas: int | None = None,
        max_live_sessions: int = 1_000,
        cache_bytes: int = 64 * 2**20,
        overwrite_deleted: bool = False,
        tenant_limits: Limits = NO_LIMITS,
    ) -> Self:
        """Create the namespace's streams where they are missing."""
        bus, names = Bus(nc), Names(namespace)
        check_server_version(bus, replicas or 1)
        streams = Streams(bus, replicas or 1, overwrite_erased=overwrite_deleted)
        store = cls(
            streams,
            names,
            clock=clock,
            max_live_sessions=max_live_sessions,
            cache_bytes=cache_bytes,
            tenant_limits=tenant_limits,
        )
        await bus.open()
        await store._restores.open()
        await store.guards.open()
        try:
            await store._prepare(replicas)
        except BaseException:
            await store.close()
            raise
        return store

    async def _prepare(self, configured_replicas: int | None) -> None:
        await check_jetstream(self.bus, self.streams.replicas)
        await settle_replicas(self, configured_replicas)
        replicas = self.streams.replicas  # An account can have other limits for each number.
        limited = await check_jetstream(self.bus, replicas) is not None
        with suppress(TooManyStreams) if limited else nullcontext():
            await self.create_missing_streams()
        if limited and (free := await check_jetstream(self.bus, replicas)) is not None:
            room = free + len(await self.streams.stats(self.names.log("*"))) - SPARE_STREAMS
            if room < 1:
                raise ConfigError(
                    "The NATS account's max_streams leaves no stream for sessions. "
                    "Raise it: allow 15 for a namespace, and one for each session that is at work at once."
                )
            self.live_limit.never_exceed(room)

    async def close(self) -> None:
        await self.live_limit.close()
        await self.flush()
        for task in self._tasks:
            task.cancel()
        await self._restores.close()
        await self.guards.close()
        await self.bus.close()

    async def flush(self) -> None:
        """Send the waiting notices, and give what runs in the background a moment to finish."""
        self.notices.flush()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=5)

    async def archive(self, session_id: str) -> bool:
        return await archive.archive(self, await self.logs.cached(session_id))

    def background(self, job: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        """Run a write that nobody waits for, and that the sweep or a later write makes up for if it fails."""
        task = asyncio.create_task(job)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    async def _archive_for_room(self, session_id: str) -> bool:
        if await self.archive(session_id):
            return True
        if _is_busy(self.logs.handle(session_id)):
            return False
        await asyncio.sleep(3 * AT_REST_S)  # Its last events are on their way to the feed.
        return await self.archive(session_id)

    async def _wake(self, log: SessionLog) -> None:
        if log.state.sealed:
            await archive.reopen(self, log)
        else:
            async with self.live_limit.wakes.turn():
                await archive.wake(self, log)

    def _on_commit(self, log: SessionLog, commit: Commit, step: Step) -> None:
        self.live_limit.touched(log.session_id, busy=_is_busy(log))
        if commit.announcements and not log.state.deleted:
            running = work.status(log.state) == "running" and not work.waits_for_others(log.state)
            self.notices.add(log.session_id, more_to_come=running)
        if not self.spend.is_counted(log.state):
            self.background(self.spend.count(log.state))
        if not self.file_bytes.is_counted(log.state):
            self.background(self.file_bytes.count(log.state))
        for observe in self.observers:
            observe(step)
        if log.wants_snapshot:
            self.background(self._save_snapshot(log))

    async def _save_snapshot(self, log: SessionLog) -> None:
        """A restore may undo the session. A snapshot that arrived after it would be a copy that no delete reaches."""
        with suppress(Interrupted), self.bus.continuity.unbroken():
            await log.save_snapshot()

    def _finished(self, task: "asyncio.Task[None]") -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            logger.warning(
                "A background write failed: %s", error, exc_info=None if isinstance(error, CommandError) else error
            )


def _is_busy(log: SessionLog) -> bool:
    return any(item.agent for item in work.due(log.state))
