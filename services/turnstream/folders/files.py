"""What users call as `session.files` and `ctx.files`, over any folder."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from pathlib import Path
from typing import IO, Protocol, TypeVar

from turnstream.folders.checkout import checked_out
from turnstream.folders.chunks import checked, chunks_of, joined
from turnstream.folders.folder import Folder, mime_type_for
from turnstream.protocol.files import FileData, FileInfo, Files, check_size, clean_path, clean_prefix

T = TypeVar("T")


class FolderFiles(Files):
    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    async def read(self, path: str, *, seq: int | None = None) -> bytes:
        file = await (folder := self._at(seq)).get(clean_path(path))
        return await joined(checked(folder.read(file), file.hash, file.path))

    async def read_into(self, path: str, output: IO[bytes], *, seq: int | None = None) -> FileInfo:
        file = await (folder := self._at(seq)).get(clean_path(path))
        async for chunk in checked(folder.read(file), file.hash, file.path):
            await asyncio.to_thread(output.write, chunk)
        return file

    async def write(
        self, path: str, data: FileData, *, mime_type: str | None = None, if_hash: str | None = None
    ) -> FileInfo:
        path = clean_path(path)
        if isinstance(data, bytes | str):
            check_size(len(data))
        return await self._folder.write(path, chunks_of(data), mime_type_for(path, mime_type), if_hash)

    async def list(self, prefix: str = "/", *, seq: int | None = None) -> list[FileInfo]:
        return await self._at(seq).list(clean_prefix(prefix))

    async def delete(self, path: str, *, if_hash: str | None = None) -> None:
        await self._folder.delete(clean_path(path), if_hash)

    def checkout(self, *folders: str) -> AbstractAsyncContextManager[Path]:
        return checked_out(self._folder, [clean_prefix(f"{folder}/") for folder in folders or ["/"]])

    def _at(self, seq: int | None) -> Folder:
        return self._folder if seq is None else self._folder.at(seq)


class _Wait(Protocol):
    def __call__(self, use: Callable[[Files], Awaitable[T]], /) -> T: ...


class SyncFiles:
    """`Files` without `await`."""

    def __init__(self, wait: _Wait) -> None:
        self._wait = wait

    def read(self, path: str, *, seq: int | None = None) -> bytes:
        return self._wait(lambda files: files.read(path, seq=seq))

    def read_into(self, path: str, output: IO[bytes], *, seq: int | None = None) -> FileInfo:
        return self._wait(lambda files: files.read_into(path, output, seq=seq))

    def write(
        self, path: str, data: bytes | str | IO[bytes], *, mime_type: str | None = None, if_hash: str | None = None
    ) -> FileInfo:
        return self._wait(lambda files: files.write(path, data, mime_type=mime_type, if_hash=if_hash))

    def list(self, prefix: str = "/", *, seq: int | None = None) -> list[FileInfo]:
        return self._wait(lambda files: files.list(prefix, seq=seq))

    def delete(self, path: str, *, if_hash: str | None = None) -> None:
        self._wait(lambda files: files.delete(path, if_hash=if_hash))

    @contextmanager
    def checkout(self, *folders: str) -> Iterator[Path]:
        async def enter(files: Files) -> tuple[AbstractAsyncContextManager[Path], Path]:
            block = files.checkout(*folders)
            return block, await block.__aenter__()

        block, root = self._wait(enter)
        try:
            yield root
        except BaseException as error:
            failure = type(error), error, error.__traceback__
            self._wait(lambda _: block.__aexit__(*failure))
            raise
        self._wait(lambda _: block.__aexit__(None, None, None))
