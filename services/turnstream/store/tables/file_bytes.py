"""How many bytes each tenant's files take, with their earlier versions.

Each session has an entry, which any process may write again from its state. A process that needs a tenant's total
reads the entries once, and from then on only those that have changed.
"""

import asyncio
from dataclasses import dataclass, field

from cachetools import LRUCache, TTLCache
from msgspec import Struct

from turnstream.bus.streams import Streams
from turnstream.engine.run.work import tenant_id
from turnstream.engine.state import State
from turnstream.store.names import Names
from turnstream.store.tables.catalog import Table

_TABLE = "stored"
_FOLLOWED_S = 86_400
"""Then all entries are read again. A deleted session's stays far longer, so every process sees that it is empty."""


class _Entry(Struct, frozen=True):
    """`seq` is the point that was counted, so that a count which is written late cannot replace a newer one."""

    size_bytes: int
    seq: int


_DELETED = _Entry(0, 2**53)


@dataclass
class _Followed:
    by_session: dict[str, int] = field(default_factory=dict)
    revision: int = 0
    reading: asyncio.Lock = field(default_factory=asyncio.Lock)


class FileBytes:
    def __init__(self, streams: Streams, names: Names) -> None:
        self._streams, self._names, self._continuity = streams, names, streams.bus.continuity
        self._counted: LRUCache[tuple[int, str], int] = LRUCache(20_000)
        self._followed: TTLCache[tuple[int, str], _Followed] = TTLCache(1_000, _FOLLOWED_S)

    def is_counted(self, state: State) -> bool:
        if not (state.tenant and state.files.stored_bytes) or state.deleted:
            return True
        return self._counted.get((self._continuity.epoch, state.session_id)) == state.files.stored_bytes

    async def count(self, state: State) -> None:
        if state.tenant and not self.is_counted(state):
            key, entry = (self._continuity.epoch, state.session_id), _Entry(state.files.stored_bytes, state.seq)
            entries = self._entries(tenant_id(state.tenant))
            await entries.put_unless_outranked(state.session_id, entry, lambda entry: entry.seq)
            self._counted[key] = entry.size_bytes

    async def forget(self, session_id: str) -> None:
        """The entry stays, with no bytes, since those who follow the table would not see its removal."""
        if entries := await self._entries_with(session_id):
            await entries.keep(session_id, _DELETED)
        self._counted.pop((self._continuity.epoch, session_id), None)

    async def remove(self, session_id: str) -> None:
        """Remove the entry of a session that was deleted long ago. One of an import that took its id is left alone."""
        entries = await self._entries_with(session_id)
        if entries and (entry := await entries.get(session_id)) and entry.value == _DELETED:
            await entries.remove(entry)

    async def total(self, tenant: str, *, without: str | None = None) -> int:
        """`without` is a session whose bytes the caller knows better."""
        followed = self._followed.setdefault((self._continuity.epoch, tenant), _Followed())
        async with followed.reading:
            async for entry in self._entries(tenant_id(tenant)).scan(followed.revision):
                followed.by_session[entry.key], followed.revision = entry.value.size_bytes, entry.revision
                if not entry.value.size_bytes:
                    del followed.by_session[entry.key]
        return sum(followed.by_session.values()) - followed.by_session.get(without or "", 0)

    async def _entries_with(self, session_id: str) -> Table[_Entry] | None:
        """The entries of the tenant that has one for this session. A deleted session no longer knows its tenant."""
        pattern = self._names.subject("catalog", _TABLE, "*", session_id)
        found = await self._streams.next(self._names.stream("catalog"), pattern, 1)
        return self._entries(found.subject.split(".")[-2]) if found else None

    def _entries(self, of_id: str) -> Table[_Entry]:
        return Table(self._streams, self._names, "catalog", f"{_TABLE}.{of_id}", _Entry)
