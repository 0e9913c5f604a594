"""The logs that this process has folded. All tasks that work on one session share one `SessionLog`."""

from weakref import WeakValueDictionary

from cachetools import LRUCache

from turnstream.clock import Clock
from turnstream.protocol.subjects import NAME
from turnstream.store.format.commits import Commit
from turnstream.store.log.chain import Chain, CommitCache
from turnstream.store.log.errors import NotFound
from turnstream.store.log.session_log import LogHooks, SessionLog
from turnstream.store.names import Generation
from turnstream.store.tables.tables import Tables


class Logs:
    def __init__(self, tables: Tables, clock: Clock, hooks: LogHooks, cache_bytes: int) -> None:
        self._tables, self._clock, self._hooks = tables, clock, hooks
        self._commits: CommitCache = LRUCache(cache_bytes // 4, _commit_bytes)
        self._kept: LRUCache[str, tuple[SessionLog, int]] = LRUCache(1 + cache_bytes * 3 // 4, lambda kept: kept[1])
        self._in_use: WeakValueDictionary[str, SessionLog] = WeakValueDictionary()

    def handle(self, session_id: str) -> SessionLog:
        """The session's log, with nothing read for it. The session may not exist."""
        if not (log := self._in_use.get(session_id)):
            if not NAME.fullmatch(session_id):
                raise NotFound(session_id[:80])
            log = self._in_use[session_id] = self.new(session_id)
        return log

    async def cached(self, session_id: str) -> SessionLog:
        """The session's log as this process last saw it, unless a restore may have come between."""
        log = self.handle(session_id)
        if not log.length or log.needs_recheck:
            await log.refresh()
        return log

    async def current(self, session_id: str) -> SessionLog:
        """The session's log, caught up with the store."""
        log = self.handle(session_id)
        await log.refresh()
        return log

    def new(self, session_id: str) -> SessionLog:
        """An empty log that no other task shares, for a session that is being made."""
        chain = Chain(session_id, self._tables, self._commits)
        return SessionLog(chain, self._tables, self._clock, self._hooks, self.keep)

    def on_stream_deleted(self, deleted: Generation) -> None:
        """Have the log of a deleted stream read afresh, since a restore may bring it back with other commits."""
        if (log := self._in_use.get(deleted.session_id)) and log.chain.generation == deleted:
            log.chain.begin_epoch()

    def keep(self, log: SessionLog) -> None:
        """Cache the log. Its objects, and a worker's encoded copy of them, take a few times their stored size."""
        if self._in_use.setdefault(log.session_id, log) is log:
            size = 8_192 + 2 * log.snapshot_bytes + 2 * log.bytes_since_snapshot + 600 * len(log.state.context)
            self._kept[log.session_id] = log, min(size, int(self._kept.maxsize))

    def forget(self, session_id: str) -> None:
        self._kept.pop(session_id, None)
        for key in [key for key in self._commits if key[0] == session_id]:
            del self._commits[key]


def _commit_bytes(commit: Commit) -> int:
    return 1_024 + len(commit.data) + sum([256 + len(event.data) for event in commit.announcements or ()])
