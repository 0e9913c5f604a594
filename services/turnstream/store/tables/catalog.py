"""Where each session's commits are, and the other small records that are found by name."""

from collections.abc import AsyncIterator
from hashlib import sha256
from typing import Generic, NamedTuple, TypeVar

import msgspec

from turnstream.protocol.events import SessionDeleted
from turnstream.protocol.replies import AgentInfo, SessionInfo
from turnstream.protocol.wire import Wire, encode
from turnstream.store.format.commits import FORMAT, check_version
from turnstream.store.jetstream.names import Names, Shared
from turnstream.store.jetstream.streams import Streams
from turnstream.store.tables.segments import Segment

T = TypeVar("T")


class Place(Wire, frozen=True, kw_only=True):
    """A log is its segments, then the stream of its live generation, if it has one."""

    v: int
    generation: int = 0
    token: str | None = None
    segments: list[Segment] = msgspec.field(default_factory=list)
    archived: SessionInfo | None = None
    deleted: SessionDeleted | None = None

    def __post_init__(self) -> None:
        check_version(self.v)

    @property
    def base(self) -> int:
        """How many commits are in segments."""
        return self.segments[-1].last if self.segments else 0


NOWHERE = Place(v=FORMAT)


class Cursor(Wire, frozen=True, kw_only=True):
    """How much of a log is on the feed."""

    commit: int = 0
    seq: int = 0
    deleted: bool = False


class Reservation(Wire, frozen=True, kw_only=True):
    """The session that a `create` or `fork` with this `requestId` makes. `seq` is a fork's point."""

    digest: str
    session_id: str
    seq: int = 0


class Mark(Wire, frozen=True, kw_only=True):
    """A session with no stream that the sweep has to look at, at `at_ms` if that is set.

    `commit` is the length of its log, so that a late mark cannot replace a newer one. With 0, it has yet to appear.
    """

    at_ms: int = 0
    commit: int = 0


class Held(NamedTuple, Generic[T]):
    key: str
    value: T
    revision: int


def hashed(text: str) -> str:
    """Any text as one token of a subject."""
    return sha256(text.encode()).hexdigest()[:32]


class Table(Generic[T]):
    """Values by key, one subject each, changed by compare-and-set."""

    def __init__(self, streams: Streams, names: Names, shared: Shared, table: str, kind: type[T]) -> None:
        self._streams, self._stream = streams, names.stream(shared)
        self._prefix = names.subject(shared, table, "")
        self._decode = msgspec.json.Decoder(kind).decode

    async def get(self, key: str) -> Held[T] | None:
        found = await self._streams.last(self._stream, self._prefix + key)
        return Held(key, self._decode(found.data), found.seq) if found else None

    async def put(self, key: str, value: T) -> None:
        await self._streams.publish(self._prefix + key, encode(value))

    async def keep(self, key: str, value: T) -> None:
        """As `put`, but it writes only a change, and so works on a full store."""
        if not (held := await self.get(key)) or held.value != value:
            await self.put(key, value)

    async def swap(self, key: str, value: T, revision: int) -> Held[T]:
        """Store the value if the key is at this revision (0: absent). Returns what is stored, either way."""
        while True:
            if stored := await self._streams.swap(self._prefix + key, encode(value), revision):
                return Held(key, value, stored)
            if held := await self.get(key):
                return held
            revision = 0

    async def remove(self, held: Held[T], *, erase: bool = False) -> None:
        """Remove this revision, and so no later one."""
        await self._streams.remove(self._stream, held.revision, erase=erase)

    async def keys(self) -> list[str]:
        return [
            one.removeprefix(self._prefix) for one in await self._streams.subjects(self._stream, self._prefix + "*")
        ]

    async def scan(self, after: int = 0) -> AsyncIterator[Held[T]]:
        async for found in self._streams.scan(self._stream, self._prefix + "*", after + 1):
            yield Held(found.subject.removeprefix(self._prefix), self._decode(found.data), found.seq)


class Catalog:
    def __init__(self, streams: Streams, names: Names) -> None:
        self.places = Table(streams, names, "catalog", "session", Place)
        self.keys = Table(streams, names, "catalog", "key", str)
        self.cursors = Table(streams, names, "catalog", "cursor", Cursor)
        self.agents = Table(streams, names, "registry", "agent", AgentInfo)
        self.marks = Table(streams, names, "registry", "mark", Mark)
        self.reservations = Table(streams, names, "requests", "request", Reservation)
