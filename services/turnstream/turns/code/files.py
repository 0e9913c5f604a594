"""A script's `open`, `pathlib` and `os`, over the session's files. No path ever reaches the host's file system."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import Any

from pydantic_monty import MontyFileHandle, ScanEntry, StatResult

from turnstream.agents.documents.readable import readable
from turnstream.folders.files import FolderFiles
from turnstream.folders.folder import Folder
from turnstream.protocol.errors import CommandError
from turnstream.protocol.files import MEMORY, OUTPUTS, UPLOADS, clean_path, folders_of, is_within

MAX_BYTES = 64_000_000
"""Of one file that a script reads or writes, and of all that it is appending to."""

_MAX_APPENDED = 100
_ERRORS: dict[str, type[OSError]] = {"not_found": FileNotFoundError, "forbidden": PermissionError}


class ScriptFiles:
    """Appends are held back, since a script may add a line at a time, and each write stores the whole file.

    A write to a memory takes effect at once, and a replay knows it by its number. So what is held back for a memory is
    written only at points that every execution passes, and opening a file there does not empty it yet.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder, self._files = folder, FolderFiles(folder)
        self._appended: dict[str, bytearray] = {}
        self._for_memory: dict[str, bytearray] = {}
        self._made = {"/", UPLOADS, OUTPUTS}  # A folder exists only through its files, but a script expects more.
        self._lock = asyncio.Lock()
        self.guesses: dict[str, str] = {}
        """By path, the note on each text file whose encoding had to be guessed."""

    async def flush(self) -> None:
        """The session's own files."""
        async with self._lock:
            await self._flush(self._appended)

    async def flush_memory(self, *, is_last: bool) -> None:
        """Raises OSError. Until the end, a file that is open and still empty keeps what it had."""
        async with self._lock:
            with _as_os_errors():
                for path in [path for path, data in self._for_memory.items() if data or is_last]:
                    await self._write(path, bytes(self._for_memory.pop(path)))

    async def forget(self, paths: Iterable[str]) -> None:
        """A nested call has changed these."""
        async with self._lock:
            for path in paths:
                self._appended.pop(path, None)

    async def perform(self, operation: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """Raises OSError."""
        async with self._lock:
            with _as_os_errors():
                return await self._perform(operation, _path(args[0]), args[1:], options)

    async def _perform(self, operation: str, path: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        match operation.removeprefix("Path."):
            case "open":
                handle = MontyFileHandle(path, args[0])
                if handle.mode[0] == "r":
                    await self._size(path)
                elif handle.mode[0] == "w" and is_within(path, MEMORY) and await self._is_file(path):
                    self._for_memory[path] = bytearray()
                elif handle.mode[0] == "w" or not await self._folder.find(path):
                    await self._write(path, b"")
                return handle
            case "read_bytes":
                return await self._read(path)
            case "read_text":
                found = await readable(data := await self._read(path))
                if found.mime_type == "application/pdf":
                    raise OSError(f"{path} is a PDF, which a script cannot read as text.")
                if found.mime_type == "text/plain" and found.extracted and found.extracted.note:
                    self.guesses[path] = found.extracted.note
                return found.extracted.text if found.extracted else data.decode("utf-8-sig")
            case "write_text" | "write_bytes":
                await self._write(path, _bytes(args[0]))
                return len(args[0])
            case "append_text" | "append_bytes":
                await self._append(path, _bytes(args[0]))
                return len(args[0])
            case "rename":
                if (target := _path(args[0])) != path:
                    await self._write(target, await self._read(path))
                    await self._delete(path)
            case "unlink":
                await self._delete(path)
            case "mkdir":
                self._made |= {path, *folders_of(path)}
            case "rmdir":
                if await self._below(path):
                    raise OSError(f"{path} is not empty.")
                self._made.discard(path)
            case "exists":
                return await self._is_file(path) or await self._is_folder(path)
            case "is_file":
                return await self._is_file(path)
            case "is_dir":
                return await self._is_folder(path)
            case "is_symlink":
                return False
            case "resolve" | "absolute":
                return path
            case "stat":
                if await self._is_folder(path):
                    return StatResult.dir_stat(mtime=0)
                return StatResult.file_stat(await self._size(path), mtime=0)
            case "iterdir":
                return [PurePosixPath(path, entry.path) for entry in (await self._scan(path, 1))[1:]]
            case "scan":
                return await self._scan(path, options.get("max_depth"))
            case _:
                raise OSError(f"{operation} is not supported. Write the whole file, or append to it.")
        return None

    async def _is_file(self, path: str) -> bool:
        return path != "/" and bool(await self._folder.find(path))

    async def _is_folder(self, path: str) -> bool:
        return path in self._made or bool(await self._below(path))

    async def _below(self, path: str) -> list[str]:
        prefix = f"{path.rstrip('/')}/"
        return [file.path.removeprefix(prefix) for file in await self._folder.list(prefix)]

    async def _scan(self, path: str, max_depth: int | None) -> list[ScanEntry]:
        if not await self._is_folder(path):
            raise FileNotFoundError(f"There is no folder {path}.")
        is_file: dict[str, bool] = {}
        for parts in (name.split("/") for name in await self._below(path)):
            is_file |= {"/".join(parts[: at + 1]): at + 1 == len(parts) for at in range(len(parts[:max_depth]))}
        return [ScanEntry(name, not file, file, False) for name, file in [("", False), *is_file.items()]]

    def _held(self, path: str) -> dict[str, bytearray]:
        return self._for_memory if is_within(path, MEMORY) else self._appended

    async def _size(self, path: str) -> int:
        return len(held[path]) if path in (held := self._held(path)) else (await self._folder.get(path)).size

    async def _read(self, path: str) -> bytes:
        _check_size(path, await self._size(path))
        return bytes(held[path]) if path in (held := self._held(path)) else await self._files.read(path)

    async def _write(self, path: str, data: bytes) -> None:
        _check_size(path, len(data))
        await self._files.write(path, data)
        self._held(path).pop(path, None)

    async def _delete(self, path: str) -> None:
        await self._files.delete(path)
        self._held(path).pop(path, None)

    async def _append(self, path: str, data: bytes) -> None:
        if path not in (held := self._held(path)):
            if len(held) >= _MAX_APPENDED:
                await self._flush(held)
            before = await self._read(path) if await self._is_file(path) else b""
            await self._write(path, before)  # So that a path which cannot be written fails on this line.
            held[path] = bytearray(before)
        _check_size(path, len(held[path]) + len(data))
        held[path] += data
        if sum(map(len, held.values())) > MAX_BYTES:
            await self._flush(held)

    async def _flush(self, held: dict[str, bytearray]) -> None:
        for path, data in list(held.items()):
            await self._write(path, bytes(data))


@contextmanager
def _as_os_errors() -> Iterator[None]:
    try:
        yield
    except CommandError as error:
        if error.code == "unavailable":
            raise  # A script that caught this would go another way than its replay.
        raise _ERRORS.get(error.code, OSError)(error.message) from None


def _path(given: object) -> str:
    path = given.path if isinstance(given, MontyFileHandle) else str(given)
    return path if path == "/" else clean_path(path)


def _bytes(data: str | bytes) -> bytes:
    return data.encode() if isinstance(data, str) else data


def _check_size(path: str, size: int) -> None:
    if size > MAX_BYTES:
        raise OSError(f"{path} has {size:,} bytes, and a script's files may have {MAX_BYTES:,}.")
