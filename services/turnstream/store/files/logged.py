"""The files that a log holds."""

from collections.abc import AsyncIterator

from turnstream.engine.file_map import FileMap
from turnstream.folders.chunks import damaged
from turnstream.folders.folder import Folder
from turnstream.protocol.files import FileInfo
from turnstream.store.tables.contents import Contents


class LoggedFolder(Folder):
    """A session's files at one point of its log, to read."""

    def __init__(self, contents: Contents, session_id: str, files: FileMap) -> None:
        self._contents, self._session_id, self._files = contents, session_id, files

    async def find(self, path: str) -> FileInfo | None:
        return self._files.get(path)

    async def list(self, prefix: str) -> list[FileInfo]:
        return self._files.listed(prefix)

    def read(self, file: FileInfo, offset: int = 0, length: int | None = None) -> AsyncIterator[bytes]:
        if not (content := self._files.contents.get(file.hash)):
            raise damaged(file.path)
        return self._contents.read(self._session_id, content.blob, content.size, offset, length)
