"""Segments: runs of commits that have left their stream, one to a line. A segment's name says what it holds."""

from collections.abc import Iterable

from msgspec import Struct

from turnstream.store.format.commits import Commit
from turnstream.store.names import nonce
from turnstream.store.tables.blobs import Blobs

KIND = "segment"
TARGET_BYTES = 512 * 1024
"""A segment is read whole, so it ends with the commit that takes it past this."""


class Segment(Struct, frozen=True, array_like=True):
    """Commits `first` to `last`, written by `origin`. `seq` and `hash` (a prefix) are those of the last.

    Each redaction writes a new `edition` of the log, and later segments are of that edition too.
    """

    first: int
    last: int
    seq: int
    size: int
    hash: str
    origin: str
    edition: str = ""

    @property
    def name(self) -> str:
        mark = f"{self.hash}-{self.edition}" if self.edition else self.hash
        return f"{self.first}_{self.last}_{self.seq}_{self.size}_{mark}_{self.origin}"

    @classmethod
    def named(cls, name: str) -> "Segment":
        first, last, seq, size, mark, origin = name.split("_", 5)
        prefix, _, edition = mark.partition("-")
        return cls(int(first), int(last), int(seq), int(size), prefix, origin, edition)


def edition_number(edition: str) -> int:
    return int(edition.partition("-")[0] or 0)


def next_edition(edition: str) -> str:
    """Racing redactions write editions of the same number, and only one of them goes live."""
    return f"{edition_number(edition) + 1}-{nonce()}"


async def read(blobs: Blobs, session_id: str, segment: Segment) -> list[Commit] | None:
    data = await blobs.get(session_id, KIND, segment.name)
    if data is None:
        return None
    return [Commit(number, segment.origin, line) for number, line in enumerate(data.split(b"\n"), segment.first)]


async def stored(blobs: Blobs, session_id: str) -> list[Segment]:
    return [Segment.named(name) for _, name in await blobs.names(KIND, session_id)]


async def begun(blobs: Blobs, session_id: str) -> list[Segment]:
    """As `stored`, with those that a crash has left half written."""
    return [Segment.named(name) for name in await blobs.begun(KIND, session_id)]


class SegmentWriter:
    def __init__(self, blobs: Blobs, session_id: str, edition: str = "") -> None:
        self._blobs, self._session_id, self._edition = blobs, session_id, edition
        self._commits: list[Commit] = []
        self._size = 0
        self._written: list[Segment] = []

    async def add(self, commits: Iterable[Commit]) -> None:
        for commit in commits:
            if self._commits and (self._size >= TARGET_BYTES or commit.origin != self._commits[0].origin):
                await self._write()
            self._commits.append(commit)
            self._size += len(commit.data)

    async def finish(self) -> list[Segment]:
        if self._commits:
            await self._write()
        return self._written

    async def _write(self) -> None:
        first, last = self._commits[0], self._commits[-1]
        segment = Segment(first.number, last.number, last.seq, self._size, last.hash[:16], last.origin, self._edition)
        await self._blobs.put(self._session_id, KIND, segment.name, b"\n".join(commit.data for commit in self._commits))
        self._written.append(segment)
        self._commits, self._size = [], 0
