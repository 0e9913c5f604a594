"""Exported logs, and the check of a chain of hashes.

An export has one line for each commit: `{"hash": …, "commit": …}`, where `commit` is the stored bytes unchanged.
The content of the log's files follows them: see `contents.py`.
"""

import codecs
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from hashlib import sha256
from itertools import chain
from typing import NamedTuple

import msgspec

from turnstream.engine import notes
from turnstream.engine.file_map import Content
from turnstream.protocol.errors import TurnstreamError
from turnstream.protocol.events import RewrittenCommit
from turnstream.protocol.wire import JsonObject
from turnstream.store.format.commits import Commit, Envelope, is_event, parse
from turnstream.store.format.contents import Piece

_BLOB_NAME = re.compile(r"[0-9]{1,16}-[a-z2-7]{16}")


class BrokenChain(TurnstreamError):
    """A log is not what was written."""


class Verified(NamedTuple):
    session_id: str
    commits: int
    head: int
    hash: str
    redacted: tuple[int, ...] = ()  # The numbers of the commits that were rewritten.
    redacted_since: tuple[int, ...] = ()  # Those whose content the anchor does not prove, as it was kept before that.


class _Line(msgspec.Struct):
    hash: str
    commit: msgspec.Raw


def export_line(commit: bytes) -> bytes:
    return b'{"hash":"%s","commit":%s}\n' % (sha256(commit).hexdigest().encode(), commit)


def read_export(lines: Iterable[bytes]) -> Iterator[bytes | Piece]:
    for number, line in enumerate(lines, 1):
        if not (line := line.removeprefix(codecs.BOM_UTF8).strip()):
            continue
        try:
            if line.startswith(b'{"blob"'):
                yield msgspec.json.decode(line, type=Piece)
                continue
            entry = msgspec.json.decode(line, type=_Line)
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise BrokenChain(
                f"Line {number} is not a commit ({error}). Use a file from `turnstream export`."
            ) from None
        if sha256(commit := bytes(entry.commit)).hexdigest() != entry.hash:
            raise BrokenChain(f"Line {number} was edited: its commit does not have its hash. Export the session again.")
        yield commit


class Verifier:
    """Takes a log's commits in order. With an `anchor`, one of them must have that hash."""

    def __init__(self, anchor: str | None = None) -> None:
        self._anchor = anchor and anchor.strip().lower()
        self._so_far = Verified("", 0, 0, "")
        self.contents: list[Content] = []
        """What the log's files have held so far."""
        self._rewritten: dict[int, RewrittenCommit] = {}
        self._vouched: dict[int, RewrittenCommit] = {}  # By the latest `redacted` that names each.
        self._is_past_anchor = False
        self._vouched_since: set[int] = set()

    def add(self, data: bytes) -> Commit:
        before, number = self._so_far, self._so_far.commits + 1
        envelope = _parse(data, number)
        if envelope.prev != before.hash:
            raise BrokenChain(
                f"The chain breaks at commit {number}: it or the one before it was edited, dropped or moved. "
                f"The log is sound up to commit {max(0, number - 2)}."
            )
        if envelope.seq != before.head + sum(map(is_event, envelope.records)):
            raise BrokenChain(f"Commit {number} does not go on from event {before.head}.")
        self.contents += [_content(record, number) for record in envelope.records if record["type"] == "_content"]
        commit = Commit(number, envelope.session_id or before.session_id, data)
        if commit.hash != commit.digest:
            self._rewritten[number] = RewrittenCommit(number=number, was=commit.hash, now=commit.digest)
        for record in envelope.records:
            if record["type"] == "redacted":
                self._vouched |= (vouched := _vouched_by(record, number))
                self._vouched_since.update(vouched if self._is_past_anchor else ())
        self._so_far = Verified(commit.origin, number, envelope.seq, commit.hash)
        if commit.hash == self._anchor:
            self._anchor, self._is_past_anchor = None, True
        return commit

    def finish(self) -> Verified:
        if not self._so_far.session_id:
            raise BrokenChain("The log is empty. Use a file from `turnstream export`.")
        if self._anchor:
            raise BrokenChain(
                f"No commit has the hash {self._anchor}: the log was cut off or rewritten, or it is another log's."
            )
        for number in sorted(self._rewritten.keys() | self._vouched.keys()):
            if self._rewritten.get(number) != self._vouched.get(number):
                raise BrokenChain(
                    f"Commit {number} was edited: it is not as a `redacted` event says that it was left. "
                    f"The log is sound up to commit {number - 1}."
                )
        return self._so_far._replace(redacted=tuple(self._rewritten), redacted_since=tuple(sorted(self._vouched_since)))


def _vouched_by(record: JsonObject, number: int) -> dict[int, RewrittenCommit]:
    """A commit vouches only for earlier ones. So the last that vouches for any is as it was written."""
    with suppress(msgspec.ValidationError):
        commits = msgspec.convert(record.get("commits"), list[RewrittenCommit])
        if all(0 < one.number < number for one in commits):
            return {one.number: one for one in commits}
    raise BrokenChain(f"Commit {number} is malformed.")


def _content(record: JsonObject, number: int) -> Content:
    with suppress(msgspec.ValidationError):
        content = msgspec.convert(record, notes.ContentStored).content
        if _BLOB_NAME.fullmatch(content.blob):  # It becomes a part of a subject.
            return content
    raise BrokenChain(f"Commit {number} is malformed.")


def split_export(lines: Iterable[bytes | Piece]) -> tuple[Iterator[bytes], Iterator[bytes | Piece]]:
    """An export's commits, and the lines that follow them. Read the first to its end before the second."""
    source, first_piece = iter(lines), list[Piece]()

    def commits() -> Iterator[bytes]:
        for line in source:
            if isinstance(line, Piece):
                first_piece.append(line)
                return
            yield line

    return commits(), chain(first_piece, source)


def _parse(data: bytes, number: int) -> Envelope:
    try:
        envelope = parse(data)
    except msgspec.DecodeError as error:
        raise BrokenChain(f"Commit {number} is malformed: {error}.") from None
    if b"\n" in data or not all(isinstance(record.get("type"), str) for record in envelope.records):
        raise BrokenChain(f"Commit {number} is malformed.")
    return envelope
