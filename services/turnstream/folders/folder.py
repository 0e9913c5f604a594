"""The interface of a folder, and the table of mounts."""

import mimetypes
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, AsyncIterator, Mapping
from functools import cache
from pathlib import PurePosixPath

from msgspec.structs import replace

from turnstream.protocol.errors import CommandError
from turnstream.protocol.files import MEMORY, MIME_TYPE, MOUNT_POINTS, FileInfo, is_within, no_such_file

_OFFICE = "application/vnd.openxmlformats-officedocument"
_NEWER_TYPES = {
    ".md": "text/markdown",
    ".webp": "image/webp",
    ".docx": f"{_OFFICE}.wordprocessingml.document",
    ".xlsx": f"{_OFFICE}.spreadsheetml.sheet",
    ".pptx": f"{_OFFICE}.presentationml.presentation",
}


class Folder(ABC):
    """Files by path. Paths are clean already, and begin with `/` at the folder's own root, wherever it is mounted.

    A folder that can be written to overrides `write` and `delete`.
    """

    @abstractmethod
    async def find(self, path: str) -> FileInfo | None: ...

    @abstractmethod
    async def list(self, prefix: str) -> list[FileInfo]:
        """The files whose paths begin with this text, in order."""

    @abstractmethod
    def read(self, file: FileInfo, offset: int = 0, length: int | None = None) -> AsyncIterator[bytes]:
        """A range of the version that `find` or `list` gave, even if the file has changed since."""

    async def write(
        self, path: str, chunks: AsyncIterable[bytes], mime_type: str, if_hash: str | None = None
    ) -> FileInfo:
        """With `if_hash`, it is a `conflict` unless the file has that hash, or is absent and that is `ABSENT`."""
        raise _read_only()

    async def delete(self, path: str, if_hash: str | None = None) -> None:
        raise _read_only()

    def at(self, seq: int) -> "Folder":
        """The folder as it was at this point of its session."""
        raise CommandError("invalid_request", "These files have no history here. Leave out `seq`.")

    async def get(self, path: str) -> FileInfo:
        if not (file := await self.find(path)):
            raise no_such_file(path)
        return file


class Mounts(Folder):
    """A session's own files, with other folders at their mount points.

    A mounted folder is listed only for a prefix that lies in it, since it may be costly to list.
    """

    def __init__(self, own: Folder, mounted: Mapping[str, Folder]) -> None:
        self.own, self.mounted = own, mounted

    async def find(self, path: str) -> FileInfo | None:
        point, folder = self._holder(path)
        file = await folder.find(path.removeprefix(point)) if path != point else None
        return file and _moved(file, point)

    async def list(self, prefix: str) -> list[FileInfo]:
        point, folder = self._holder(prefix)
        return [_moved(file, point) for file in await folder.list(prefix.removeprefix(point) or "/")]

    def read(self, file: FileInfo, offset: int = 0, length: int | None = None) -> AsyncIterator[bytes]:
        point, folder = self._holder(file.path)
        return folder.read(replace(file, path=file.path.removeprefix(point)), offset, length)

    async def write(
        self, path: str, chunks: AsyncIterable[bytes], mime_type: str, if_hash: str | None = None
    ) -> FileInfo:
        point, folder = self._writable(path)
        return _moved(await folder.write(path.removeprefix(point), chunks, mime_type, if_hash), point)

    async def delete(self, path: str, if_hash: str | None = None) -> None:
        point, folder = self._writable(path)
        await folder.delete(path.removeprefix(point), if_hash)

    def _holder(self, path: str) -> tuple[str, Folder]:
        return next(((at, folder) for at, folder in self.mounted.items() if is_within(path, at)), ("", self.own))

    def _writable(self, path: str) -> tuple[str, Folder]:
        point, folder = self._holder(path)
        if path == point or not point:
            check_own(path)
        return point, folder


def check_own(path: str) -> None:
    """Raise unless one of a session's own files may have this path."""
    if is_within(path, MEMORY):
        raise CommandError(
            "forbidden",
            f"There is no memory at {MEMORY} here. A tool has one if the session's metadata has the key that its "
            "agent's `memory` names. A client reaches one by open_memory.",
        )
    if point := next((point for point in MOUNT_POINTS if is_within(path, point)), None):
        raise CommandError("forbidden", f"The folder {point} cannot be changed here. Choose a path outside it.")


def mime_type_for(path: str, given: str | None = None) -> str:
    if given and not MIME_TYPE.fullmatch(given):
        raise CommandError("invalid_request", f"{given[:80]!r} is not a media type. Give one such as text/csv.")
    return given or _types().get(PurePosixPath(path).suffix.lower(), "application/octet-stream")


@cache
def _types() -> dict[str, str]:
    """Python's own table, and not the system's, so that every machine gives the same answer."""
    return mimetypes.MimeTypes().types_map[True] | _NEWER_TYPES


def _moved(file: FileInfo, point: str) -> FileInfo:
    return replace(file, path=point + file.path) if point else file


def _read_only() -> CommandError:
    return CommandError("forbidden", "This folder is read-only. Write a copy of the file elsewhere.")
