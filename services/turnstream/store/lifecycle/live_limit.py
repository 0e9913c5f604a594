"""Keeps the number of live streams within `max_live_sessions`, by archiving the longest idle first."""

from collections.abc import Awaitable, Callable

from turnstream.protocol.errors import CommandError

ATTEMPTS = 4


class LiveStreamLimit:
    """This process's idea of the live sessions, longest idle first. Each sweep corrects it.

    The limit gives way when no session can be archived: a busy service is better than one that refuses.
    """

    def __init__(self, limit: int, archive: Callable[[str], Awaitable[bool]]) -> None:
        self.limit = limit
        self._archive = archive
        self._live: dict[str, None] = {}
        self._entering: list[str] = []
        self._leaving: set[str] = set()
        self._changes: dict[str, bool] = {}
        self._recent: list[str] = []

    def __len__(self) -> int:
        return len(self._live)

    def touched(self, session_id: str) -> None:
        if session_id in self._live:
            self._live[session_id] = self._live.pop(session_id)

    def left(self, session_id: str) -> None:
        self._live.pop(session_id, None)
        self._note(session_id, False)

    def begin_count(self) -> None:
        """The streams of those admitted since the last count may not be made yet, so the listing may miss them."""
        self._recent, self._changes = [one for one, live in self._changes.items() if live], {}

    def counted(self, session_ids: list[str]) -> None:
        """Take a listing of the streams, and what this process has done since `begin_count`."""
        known = session_ids + [one for one in self._recent if one in self._live]
        listed = [one for one in known if one not in self._changes and one not in self._leaving]
        self._live = dict.fromkeys(listed + [one for one, live in self._changes.items() if live])

    async def admit(self, session_id: str) -> None:
        self._live[session_id] = None
        self._note(session_id, True)
        self._entering.append(session_id)
        try:
            for _ in range(ATTEMPTS):
                if len(self._live) <= self.limit or await self.evict():
                    break
        finally:
            self._entering.remove(session_id)
        self._live[session_id] = None
        self._note(session_id, True)

    async def evict(self) -> bool:
        """Try to archive the session that has been idle longest. One that will not go moves to the back."""
        # One that is entering holds its log's lock, so two that evicted each other would wait for ever.
        if not (oldest := next((one for one in self._live if one not in self._entering), None)):
            return False
        del self._live[oldest]
        self._leaving.add(oldest)
        gone = False
        try:
            gone = await self._archive(oldest)
        except CommandError as error:
            gone = error.code == "not_found"
        finally:
            self._leaving.discard(oldest)
            if not gone:
                self._live[oldest] = None
        return gone

    def _note(self, session_id: str, live: bool) -> None:
        self._changes[session_id] = live
        if len(self._changes) > 2 * self.limit + 1_000:  # A process that does not sweep never counts.
            del self._changes[next(iter(self._changes))]
