"""The files of a session: their paths, what is known of each, and the methods by which Python programs reach them.

A path is any text that people use as a file's name. `clean_path` gives its one spelling, at the point where it comes
in. It never becomes a part of a subject.
"""

import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import IO

from turnstream.protocol.errors import CommandError
from turnstream.protocol.limits import MAX_FILE_BYTES, MAX_FILE_NAME_BYTES, MAX_PATH_BYTES
from turnstream.protocol.wire import Wire

UPLOADS, OUTPUTS = "/uploads", "/outputs"
CUSTOMERS_FOLDERS = (f"{OUTPUTS}/", f"{UPLOADS}/")
"""How the paths begin that a customer's token reaches, in the order of a listing."""
RESULTS, HISTORY, SKILLS, MEMORY = "/results", "/history", "/skills", "/memory"
MOUNT_POINTS = (RESULTS, HISTORY, SKILLS, MEMORY)
"""The folders that show something else than the session's own files. None of those may lie in them."""

CHANGING_FILE_TOOLS = ("write_file", "edit_file", "delete_file")
FILE_TOOLS = ("list_files", "read_file", "search_files", *CHANGING_FILE_TOOLS)
"""What the model of an agent with a workspace is offered."""

ABSENT = ""
"""As `ifHash`: the file must not exist yet."""
CONTENT_REF = "file-"
"""`get_blob` reads a file's content by this and the name of its blob, which only the log's commits tell."""
MIME_TYPE = re.compile(r"[\w.+-]{1,127}/[\w.+-]{1,127}(;[ -~]{1,127})?", re.ASCII)

NOT_IN_A_NAME = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


class FileInfo(Wire, frozen=True, kw_only=True):
    """One version of a file. `hash` is the SHA-256 of its bytes, and `seq` is that of the event that wrote it.

    `seq` is 0 for a file that is in no event of this session.
    """

    path: str
    hash: str
    size: int
    mime_type: str
    seq: int


FileData = bytes | str | IO[bytes] | AsyncIterable[bytes]


class Files(ABC):
    """A session's files. A refusal raises `CommandError`. With `seq`, a method shows the files as they were then."""

    @abstractmethod
    async def read(self, path: str, *, seq: int | None = None) -> bytes:
        """The whole file."""

    @abstractmethod
    async def read_into(self, path: str, output: IO[bytes], *, seq: int | None = None) -> FileInfo:
        """Copy the file to an open binary file, with little of it in memory at once."""

    @abstractmethod
    async def write(
        self, path: str, data: FileData, *, mime_type: str | None = None, if_hash: str | None = None
    ) -> FileInfo:
        """Write bytes, text (as UTF-8), an open binary file or a stream of chunks.

        With `if_hash`, it is a `conflict` unless the file has that hash. "" means that it must not exist.
        """

    @abstractmethod
    async def list(self, prefix: str = "/", *, seq: int | None = None) -> list[FileInfo]:
        """The files whose paths begin with this text, in order."""

    @abstractmethod
    async def delete(self, path: str, *, if_hash: str | None = None) -> None:
        """Delete the file. Its earlier versions stay in the session's history."""

    @abstractmethod
    def checkout(self, *folders: str) -> AbstractAsyncContextManager[Path]:
        """A real folder that stands for `/`, with the files of these folders, or else all of the session's own.

        When the block ends without an error, what was written or deleted there is taken back in. Links are not.
        """


def clean_path(text: str) -> str:
    """The path in Unicode's composed form, with one `/` before each name."""
    if (path := clean_prefix(text)).endswith("/"):
        raise _bad_path(text, "names a folder. Add the name of a file")
    return path


def clean_prefix(text: str) -> str:
    """As `clean_path`, but it may end in `/`."""
    if len(text) > MAX_PATH_BYTES:
        raise _too_long(text, "is longer", MAX_PATH_BYTES)
    if NOT_IN_A_NAME.search(text):
        raise _bad_path(text, "has a control character, or is not valid Unicode. Rename the file")
    *folders, last = unicodedata.normalize("NFC", text).split("/")
    names = [name for name in folders if name not in ("", ".")] + ["" if last == "." else last]
    if ".." in names:
        raise _bad_path(text, "has `..` in it. Give the path from `/`")
    if any(len(name.encode()) > MAX_FILE_NAME_BYTES for name in names):
        raise _too_long(text, "has a name that is longer", MAX_FILE_NAME_BYTES)
    if len((path := "/" + "/".join(names)).encode()) > MAX_PATH_BYTES:
        raise _too_long(text, "is longer", MAX_PATH_BYTES)
    return path


def is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def folders_of(path: str) -> list[str]:
    """The folders that hold the path, from the outermost on, less the root."""
    return [path[:at] for at in range(1, len(path)) if path[at] == "/"]


def check_size(size_bytes: int) -> None:
    if size_bytes > MAX_FILE_BYTES:
        raise CommandError("too_large", f"A file may have {MAX_FILE_BYTES:,} bytes. Split or compress it.")


def check_unchanged(path: str, found: FileInfo | None, if_hash: str | None) -> None:
    if if_hash is not None and if_hash != (found.hash if found else ABSENT):
        what = "exists already" if if_hash == ABSENT else "has changed" if found else "has been deleted"
        raise changed_meanwhile(path, what)


def changed_meanwhile(path: str, what: str = "has changed") -> CommandError:
    return CommandError("conflict", f"The file {path} {what}. Look at it again, and then repeat your change.")


def no_such_file(path: str) -> CommandError:
    return CommandError("not_found", f"There is no file {path}. List the files to see their paths.")


def no_workspace() -> CommandError:
    return CommandError("forbidden", "The session's agent has no workspace. Set `workspace = true` to give it files.")


def _bad_path(text: str, problem: str) -> CommandError:
    return CommandError("invalid_request", f"The path {text[:200]!r} {problem}.")


def _too_long(text: str, problem: str, limit_bytes: int) -> CommandError:
    return CommandError("too_large", f"The path {text[:80]!r}… {problem} than {limit_bytes:,} bytes. Shorten it.")
