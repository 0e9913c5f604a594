"""Where each session's commits are, and the other small records that are found by name."""

from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from hashlib import sha256
from typing import Generic, NamedTuple, TypeVar

import msgspec

from turnstream.bus.streams import Stored, Streams
from turnstream.engine.policy import GUARDS
from turnstream.protocol.events import Outcome, SessionDeleted
from turnstream.protocol.replies import AgentInfo, SessionInfo
from turnstream.protocol.wire import Wire, encode
from turnstream.store.format.versions import Unreadable, check_version, reading
from turnstream.store.names import Names, Shared
from turnstream.store.tables.segments import Segment

T = TypeVar("T")


class LogLocation(Wire, frozen=True, kw_only=True):
    """A log is its segments, then the stream of its live generation, if it has one.

    `v` is the log's format when this entry was written. `archived` is what `list` shows of an archived session.
    """

    v: int
    generation: int = 0
    token: str | None = None
    segments: list[Segment] = msgspec.field(default_factory=list)
    edition: str = ""  # Of the segments that the last redaction wrote.
    archived: SessionInfo | None = None
    deleted: SessionDeleted | None = None
    has_outcome: bool = False  # The first release leaves `last_outcome` out of `archived`.

    @property
    def knows_outcome(self) -> bool:
        return self.has_outcome or not self.archived or self.archived.head == 1

    @property
    def base(self) -> int:
        """How many commits are in segments."""
        return self.segments[-1].last if self.segments else 0

    def inherited(self, session_id: str) -> Segment | None:
        """The last segment that another session wrote, if this is a fork or an import. The feed begins after it."""
        return next((segment for segment in reversed(self.segments) if segment.origin != session_id), None)


NOWHERE = LogLocation(v=1)


class Cursor(Wire, frozen=True, kw_only=True):
    """How much of a log is on the feed."""

    commit: int = 0
    seq: int = 0
    deleted: bool = False


class LastOutcome(Wire, frozen=True, kw_only=True):
    """What an archived session's entry lacks. It holds while the session's last event is the one of `updated_at`."""

    updated_at: int
    outcome: Outcome | None = None


class Reservation(Wire, frozen=True, kw_only=True):
    """The session that a `create` or `fork` with this `requestId` makes. `seq` is a fork's point."""

    digest: str
    session_id: str
    seq: int = 0


DELETED = 2**53
"""A mark's `commit` that outranks that of any log."""


class SweepMark(Wire, frozen=True, kw_only=True):
    """Tells the sweep of a session that has no stream to be found by. Deadlines are not marks, but reminders.

    At `at_ms` the sweep erases what is left of a deleted session, or of a fork or import that was never finished. With
    no time, the mark says that an archived session's run waits, which is how `list` of release 0.2 finds it.

    `commit` is the length of the session's log, so that a mark written late cannot replace a newer one. It is 0 for a
    fork or import that is still being copied, and `DELETED` for a deleted session.
    """

    at_ms: int = 0
    commit: int = 0

    @property
    def is_deadline(self) -> bool:
        """Whether this is a deadline that an earlier release has stored as a mark."""
        return bool(self.at_ms) and 0 < self.commit < DELETED


class Leftovers(Wire, frozen=True, kw_only=True):
    """What a session's redactions have replaced, and how many `passes` the sweep has made to remove it."""

    since_ms: int
    passes: int = 0
    streams: list[str] = msgspec.field(default_factory=list)
    blobs: list[str] = msgspec.field(default_factory=list)


class Versioned(NamedTuple, Generic[T]):
    """A table's entry, with the revision that a compare-and-set must name to replace it."""

    key: str
    value: T
    revision: int


def hashed(text: str) -> str:
    """Any text as one token of a subject."""
    return sha256(text.encode()).hexdigest()[:32]


def key_within(tenant: str | None, key: str, *, memory: bool = False) -> str:
    """The name of a session's `key` in the table of keys. A tenant's are longer, so no choice of text can collide.

    A memory's name begins with a letter that no hash has, so no `key` reaches a memory.
    """
    return ("m" if memory else "") + (hashed(tenant) if tenant else "") + hashed(key)


class Table(Generic[T]):
    """Values by key, one subject each, changed by compare-and-set."""

    def __init__(self, streams: Streams, names: Names, shared: Shared, table: str, kind: type[T]) -> None:
        self._streams, self._stream = streams, names.stream(shared)
        self._prefix = names.subject(shared, table, "")
        self._decoder, self._has_version = msgspec.json.Decoder(kind), kind is LogLocation

    def entry(self, key: str, stored: Stored) -> Versioned[T]:
        with reading(key, "its entry in the catalog"):
            if self._has_version:
                check_version(stored.data)
            return Versioned(key, self._decoded(stored.data), stored.seq)

    def _encoded(self, value: T) -> bytes:
        return encode(value)

    def _decoded(self, data: bytes) -> T:
        return self._decoder.decode(data)

    async def get(self, key: str) -> Versioned[T] | None:
        found = await self._streams.last(self._stream, self._prefix + key)
        return self.entry(key, found) if found else None

    async def put(self, key: str, value: T) -> None:
        await self._streams.publish(self._prefix + key, self._encoded(value))

    async def keep(self, key: str, value: T) -> None:
        """As `put`, but it writes only a change, and so works on a full store."""
        if not (entry := await self.get(key)) or entry.value != value:
            await self.put(key, value)

    async def try_swap(self, key: str, value: T, revision: int) -> Versioned[T] | None:
        """As `swap`, with no read. None if the key is at another revision, perhaps by an earlier attempt of this."""
        stored = await self._streams.swap(self._prefix + key, self._encoded(value), revision)
        return Versioned(key, value, stored) if stored else None

    async def swap(self, key: str, value: T, revision: int) -> Versioned[T]:
        """Store the value if the key is at this revision (0: absent). Returns what is stored, either way."""
        while True:
            if stored := await self.try_swap(key, value, revision):
                return stored
            if entry := await self.get(key):
                return entry
            revision = 0

    async def confirm(self, entry: Versioned[T]) -> bool:
        """Whether the entry is the latest. Only a write can tell, so it is written again."""
        return bool(await self.try_swap(*entry))

    async def put_unless_outranked(self, key: str, value: T, rank: Callable[[T], int]) -> None:
        """Store the value, unless the key has one whose `rank` is higher."""
        entry = await self.swap(key, value, 0)
        while entry.value != value and rank(entry.value) <= rank(value):
            entry = await self.swap(key, value, entry.revision)

    async def remove(self, entry: Versioned[T]) -> None:
        """Remove this revision, and so no later one."""
        await self._streams.remove(self._stream, entry.revision)

    async def keys(self) -> list[str]:
        return [
            one.removeprefix(self._prefix) for one in await self._streams.subjects(self._stream, self._prefix + "*")
        ]

    async def scan(self, after: int = 0) -> AsyncIterator[Versioned[T]]:
        async for found in self._streams.scan(self._stream, self._prefix + "*", after + 1):
            with suppress(Unreadable):  # One entry must not hide those after it.
                yield self.entry(found.subject.removeprefix(self._prefix), found)


class _Agents(Table[AgentInfo]):
    """An agent with guards is stored in a list of one, which a process that knows no guards cannot read.

    So such a process can neither make a session for the agent nor take its place.
    """

    def _encoded(self, value: AgentInfo) -> bytes:
        return encode([value] if GUARDS.intersection(value.hooks) else value)

    def _decoded(self, data: bytes) -> AgentInfo:
        return super()._decoded(data.removeprefix(b"[").removesuffix(b"]"))


class Catalog:
    def __init__(self, streams: Streams, names: Names) -> None:
        self.locations = Table(streams, names, "catalog", "session", LogLocation)
        self.keys = Table(streams, names, "catalog", "key", str)
        self.cursors = Table(streams, names, "catalog", "cursor", Cursor)
        self.outcomes = Table(streams, names, "catalog", "outcome", LastOutcome)
        self.agents = _Agents(streams, names, "registry", "agent", AgentInfo)
        self.retired = Table(streams, names, "registry", "retired", AgentInfo)  # An entry in `agents` outranks it.
        self.marks = Table(streams, names, "registry", "mark", SweepMark)
        self.large_commits = Table(streams, names, "registry", "large", int)
        """When a commit last began to write a blob, by the name of its stream. The blob may outlast that stream."""
        self.leftovers = Table(streams, names, "registry", "redacted", Leftovers)
        self.reservations = Table(streams, names, "requests", "request", Reservation)
