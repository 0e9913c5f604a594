"""One process's way into a namespace: the shared streams, and the sessions that it has folded."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any, Self
from weakref import WeakValueDictionary

from cachetools import LRUCache
from nats.aio.client import Client as Connection

from turnstream.engine import work
from turnstream.engine.step import Step
from turnstream.protocol.errors import CommandError, ConfigError
from turnstream.protocol.subjects import NAME
from turnstream.store.format.commits import Commit
from turnstream.store.jetstream.bus import Bus, NoAnswer, NoResponders
from turnstream.store.jetstream.names import Names, Shared
from turnstream.store.jetstream.streams import Streams
from turnstream.store.lifecycle import generations
from turnstream.store.lifecycle.live_limit import Room
from turnstream.store.log.chain import Chain, CommitCache, NotFound
from turnstream.store.log.session_log import SessionLog
from turnstream.store.tables.blobs import Blobs
from turnstream.store.tables.catalog import Catalog
from turnstream.store.tables.feed import Feed
from turnstream.store.tables.index import Index
from turnstream.store.tables.notices import Notices
from turnstream.store.work.claims import Claims
from turnstream.store.work.queues import Queues

logger = logging.getLogger(__name__)

OLDEST_SERVER = (2, 9, 10)
OLDEST_CLUSTERED_SERVER = (2, 10, 27)
"""Older clusters let two racing compare-and-sets both win."""

_HOUR_NS = 3_600 * 10**9
_SHARED: dict[Shared, dict[str, Any]] = {
    "catalog": {"max_msgs_per_subject": 1},
    "index": {"max_msgs_per_subject": 1},
    "registry": {"max_msgs_per_subject": 1},
    "blobs": {"max_msgs_per_subject": 1},
    "requests": {"max_msgs_per_subject": 1, "max_age": 24 * _HOUR_NS},
    "transfers": {"max_msgs_per_subject": 1, "max_age": _HOUR_NS // 4},
    "turns": {"retention": "workqueue"},
    "compaction": {"retention": "workqueue"},
    "fanout": {"retention": "workqueue"},
}


class Store:
    def __init__(self, bus: Bus, names: Names, *, replicas: int, max_live_sessions: int, cache_bytes: int) -> None:
        self.bus, self.names = bus, names
        self.streams = streams = Streams(bus, replicas)
        self.blobs, self.catalog, self.index = Blobs(streams, names), Catalog(streams, names), Index(streams, names)
        self.queues, self.feed = Queues(streams, names), Feed(streams, names)
        self.notices = Notices(self.queues, self.background)
        self.room = Room(max_live_sessions, self.archive)
        self.claims = Claims(self)
        self.observers: list[Callable[[Step], None]] = []  # Each is shown every step that this process commits.
        self._commits: CommitCache = LRUCache(cache_bytes // 4, _commit_bytes)
        self._kept: LRUCache[str, tuple[SessionLog, int]] = LRUCache(1 + cache_bytes * 3 // 4, lambda kept: kept[1])
        self._logs: WeakValueDictionary[str, SessionLog] = WeakValueDictionary()
        self._tasks: set[asyncio.Task[None]] = set()

    @classmethod
    async def open(
        cls,
        nc: Connection,
        namespace: str,
        *,
        replicas: int = 1,
        max_live_sessions: int = 1_000,
        cache_bytes: int = 64 * 2**20,
    ) -> Self:
        """Create the namespace's streams where they are missing."""
        bus = Bus(nc)
        check_server_version(bus, replicas)
        store = cls(
            bus, Names(namespace), replicas=replicas, max_live_sessions=max_live_sessions, cache_bytes=cache_bytes
        )
        await store.start()
        return store

    async def start(self) -> None:
        streams, names = self.streams, self.names
        await self.bus.open()
        await self.claims.open()
        try:
            await self._check_jetstream()
            await asyncio.gather(
                self.feed.open(),
                *(streams.ensure(names.stream(name), names.subject(name, ">"), **how) for name, how in _SHARED.items()),
            )
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        await self.flush()
        for task in self._tasks:
            task.cancel()
        await self.claims.close()
        await self.bus.close()

    async def flush(self) -> None:
        """Send the waiting notices, and give what runs in the background a moment to finish."""
        self.notices.flush()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=5)

    def handle(self, session_id: str) -> SessionLog:
        """The session's log, not yet read. It may not exist."""
        if not (log := self._logs.get(session_id)):
            if not NAME.fullmatch(session_id):
                raise NotFound(session_id[:80])
            log = self._logs[session_id] = self.new_log(session_id)
        return log

    def new_log(self, session_id: str) -> SessionLog:
        """A log that no other task of this process shares."""
        return SessionLog(self, Chain(session_id, self.streams, self.names, self.catalog, self.blobs, self._commits))

    async def log(self, session_id: str) -> SessionLog:
        """The session's log, as last seen."""
        log = self.handle(session_id)
        if not log.length:
            await log.refresh()
        return log

    async def current(self, session_id: str) -> SessionLog:
        """The session's log, caught up."""
        log = self.handle(session_id)
        await log.refresh()
        return log

    async def archive(self, session_id: str) -> bool:
        return await generations.archive(await self.log(session_id))

    def keep(self, log: SessionLog) -> None:
        """Cache the log. Its objects, and a worker's encoded copy of them, take a few times their stored size."""
        if self._logs.setdefault(log.session_id, log) is log:
            size = 8_192 + 2 * log.snapshot_bytes + 2 * log.bytes_since_snapshot + 600 * len(log.state.context)
            self._kept[log.session_id] = log, min(size, int(self._kept.maxsize))

    def forget(self, session_id: str) -> None:
        self._kept.pop(session_id, None)
        for key in [key for key in self._commits if key[0] == session_id]:
            del self._commits[key]

    def committed(self, log: SessionLog, commit: Commit) -> None:
        self.keep(log)
        self.room.touched(log.session_id)
        if commit.announcements and not log.state.deleted:
            self.notices.add(log.session_id, more_to_come=work.status(log.state) == "running")

    def background(self, job: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        """Run a write that nobody waits for, and that the sweep or a later write makes up for if it fails."""
        task = asyncio.create_task(job)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    def _finished(self, task: "asyncio.Task[None]") -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            logger.warning(
                "A background write failed: %s", error, exc_info=None if isinstance(error, CommandError) else error
            )

    async def _check_jetstream(self) -> None:
        try:
            await self.bus.request("$JS.API.INFO", b"")
        except NoResponders:
            if not self.bus.nc._server_info.get("jetstream"):
                raise ConfigError("The NATS server has no JetStream. Start it with `-js`.") from None
        except NoAnswer:
            pass  # A cluster may still be electing its leader, which the next calls wait for.


def _commit_bytes(commit: Commit) -> int:
    return 1_024 + len(commit.data) + sum([256 + len(event.data) for event in commit.announcements or ()])


def check_server_version(bus: Bus, replicas: int) -> None:
    server = bus.nc.connected_server_version
    found = (server.major, server.minor, server.patch)
    clustered = replicas > 1 or bus.clustered
    if found < (oldest := OLDEST_CLUSTERED_SERVER if clustered else OLDEST_SERVER):
        raise ConfigError(
            f"nats-server {'.'.join(map(str, found))} is too old{' for a cluster' if clustered else ''}. "
            f"Upgrade it to {'.'.join(map(str, oldest))} or later."
        )
