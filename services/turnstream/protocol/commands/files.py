"""The commands that read and change a session's files."""

from typing import Annotated

from msgspec import Meta

from turnstream.protocol.commands.base import Allow, Command, Label, PageSize, Seq, Token, Write, command
from turnstream.protocol.limits import MAX_PAGE
from turnstream.protocol.replies import Done, FileContent, FilePage, PieceStored, Written

FilePath = Annotated[str, Meta(pattern="^/")]


@command("write_file", Written, tokens=Allow("path data mimeType ifHash actor"))
class WriteFile(Write, frozen=True, kw_only=True):
    """Write a file. Give its `data`, or the `upload` that `put_piece` made and the `size` of all its pieces.

    With `ifHash`, the file must have that hash. An empty one means that it must not exist.
    """

    path: FilePath
    data: bytes | None = None
    upload: Token | None = None
    size: Seq | None = None
    mime_type: str | None = None
    if_hash: str | None = None
    actor: Label | None = None


@command("put_piece", PieceStored)
class PutPiece(Command, frozen=True, kw_only=True):
    """Upload a piece of a large file. Later pieces give the first reply's `upload`, and may come in any order.

    Every piece but the last must be as long as the first.
    """

    data: bytes
    upload: Token | None = None
    index: Seq = 0


@command("read_file", FileContent, read_only=True, tokens=Allow("path seq offset length", by_default=True))
class ReadFile(Command, frozen=True, kw_only=True):
    """A file as it is, or as it was at `seq`. To read on in the same version, give the reply's `seq`."""

    path: FilePath
    seq: Seq | None = None
    offset: Seq = 0
    length: Seq | None = None


@command("list_files", FilePage, read_only=True, tokens=Allow("prefix seq cursor limit", by_default=True))
class ListFiles(Command, frozen=True, kw_only=True):
    """A page of the files whose paths begin with `prefix`, as they are, or as they were at `seq`."""

    prefix: str = "/"
    seq: Seq | None = None
    cursor: str | None = None
    limit: PageSize = MAX_PAGE


@command("delete_file", Done, tokens=Allow("path ifHash actor"))
class DeleteFile(Write, frozen=True, kw_only=True):
    """Delete a file. With `ifHash`, it must have that hash."""

    path: FilePath
    if_hash: str | None = None
    actor: Label | None = None
