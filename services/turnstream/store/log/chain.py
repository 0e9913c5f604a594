"""One session's commits, by number, whether they lie in segments or in its stream. Nothing here folds them."""

from bisect import bisect_left
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from hashlib import sha256

import msgspec
from cachetools import LRUCache

from turnstream.protocol.errors import CommandError
from turnstream.protocol.events import SessionDeleted
from turnstream.protocol.wire import encode
from turnstream.store.format.commits import Announcement, Commit, Envelope, Unpacked, announce, parse, unpack
from turnstream.store.format.due_header import DUE_HEADER
from turnstream.store.format.versions import Damaged, reading
from turnstream.store.jetstream.bus import NoAnswer
from turnstream.store.jetstream.names import Generation
from turnstream.store.jetstream.retry import RETRY_FOR_S, RetryDeadline
from turnstream.store.jetstream.streams import (
    EXPECTED_SEQ,
    PIPELINE,
    Conflict,
    NoStream,
    Stored,
    StoreFull,
)
from turnstream.store.tables import segments
from turnstream.store.tables.catalog import NOWHERE, LogLocation, Versioned
from turnstream.store.tables.tables import Tables

BATCH_BYTES = 2**20
BLOB_HEADER = "Ts-Blob"

CommitCache = LRUCache[tuple[str, int], Commit]


class NotFound(CommandError):
    def __init__(self, session_id: str) -> None:
        super().__init__("not_found", f"There is no session {session_id!r}. List the sessions to see those that exist.")


class Deleted(CommandError):
    def __init__(self, tombstone: SessionDeleted) -> None:
        super().__init__("not_found", f"The session {tombstone.session_id!r} was deleted.")
        self.tombstone = tombstone


class _Moved(Exception):
    """A commit was not where the catalog last said."""


class Chain:
    def __init__(self, session_id: str, tables: Tables, cache: CommitCache) -> None:
        self.session_id, self._cache = session_id, cache
        self._streams, self._names, self._catalog, self._blobs = (
            tables.streams,
            tables.names,
            tables.catalog,
            tables.blobs,
        )
        self.location: LogLocation = NOWHERE
        self.revision = 0

    @property
    def generation(self) -> Generation | None:
        location = self.location
        return Generation(self.session_id, location.generation, location.token) if location.token else None

    def move_to(self, entry: Versioned[LogLocation]) -> None:
        if entry.revision >= self.revision:
            self.location, self.revision = entry.value, entry.revision
        if self.location.deleted:
            raise Deleted(self.location.deleted)

    async def locate(self) -> None:
        if not (entry := await self._catalog.locations.get(self.session_id)):
            raise NotFound(self.session_id)
        self.move_to(entry)

    async def length(self) -> int:
        """How many commits there are now."""
        deadline, located = RetryDeadline(), False
        while True:
            location, generation = self.location, self.generation
            try:
                if generation:
                    last = await self._streams.last(
                        self._names.log_stream(generation), self._names.log(generation.token)
                    )
                    # A stream that is closed may have a successor, and one that is erased must not be read.
                    if last and (located or last.header(DUE_HEADER) not in ("archive", "erase")):
                        if (
                            not last.header(BLOB_HEADER)
                            and (self.session_id, location.base + last.seq) not in self._cache
                        ):
                            self.remember(Commit(location.base + last.seq, self.session_id, last.data))
                        return location.base + last.seq
                elif located:
                    return location.base
            except NoStream:
                pass
            if located:
                await self._pause(deadline, "its stream is missing")
            await self.locate()
            located = True

    async def read(self, numbers: Iterable[int]) -> list[Commit]:
        """These commits, which must exist."""
        found = {number: self._cache.get((self.session_id, number)) for number in numbers}
        deadline = None
        while missing := [number for number, commit in found.items() if not commit]:
            try:
                for commit in await self._fetch(missing):
                    self.remember(commit)
                    if commit.number in found:
                        found[commit.number] = commit
            except (_Moved, NoStream):
                deadline = deadline or RetryDeadline()
                await self._pause(deadline, f"commit {missing[0]} is missing")
                await self.locate()
        return [commit for commit in found.values() if commit]

    async def batches(self, first: int, last: int) -> AsyncGenerator[list[Commit], None]:
        """Batches grow while their commits are small, since a reader may want only the first few."""
        count = 4
        while first <= last:
            batch = await self.read(range(first, min(first + count, last + 1)))
            first, size = first + count, sum([len(commit.data) for commit in batch])
            count = max(1, min(PIPELINE, 4 * count, count * BATCH_BYTES // size))
            yield batch

    async def find(self, seq: int, length: int) -> int:
        """The number of the commit that holds this event; past `length` if none does yet."""
        location = self.location
        index = bisect_left(location.segments, seq, key=lambda segment: segment.seq)
        if index < len(location.segments):
            low, high = location.segments[index].first, location.segments[index].last
        else:
            low, high = location.base + 1, length + 1
        # Most readers want the newest events, so stride back from the end before bisecting.
        stride = 1
        while low < high:
            middle = max(high - stride, (low + high) // 2)
            [commit] = await self.read([middle])
            with reading(self.session_id, f"commit {middle}"):
                low, high = (low, middle) if commit.seq >= seq else (middle + 1, high)
            stride *= 2
        return low

    async def unpack(self, commits: list[Commit]) -> list[Unpacked]:
        envelopes: dict[int, Envelope] = {}
        unpacked = []
        for commit in commits:
            with reading(self.session_id, f"commit {commit.number}"):
                envelopes[commit.number] = parse(commit.data)
                while (whole := unpack(commit, envelopes)).missing:
                    if not all(0 < number < commit.number for number in whole.missing):
                        raise LookupError("A reference must be to an earlier commit.")
                    envelopes |= {other.number: parse(other.data) for other in await self.read(sorted(whole.missing))}
            unpacked.append(whole)
        return unpacked

    async def announcements(self, first: int, last: int) -> AsyncIterator[tuple[Commit, list[Announcement]]]:
        """These commits, each with its events as they are sent."""
        async for batch in self.batches(first, last):
            unread = [commit for commit in batch if commit.announcements is None]
            unpacked = dict(zip(unread, await self.unpack(unread), strict=True))
            for commit in batch:
                yield commit, announce(unpacked[commit].records) if commit in unpacked else commit.announcements or []

    async def events_after(self, seq: int, length: int) -> AsyncGenerator[tuple[Commit, Announcement], None]:
        async for commit, events in self.announcements(await self.find(seq + 1, length), length):
            for event in events:
                if event.seq > seq:
                    yield commit, event

    async def append(self, commit: Commit, due: str, retry_for_s: float = RETRY_FOR_S) -> bool:
        """Store the commit, unless another has its number."""
        deadline, in_doubt = RetryDeadline(retry_for_s), False
        while True:
            generation, base = self.generation, self.location.base
            if generation and commit.number > base:
                try:
                    await self.write(generation, base, commit, due)
                    self.remember(commit)
                    return True
                except Conflict:
                    if not in_doubt:
                        return False
                except StoreFull as cause:
                    if retry_for_s <= RETRY_FOR_S:
                        raise
                    await deadline.pause(cause)
                    continue
                except NoAnswer as cause:
                    in_doubt = True
                    await deadline.pause(cause)
                    await self._locate_if_possible()
                    continue
            elif not in_doubt:
                return False
            # An earlier attempt may be the commit that is in the way.
            if await self.length() >= commit.number:
                return (await self.read([commit.number]))[0].data == commit.data
            await deadline.pause("a write is still being replicated")

    async def write(self, generation: Generation, base: int, commit: Commit, due: str) -> None:
        """One attempt. There is no message id: some servers acknowledge a repeated id without storing anything."""
        expected, data = commit.number - base - 1, commit.data
        headers = {EXPECTED_SEQ: str(expected), DUE_HEADER: due} if due else {EXPECTED_SEQ: str(expected)}
        if len(data) > self._blobs.chunk_bytes:
            await self._blobs.put(self.session_id, generation.token, commit.hash, data)
            headers[BLOB_HEADER], data = commit.hash, encode({"v": 1, "seq": commit.seq})
        answer = await self._streams.send(self._names.log(generation.token), data, headers)
        if self._streams.acknowledged(answer) != expected + 1:
            raise NoAnswer("the server acknowledged another sequence")

    def remember(self, commit: Commit) -> None:
        if self._cache.getsizeof(commit) <= self._cache.maxsize:
            self._cache[self.session_id, commit.number] = commit

    async def _pause(self, deadline: RetryDeadline, fault: str) -> None:
        """What is missing may only be on its way between a stream and the archive, so it is given some time."""
        if deadline.passed:
            raise Damaged(self.session_id, fault)
        await deadline.pause(fault)

    async def _locate_if_possible(self) -> None:
        try:
            await self.locate()
        except CommandError as error:
            if error.code != "unavailable":
                raise

    async def _fetch(self, numbers: list[int]) -> list[Commit]:
        """At least the first of these commits."""
        location, generation = self.location, self.generation
        if numbers[0] <= location.base:
            segment = location.segments[bisect_left(location.segments, numbers[0], key=lambda segment: segment.last)]
            commits = await segments.read(self._blobs, self.session_id, segment)
        elif generation:
            seqs = [number - location.base for number in numbers if number > location.base]
            stored = await self._streams.at(self._names.log_stream(generation), seqs)
            commits = [
                Commit(location.base + one.seq, self.session_id, await self.body(generation, one)) for one in stored
            ]
        else:
            commits = None
        if not commits:
            raise _Moved
        return commits

    async def body(self, generation: Generation, stored: Stored) -> bytes:
        if not (name := stored.header(BLOB_HEADER)):
            return stored.data
        data = await self._blobs.get(self.session_id, generation.token, name)
        if data is None or sha256(data).hexdigest() != name:
            raise _Moved
        return data


def head_seq(stored: Stored) -> int:
    """The `seq` of a stream's message, which a commit and the stand-in for a large one both have."""
    seq: int = msgspec.json.decode(stored.data)["seq"]
    return seq
