"""One session's commits, by number, whether they lie in segments or in its stream. Nothing here folds them."""

import asyncio
from bisect import bisect_left
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from contextlib import aclosing, suppress
from copy import copy
from hashlib import sha256
from itertools import count
from time import monotonic

import msgspec
from cachetools import LRUCache

from turnstream.bus.bulk import read_between
from turnstream.bus.continuity import Interrupted
from turnstream.bus.core import NoAnswer
from turnstream.bus.retry import RETRY_FOR_S, RetryDeadline
from turnstream.bus.streams import EXPECTED_SEQ, PIPELINE, Conflict, NoStream, Stored, StoreFull
from turnstream.clock import system_clock
from turnstream.protocol.errors import CommandError
from turnstream.protocol.limits import MAX_PAGE
from turnstream.protocol.wire import encode
from turnstream.store.format.commits import Announcement, Commit, Envelope, Unpacked, announce, parse, unpack
from turnstream.store.format.due_header import DUE_HEADER
from turnstream.store.format.versions import Damaged, reading
from turnstream.store.log.errors import BrokenLink, Deleted, Missing, NotFound, NotYetFound, Rewritten
from turnstream.store.names import Generation
from turnstream.store.tables import segments
from turnstream.store.tables.catalog import NOWHERE, LogLocation, Versioned
from turnstream.store.tables.tables import Tables

BATCH_BYTES = 2**20
BLOB_HEADER = "Ts-Blob"
_BLOBS_BEGUN = "begun"

MISSING_GRACE_S = 0.3
"""A commit that seems to be missing may be moving from its stream to the archive, so it is looked for this long."""

CommitCache = LRUCache[tuple[str, int, int], Commit]
"""By session, epoch and number."""

_epochs = count(1)


class _CommitMoved(LookupError):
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
        self.rewrites = 0
        """How often the log has been seen to move to another edition."""
        self._bus, self._continuity = tables.bus, tables.bus.continuity
        self._bus_epoch, self._epoch = self._continuity.epoch, next(_epochs)
        self._located = False
        self._missing_since: float | None = None
        self._last_missed_at, self._last_missed = 0.0, 0  # The number of a commit, or 0 for the stream.

    @property
    def epoch(self) -> int:
        """Changes with the bus's epoch, and whenever else a restore or a redaction may have changed this log."""
        if self._bus_epoch != self._continuity.epoch:
            self._bus_epoch, self._missing_since = self._continuity.epoch, None
            self.begin_epoch()
        return self._epoch

    def begin_epoch(self) -> None:
        """Stop trusting the cache: the location and the commits are read again."""
        self._epoch, self._located = next(_epochs), False

    @property
    def generation(self) -> Generation | None:
        location = self.location
        return Generation(self.session_id, location.generation, location.token) if location.token else None

    def move_to(self, entry: Versioned[LogLocation]) -> None:
        # Answers may arrive out of order. But after a restore, the true entry may well have a lower revision.
        if not self._is_located() or entry.revision >= self.revision:
            if entry.revision != self.revision:
                self._missing_since = None
            if self.revision and entry.value.edition != self.location.edition:
                self._epoch, self.rewrites = next(_epochs), self.rewrites + 1
            self.location, self.revision, self._located = entry.value, entry.revision, True
        if self.location.deleted:
            raise Deleted(self.location.deleted)

    async def locate(self) -> None:
        if not (entry := await self._catalog.locations.get(self.session_id)):
            self.begin_epoch()
            raise NotFound(self.session_id)
        self.move_to(entry)

    async def length_despite_damage(self) -> int:
        """As `length`, but if the stream is missing, the number of commits in the segments."""
        await self.locate()
        try:
            return await self.length()
        except Damaged:
            return self.location.base

    async def length(self) -> int:
        """How many commits there are now."""
        just_located = False
        while True:
            epoch, location, generation = self.epoch, self.location, self.generation
            if self._located and generation:
                last = await self._last_message(generation)
                if epoch != self.epoch:
                    just_located = False
                # A stream that is closed may have a successor, and one that is erased must not be read.
                elif last and (just_located or last.header(DUE_HEADER) not in ("archive", "erase")):
                    self._found(0)
                    number = location.base + last.seq
                    cached = self._cache.get((self.session_id, epoch, number))
                    if not last.header(BLOB_HEADER) and not (cached and cached.data == last.data):
                        self.remember(Commit(number, self.session_id, last.data))
                    return number
                elif just_located:
                    await self._wait_for_missing(0)
            elif self._located and just_located:
                return location.base
            await self.locate()
            just_located = True

    async def has(self, number: int, commit_hash: str, length: int) -> bool:
        """Whether the log, which has `length` commits, holds this very commit."""
        if number > length:
            return False
        if self.location.segments and number == self.location.base:
            return commit_hash.startswith(self.location.segments[-1].hash)
        return (await self.read([number]))[0].hash == commit_hash

    async def read(self, numbers: Iterable[int]) -> list[Commit]:
        """The commits with these numbers, which must exist."""
        epoch = self.epoch
        found = {number: self._cache.get((self.session_id, epoch, number)) for number in numbers}
        while missing := [number for number, commit in found.items() if not commit]:
            if not self._is_located():
                await self.locate()
            epoch, revision = self.epoch, self.revision
            try:
                for commit in await self._fetch(missing):
                    self.remember(commit, epoch)
                    if commit.number in found:
                        found[commit.number] = commit
                    self._found(commit.number)
            except (_CommitMoved, NoStream):
                await self.locate()
                if self.revision == revision:
                    await self._wait_for_missing(missing[0])
        return [commit for commit in found.values() if commit]

    async def batches(self, first: int, last: int) -> AsyncGenerator[list[Commit], None]:
        """The commits from `first` to `last`.

        Batches grow while their commits are small, since a reader may want only the first few.
        """
        wanted, rewrites = 4, self.rewrites
        while first <= last:
            batch = await self.read(range(first, min(first + wanted, last + 1)))
            if len(batch) == PIPELINE:  # Cached commits are read with no pause in which other sessions could go on.
                await asyncio.sleep(0)
            self.check_not_rewritten(rewrites)
            first, size = first + wanted, sum([len(commit.data) for commit in batch])
            wanted = max(1, min(PIPELINE, 4 * wanted, wanted * BATCH_BYTES // max(size, 1)))
            yield batch

    async def in_bulk(self, first: int, last: int) -> AsyncGenerator[list[Commit], None]:
        """As `batches`, and faster for a reader that wants them all."""
        rewrites = self.rewrites
        async with aclosing(self._read_ahead(first, last)) as ends:
            async for end in ends:
                async for batch in self.batches(first, end):
                    self.check_not_rewritten(rewrites)
                    yield batch
                first = max(first, end + 1)

    async def _read_ahead(self, first: int, last: int) -> AsyncGenerator[int, None]:
        """Fills the cache from the stream, and yields how far it has come. `read` fetches whatever it leaves out."""
        yield min(last, self.location.base)
        epoch, base, generation = self.epoch, self.location.base, self.generation
        after = max(0, first - 1 - base)
        if generation and self._is_located() and last - base - after > 4 * PIPELINE:
            batches = read_between(self._streams, self._names.log_stream(generation), after, last - base)
            with suppress(NoStream):
                async with aclosing(batches):
                    async for batch in batches:
                        for one in batch:
                            if not one.header(BLOB_HEADER):
                                self.remember(Commit(base + one.seq, self.session_id, one.data), epoch)
                        yield min(last, base + batch[-1].seq)
        yield last

    def check_not_rewritten(self, rewrites: int) -> None:
        if rewrites != self.rewrites:
            raise Rewritten(self.session_id)

    async def one_by_one(self, last: int) -> AsyncIterator[Commit]:
        """The commits from the first on. Unlike a batch, this gives every commit that precedes a missing one."""
        number = 0
        with suppress(Missing):
            async for batch in self.batches(1, last):
                for commit in batch:
                    yield commit
                number = batch[-1].number
        for later in range(number + 1, last + 1):
            yield (await self.read([later]))[0]

    def check_links(self, commits: list[Commit], prev: str) -> str:
        """Raise unless these commits follow the one with the hash `prev`. Returns the hash of the last."""
        for commit in commits:
            with reading(self.session_id, f"commit {commit.number}"):
                if parse(commit.data).prev != prev:
                    raise BrokenLink(self.session_id, commit.number)
            prev = commit.hash
        return prev

    async def find(self, seq: int, length: int) -> int:
        """The number of the commit that holds this event; past `length` if none does yet."""
        location = self.location
        index = bisect_left(location.segments, seq, key=lambda segment: segment.seq)
        if index < len(location.segments):
            low, high = location.segments[index].first, location.segments[index].last
        else:
            low, high = location.base + 1, length + 1
        high = min(high, length + 1)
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
        unpacked, rewrites = [], self.rewrites
        for commit in commits:
            with reading(self.session_id, f"commit {commit.number}"):
                envelopes[commit.number] = parse(commit.data)
                while (whole := unpack(commit, envelopes)).missing:
                    if not all(0 < number < commit.number for number in whole.missing):
                        raise LookupError("A reference must be to an earlier commit.")
                    envelopes |= {other.number: parse(other.data) for other in await self.read(sorted(whole.missing))}
                    self.check_not_rewritten(rewrites)
            unpacked.append(whole)
        return unpacked

    async def announcements(self, first: int, last: int) -> AsyncIterator[tuple[Commit, list[Announcement]]]:
        """These commits, each with its events as they are sent."""
        async for batch in self.batches(first, last):
            unread = [commit for commit in batch if commit.announcements is None]
            unpacked = dict(zip(unread, await self.unpack(unread), strict=True))
            for commit in batch:
                events = announce(unpacked[commit].records) if commit in unpacked else commit.announcements or []
                key = self.session_id, self.epoch, commit.number
                # An imported history is one commit, and each page of it must not unpack all of it again.
                if commit in unpacked and len(events) > MAX_PAGE and self._cache.get(key) is commit:
                    with_events = copy(commit)
                    with_events.announcements = events
                    self.remember(with_events)
                yield commit, events

    async def events_after(self, seq: int, length: int) -> AsyncGenerator[tuple[Commit, Announcement], None]:
        async for commit, events in self.announcements(await self.find(seq + 1, length), length):
            for event in events:
                if event.seq > seq:
                    yield commit, event

    async def append(self, commit: Commit, due: str, prev: str, seen_in: int, retry_for_s: float = RETRY_FOR_S) -> bool:
        """Store the commit, unless another has its number, or the one before it is not `prev`.

        The caller saw `prev` in the epoch `seen_in`. While that lasts, the server's check of the sequence is enough.
        """
        deadline, may_be_stored = RetryDeadline(retry_for_s), False
        while True:
            if may_be_stored or seen_in != self.epoch:
                is_new_epoch, seen_in = seen_in != self.epoch, self.epoch
                try:
                    length = await self.length()
                    if length >= commit.number:  # An earlier attempt may be the commit that is in the way.
                        return may_be_stored and (await self.read([commit.number]))[0].hash == commit.hash
                    if is_new_epoch and not await self.has(commit.number - 1, prev, length):
                        return False
                except CommandError as cause:
                    if cause.code != "unavailable" or isinstance(cause, Interrupted):
                        raise
                    seen_in = 0
                    await deadline.pause(cause)
                    continue
            if seen_in != self.epoch:
                continue
            if not (generation := self.generation) or commit.number <= self.location.base:
                return False
            try:
                with self._continuity.unbroken():
                    await self.write(generation, self.location.base, commit, due)
                self.remember(commit, seen_in)
                return True
            except Conflict:
                if not may_be_stored:
                    return False
                await deadline.pause("a write is still being replicated")
            except StoreFull as cause:
                if retry_for_s <= RETRY_FOR_S:
                    raise
                await deadline.pause(cause)
            except (NoAnswer, Interrupted) as cause:
                may_be_stored = True
                await deadline.pause(cause)

    async def write(self, generation: Generation, base: int, commit: Commit, due: str) -> None:
        """Try once to store the commit. It has no message id: some servers acknowledge a repeated id, and drop it."""
        expected, data = commit.number - base - 1, commit.data
        headers = {EXPECTED_SEQ: str(expected), DUE_HEADER: due} if due else {EXPECTED_SEQ: str(expected)}
        if len(data) > self._blobs.chunk_bytes:
            # The generation may be archived at any moment. The note lets the sweep find a blob that came too late.
            await self._catalog.large_commits.put(self._names.log_stream(generation), system_clock())
            await self._blobs.put(self.session_id, generation.token, _BLOBS_BEGUN, b"")
            await self._blobs.put(self.session_id, generation.token, commit.hash, data)
            headers[BLOB_HEADER], data = commit.hash, encode({"v": 1, "seq": commit.seq})
        answer = await self._streams.send(self._names.log(generation.token), data, headers)
        if self._streams.acknowledged(answer) != expected + 1:
            raise NoAnswer("the server acknowledged another sequence")

    async def has_begun_a_blob(self, generation: Generation) -> bool:
        """Whether a large commit was ever begun. Its writer may have died or lost a race, so the log cannot tell."""
        return await self._blobs.get(self.session_id, generation.token, _BLOBS_BEGUN) is not None

    def remember(self, commit: Commit, epoch: int = 0) -> None:
        """Cache a commit that was read or written in this epoch; by default, the present one."""
        if self._cache.getsizeof(commit) <= self._cache.maxsize:
            self._cache[self.session_id, epoch or self.epoch, commit.number] = commit

    def _is_located(self) -> bool:
        return self.epoch == self._epoch and self._located

    async def _last_message(self, generation: Generation) -> Stored | None:
        with suppress(NoStream):
            return await self._streams.last(self._names.log_stream(generation), self._names.log(generation.token))
        return None

    def _found(self, number: int) -> None:
        if number == self._last_missed:
            self._missing_since = None

    async def _wait_for_missing(self, number: int) -> None:
        """Pause before the next look, or give up. Time counts from the first miss, so later callers do not wait."""
        now = monotonic()
        if self._missing_since is None or now - self._last_missed_at > 4 * RETRY_FOR_S:
            self._missing_since = now
        missing_for_s, self._last_missed_at, self._last_missed = now - self._missing_since, now, number
        if missing_for_s < MISSING_GRACE_S:
            await asyncio.sleep(0.01 + missing_for_s / 2)
            return
        self.begin_epoch()
        may_come_back = self._bus.clustered and missing_for_s < RETRY_FOR_S
        what = f"commit {number} is missing" if number else "its stream is missing"
        raise (NotYetFound if may_come_back else Missing)(self.session_id, what)

    async def _fetch(self, numbers: list[int]) -> list[Commit]:
        """Read the first of these commits from the store, and any others that come with it."""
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
        if not commits or not any(commit.number == numbers[0] for commit in commits):
            raise _CommitMoved
        return commits

    async def body(self, generation: Generation, stored: Stored) -> bytes:
        if not (name := stored.header(BLOB_HEADER)):
            return stored.data
        data = await self._blobs.get(self.session_id, generation.token, name)
        if data is None or sha256(data).hexdigest() != name:
            raise _CommitMoved
        return data


def head_seq(stored: Stored) -> int:
    """The `seq` of a stream's message, which a commit and the stand-in for a large one both have."""
    seq: int = msgspec.json.decode(stored.data)["seq"]
    return seq
