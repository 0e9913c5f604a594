"""Each session's agent and parent, in the subject of an empty message.

It finds a session's forks, and tells of a session whose log cannot be read. The `list` of version 0.2 goes through it.
"""

from typing import NamedTuple

from turnstream.bus.streams import Streams
from turnstream.engine.state import State
from turnstream.store.names import Names

_NO_PARENT = "-"
_LINK = "~"
"""In place of the agent, in an entry that ties a fork to an ancestor. No agent can have this name."""


class IndexEntry(NamedTuple):
    revision: int
    agent: str | None
    parent: str | None


class Index:
    def __init__(self, streams: Streams, names: Names) -> None:
        self._streams, self._names = streams, names
        self._stream = names.stream("index")

    async def add(self, state: State) -> None:
        parent = state.parent.session_id if state.parent else None
        await self._streams.swap(self._subject(state.agent, parent, state.session_id), b"", 0)

    async def link(self, ancestor_id: str, fork_id: str) -> None:
        """Have `forks` of the ancestor find this fork, when the sessions between them are forgotten."""
        await self._streams.swap(self._subject(_LINK, ancestor_id, fork_id), b"", 0)

    async def forks(self, session_id: str) -> list[str]:
        matches = self._streams.scan(self._stream, self._subject("*", session_id, "*"))
        return [found.subject.rpartition(".")[2] async for found in matches]

    async def entries_of(self, session_id: str) -> list[IndexEntry]:
        """Oldest first. A session has one for each agent that it has had, and one for each link."""
        return await self._entries(self._subject("*", "*", session_id))

    async def links_from(self, ancestor_id: str) -> list[IndexEntry]:
        return await self._entries(self._subject(_LINK, ancestor_id, "*"))

    async def remove(self, entry: IndexEntry) -> None:
        await self._streams.remove(self._stream, entry.revision)

    async def _entries(self, pattern: str) -> list[IndexEntry]:
        entries = []
        async for found in self._streams.scan(self._stream, pattern):
            agent, parent = found.subject.split(".")[2:4]
            entries.append(
                IndexEntry(found.seq, None if agent == _LINK else agent, None if parent == _NO_PARENT else parent)
            )
        return entries

    def _subject(self, agent: str, parent: str | None, session_id: str) -> str:
        return self._names.subject("index", agent, parent or _NO_PARENT, session_id)
