"""The files as one tool call sees them: those of the log, and over them its own changes, which nobody else sees yet.

The call remembers the hash that each path had when it first looked at it. If a path that it changes has another when
the call ends, the engine logs none of its changes, so no update is lost.

A nested call sees its caller's changes. Its own are logged with its own result, since it does not run again after a
crash. They then take the place of the caller's changes to the same paths.

A durable tool must read the same each time it runs. So it is shown the files as they were when its call began, with its
own changes and those of its nested calls.
"""

from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Mapping

from turnstream.engine.file_map import Content, FileChange, FileMap
from turnstream.engine.run import files
from turnstream.folders.chunks import damaged
from turnstream.folders.folder import Folder
from turnstream.protocol.errors import CommandError
from turnstream.protocol.files import FileInfo, check_unchanged
from turnstream.protocol.limits import MAX_WORKSPACE_BYTES
from turnstream.store.files.blob_writer import BlobWriter
from turnstream.store.lifecycle.parts import StoreParts
from turnstream.store.log.session_log import SessionLog

MAX_WRITTEN_BYTES = 2 * MAX_WORKSPACE_BYTES
"""What one call may write, with the versions that it replaces itself."""


class PendingFolder(Folder):
    """`check_running` raises once the call is over."""

    def __init__(
        self,
        store: StoreParts,
        log: SessionLog,
        holder: str,
        check_running: Callable[[], None],
        caller: "PendingFolder | None" = None,
    ) -> None:
        self._store, self._log, self._check_running, self._caller = store, log, check_running, caller
        self.blobs = BlobWriter(store, log, holder)
        self._changed: dict[str, FileInfo | None] = {}
        self._first_seen: dict[str, str] = {}
        self._written_bytes = 0
        self._base: FileMap | None = None
        self._view = log.state.files
        self._pinned: FileMap | None = None
        self.flush: Callable[[], Awaitable[None]] | None = None
        """Writes what the tool holds back, before one of its nested calls looks at files."""

    @property
    def changes(self) -> files.Changes:
        used = {file.hash for file in self._changed.values() if file}
        return files.Changes(
            tuple(FileChange(path, self._first_seen[path], file) for path, file in self._changed.items()),
            tuple(content for content in self.blobs.written.values() if content.hash in used),
        )

    def pin(self, logged: FileMap) -> None:
        self._pinned = logged

    def take_logged(self, changed: Mapping[str, FileInfo | None]) -> None:
        """A nested call has logged these changes."""
        for path, file in changed.items():
            self._pinned = self._pinned and self._pinned.with_file(path, file)
            self._changed.pop(path, None)
            self._first_seen.pop(path, None)
            self._base = None

    async def find(self, path: str) -> FileInfo | None:
        await self._flush_callers()
        self._see(path)
        return self._files().get(path)

    async def list(self, prefix: str) -> list[FileInfo]:
        await self._flush_callers()
        return self._files().listed(prefix)

    def read(self, file: FileInfo, offset: int = 0, length: int | None = None) -> AsyncIterator[bytes]:
        if file.seq:  # It may be from a listing, and older than what the log has now.
            self._first_seen.setdefault(file.path, file.hash)
        self._see(file.path)
        if not (content := self._content(file.hash)):
            raise damaged(file.path)
        return self._store.contents.read(self._log.session_id, content.blob, content.size, offset, length)

    async def write(
        self, path: str, chunks: AsyncIterable[bytes], mime_type: str, if_hash: str | None = None
    ) -> FileInfo:
        await self._flush_callers()
        self._prepare(path, if_hash)
        files.check_write(self._files(), path, 0)
        await self.blobs.check_path(path)
        content = await self.blobs.write(self._counted(chunks))
        self._prepare(path, if_hash)
        files.check_write(self._files(), path, content.size)
        file = FileInfo(path=path, hash=content.hash, size=content.size, mime_type=mime_type, seq=0)
        self._change(path, file)
        return file

    async def delete(self, path: str, if_hash: str | None = None) -> None:
        await self._flush_callers()
        self._prepare(path, if_hash)
        files.check_delete(self._files(), path)
        self._change(path, None)

    async def _flush_callers(self) -> None:
        if caller := self._caller:
            await (caller.flush or caller._flush_callers)()

    @property
    def _logged(self) -> FileMap:
        return self._pinned or self._log.state.files

    def _prepare(self, path: str, if_hash: str | None) -> None:
        """Refuse at once a change that the commit would refuse."""
        self._check_running()
        check_unchanged(path, self._files().get(path), if_hash)
        if if_hash is not None and path not in self._changed:  # The tool has said itself which version it knows.
            self._first_seen.pop(path, None)
        check_unchanged(path, self._logged.get(path), self._see(path))

    def _see(self, path: str) -> str:
        return self._first_seen.setdefault(path, self._logged_hash(path))

    def _logged_hash(self, path: str) -> str:
        """The hash of the logged version on which this call's own version of the file is based."""
        caller = self._caller
        while caller and path not in caller._changed:
            caller = caller._caller
        return caller._first_seen[path] if caller else self._logged.hash_of(path)

    def _change(self, path: str, file: FileInfo | None) -> None:
        self._view, self._changed[path] = self._files().with_file(path, file), file

    def _files(self) -> FileMap:
        return self._over(self._logged)

    def _over(self, logged: FileMap) -> FileMap:
        if (base := self._caller._over(logged) if self._caller else logged) is not self._base:
            self._base = self._view = base
            for path, file in self._changed.items():
                self._view = self._view.with_file(path, file)
        return self._view

    def _content(self, content_hash: str) -> Content | None:
        return self.blobs.known(content_hash) or (self._caller._content(content_hash) if self._caller else None)

    async def _counted(self, chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
        async for chunk in chunks:
            self._check_running()
            self._written_bytes += len(chunk)
            if self._written_bytes > MAX_WRITTEN_BYTES:
                raise CommandError("too_large", f"One call may write {MAX_WRITTEN_BYTES:,} bytes. Write less.")
            yield chunk
