"""What the model's file tools are given for one call."""

from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from turnstream.engine.prompt.tokens import CHARS_PER_TOKEN, weight
from turnstream.folders.folder import Folder, Mounts
from turnstream.protocol.errors import CommandError
from turnstream.protocol.files import RESULTS, SKILLS, FileInfo, clean_prefix, is_within, no_such_file
from turnstream.protocol.messages import Content

MAX_PAGE_CHARS = 16_000
_MIN_PAGE_CHARS = 500
_NOTICE_CHARS = 600


@dataclass(frozen=True)
class FileAccess:
    """`result_tokens` and `images` say what the run's model takes. `screen` shows the hooks what a user has written."""

    folder: Mounts
    result_tokens: int
    images: bool
    screen: Callable[[list[Content]], Awaitable[list[Content]]]

    @property
    def page_chars(self) -> int:
        """A longer page would lose its middle on the way to a model with a small window."""
        return max(_MIN_PAGE_CHARS, min(MAX_PAGE_CHARS, self.result_tokens * CHARS_PER_TOKEN - _NOTICE_CHARS))

    def fitting(self, lines: list[str]) -> list[str]:
        """The first lines that make a page. There is always at least one."""
        room = self.page_chars
        for count, line in enumerate(lines):
            if (room := room - weight(line) - 1) < 0:
                return lines[: count or 1]
        return lines


@runtime_checkable
class HasFileAccess(Protocol):
    def _file_access(self) -> FileAccess: ...


def needs_screening(path: str) -> bool:
    """Whether the file may hold a user's words that the hooks have not seen. A tool may copy an upload anywhere."""
    return not (is_within(path, SKILLS) or is_within(path, RESULTS))


class WatchedMounts(Mounts):
    """For a tool or a script, whose result may repeat whatever it has read, be that a file or only its name."""

    needs_screening = False

    async def list(self, prefix: str) -> list[FileInfo]:
        files = await super().list(prefix)
        self.needs_screening |= any(needs_screening(file.path) for file in files)
        return files

    def read(self, file: FileInfo, offset: int = 0, length: int | None = None) -> AsyncIterator[bytes]:
        self.needs_screening |= needs_screening(file.path)
        return super().read(file, offset, length)


async def files_at(folder: Folder, path: str) -> list[FileInfo]:
    """The file with this path, or else all that the folder with this path holds."""
    path = clean_prefix(path).rstrip("/")
    return [file] if path and (file := await folder.find(path)) else await folder.list(f"{path}/")


async def file_at(folder: Folder, path: str) -> FileInfo:
    path = clean_prefix(path).rstrip("/")
    if path and (file := await folder.find(path)):
        return file
    if not path or await folder.list(f"{path}/"):
        raise CommandError("invalid_request", f"{path or '/'} is a folder. List it, and give the path of a file.")
    raise no_such_file(path)
