"""A backup file: JSON Lines, of which the last has the hash of all the others. Subjects lack their namespace."""

import codecs
from collections.abc import Iterator
from hashlib import sha256
from typing import IO

import msgspec
from msgspec import Raw, Struct

from turnstream.protocol.errors import TurnstreamError
from turnstream.protocol.events import SessionDeleted
from turnstream.protocol.formats import FORMAT
from turnstream.protocol.wire import JsonObject
from turnstream.store.tables.catalog import Cursor

SPOOL_BYTES = 2**20
"""A log that is longer than this waits for its turn in a temporary file."""
_MAX_LINE_BYTES = 2**28
_MAX_FIRST_LINE_BYTES = 4_096


class BadBackup(TurnstreamError):
    """The file is not a whole, unchanged backup that this version can read."""


class _Line(Struct, omit_defaults=True, rename="camel"):
    pass


class Header(_Line, tag="turnstream_backup"):
    """`format` is the newest stored format that the writer knew."""

    format: int
    namespace: str
    time: int


class Feed(_Line, tag="feed"):
    """Its messages and readers follow it."""

    max_age_s: float


class Stream(_Line, tag="stream"):
    """Another shared stream. Its messages follow it."""

    name: str


class Message(_Line, tag="message"):
    subject: str
    data: bytes
    headers: dict[str, str] = {}


class FeedConsumer(_Line, tag="reader"):
    """A durable consumer, which has handled the messages that stand before this line."""

    config: JsonObject


class Session(_Line, tag="session"):
    """Its `commits` follow it: of one that is `damaged`, only the sound ones. `due` is None if it is archived.

    The feed in this file has its events up to `fed`. One that `has_children` stands after them in the file.
    """

    id: str
    commits: int
    fed: Cursor
    due: str | None = None
    damaged: bool = False
    has_children: bool = False


class StoredCommit(_Line, tag="commit"):
    commit: Raw


class Tombstone(_Line, tag="tombstone"):
    event: SessionDeleted


class End(_Line, tag="end"):
    sha256: str


Line = Header | Feed | Stream | Message | FeedConsumer | Session | StoredCommit | Tombstone | End


class Counts(Struct, rename="camel"):
    sessions: int = 0
    deleted: int = 0
    feed_messages: int = 0
    readers: int = 0
    damaged: list[str] = []

    def add(self, line: Line) -> None:
        match line:
            case Session():
                self.sessions += 1
                self.damaged += [line.id] if line.damaged else []
            case Tombstone():
                self.deleted += 1
            case Message() if line.subject.startswith("events."):
                self.feed_messages += 1
            case FeedConsumer():
                self.readers += 1


_decode = msgspec.json.Decoder(Line).decode


class Writer:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._digest, self.counts = file, sha256(), Counts()

    def write(self, line: Line) -> None:
        self._file.write(data := msgspec.json.encode(line) + b"\n")
        self._digest.update(data)
        self.counts.add(line)

    def finish(self) -> None:
        self.write(End(self._digest.hexdigest()))


def read(file: IO[bytes]) -> Iterator[Line]:
    """The file's lines, less its last. Only reaching the end shows that they are unchanged."""
    digest, begun, ended, number = sha256(), False, False, 0
    while data := file.readline(_MAX_LINE_BYTES if begun else _MAX_FIRST_LINE_BYTES):
        number += 1
        if not (text := data.removeprefix(codecs.BOM_UTF8).strip()):
            continue
        try:
            line: Line | None = _decode(text)
        except (ValueError, msgspec.DecodeError, RecursionError):
            line = None
        if not begun:
            _check_header(line)
            begun = True
        if not line and not data.endswith(b"\n"):
            break
        if not line or ended:
            raise BadBackup(f"Line {number} of the backup was edited or damaged. Use another copy of the file.")
        if isinstance(line, End):
            if line.sha256 != digest.hexdigest():
                raise BadBackup("The backup was edited or damaged: it does not have its hash. Use another copy.")
            ended = True
        else:
            digest.update(text + b"\n")
            yield line
    if not begun:
        _check_header(None)
    if not ended:
        raise BadBackup(f"The backup is cut off at line {number}. Use a whole copy, or back up again.")


def _check_header(line: Line | None) -> None:
    if not isinstance(line, Header):
        raise BadBackup(
            "The file is not a backup. Use one from `turnstream backup`, uncompressed; "
            "an exported session is for `turnstream import`."
        )
    if line.format > FORMAT:
        raise BadBackup(
            f"The backup has stored format {line.format}, and this version reads format {FORMAT}. Upgrade turnstream."
        )
