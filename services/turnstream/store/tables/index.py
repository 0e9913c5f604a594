"""Sessions in the order of their creation. Agent and parent are in the subject, so the server does the filtering."""

import asyncio
from collections.abc import AsyncIterator
from fnmatch import fnmatchcase
from typing import NamedTuple

from cachetools import LRUCache

from turnstream.bus.streams import PIPELINE, Stored, Streams
from turnstream.engine.state import State
from turnstream.protocol.wire import split
from turnstream.store.names import Names

_FEW_FORKS = 1_000
"""So many are quicker to look up one by one than to search the whole index for."""


class Listed(NamedTuple):
    """An entry of the index. Its `agent` may not be the session's, if the process that added it then lost a race."""

    position: int
    agent: str
    session_id: str


def _listed(stored: Stored) -> Listed:
    return Listed(stored.seq, *stored.subject.split(".")[2::2])


class Index:
    def __init__(self, streams: Streams, names: Names) -> None:
        self._streams, self._names = streams, names
        self._stream = names.stream("index")
        self._known: LRUCache[tuple[int, str], Listed] = LRUCache(5 * _FEW_FORKS)

    async def add(self, state: State) -> None:
        parent = state.parent.session_id if state.parent else None
        await self._streams.swap(self._subject(state.agent, parent, state.session_id), b"", 0)

    async def forks(self, session_id: str) -> list[str]:
        matches = self._streams.scan(self._stream, self._subject("*", session_id, "*"))
        return [found.subject.rpartition(".")[2] async for found in matches]

    async def newest_first(
        self, before: int | None, agent: str | None, parent: str | None
    ) -> AsyncIterator[list[Listed]]:
        """The matching entries, in batches."""
        pattern = self._subject(agent or "*", parent or "*", "*")
        if parent and len(forks := await self._streams.subjects(self._stream, pattern)) <= _FEW_FORKS:
            yield [one for one in await self._look_up(forks) if not before or one.position < before]
            return
        end = await self._streams.last_seq(self._stream) + 1
        end = min(end, before or end)
        while end > 1 and (newest := await self._last_match(pattern, end) if agent or parent else end - 1):
            end = max(1, newest - PIPELINE + 1)
            batch = await self._streams.at(self._stream, range(newest, end - 1, -1))
            yield [_listed(one) for one in batch if fnmatchcase(one.subject, pattern)]

    async def _look_up(self, subjects: list[str]) -> list[Listed]:
        """Newest first. An entry never moves, unless the store is restored."""
        epoch = self._streams.bus.continuity.epoch
        found = {subject: self._known.get((epoch, subject)) for subject in subjects}
        unknown = [subject for subject, listed in found.items() if not listed]
        for batch in split(unknown, PIPELINE):
            reads = (self._streams.last(self._stream, subject) for subject in batch)
            for stored in filter(None, await asyncio.gather(*reads)):
                found[stored.subject] = self._known[epoch, stored.subject] = _listed(stored)
        return sorted(filter(None, found.values()), reverse=True)

    async def _last_match(self, pattern: str, before: int) -> int:
        """The position of the last match before `before`, or 0. The server only searches forward, so this bisects."""
        low, high = 0, before
        while high - low > 1:
            middle = (low + high) // 2
            found = await self._streams.next(self._stream, pattern, middle)
            low, high = (found.seq, high) if found and found.seq < high else (low, middle)
        return low

    def _subject(self, agent: str, parent: str | None, session_id: str) -> str:
        return self._names.subject("index", agent, parent or "-", session_id)
