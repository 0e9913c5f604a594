"""The content of a log's files, as an export holds it: after the commits, each blob in pieces, in the log's order."""

from collections.abc import Iterator
from hashlib import sha256

import msgspec

from turnstream.engine.file_map import Content
from turnstream.protocol.errors import TurnstreamError


class BrokenContent(TurnstreamError):
    """A file's bytes are not those whose hash the log has."""


class Piece(msgspec.Struct, frozen=True):
    blob: str
    data: bytes


def piece_line(piece: Piece) -> bytes:
    return msgspec.json.encode(piece) + b"\n"


def pieces_of(content: Content, lines: Iterator[bytes | Piece]) -> Iterator[bytes]:
    """Take this content's pieces from what is left of an export. Raises at the end, unless they have its hash."""
    digest, size = sha256(), 0
    while size < content.size and isinstance(piece := next(lines, None), Piece) and piece.blob == content.blob:
        digest.update(piece.data)
        size += len(piece.data)
        yield piece.data
    if (digest.hexdigest(), size) != (content.hash, content.size):
        raise BrokenContent(
            f"The file whose hash is {content.hash} was edited, cut off or left out. Export the session again."
        )


def check_end(lines: Iterator[bytes | Piece]) -> None:
    if next(lines, None) is not None:
        raise BrokenContent("The export has a line after its last file. Export the session again.")
