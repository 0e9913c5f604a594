"""A memory as one tool call sees it. Each change is logged at once in the memory's log, and not with the result.

No update is lost: a change is refused if the file is no longer the one that the call first looked at.

A call may run again after a crash. Each change has a `requestId` made of the call, the path, and the number of the
call's earlier changes to it. A call whose next change is logged already is shown the file as it was just before that,
and the change is then not made again. So a tool that adds a line, or counts, does so once.

Those ids are erased with the memory. So the session's log has a note before each change, of the memory that it goes to.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from hashlib import sha256

from turnstream.engine.commands import decisions, memories
from turnstream.engine.file_map import NO_FILES, Content, FileMap
from turnstream.engine.fold import fingerprint
from turnstream.engine.run import files, memory
from turnstream.engine.state import Call, MemoryChange
from turnstream.engine.step import Step
from turnstream.folders.chunks import damaged, joined
from turnstream.folders.folder import Folder
from turnstream.protocol import commands as cmd
from turnstream.protocol.errors import CommandError
from turnstream.protocol.files import ABSENT, MEMORY, FileInfo, changed_meanwhile, check_unchanged, no_such_file
from turnstream.protocol.limits import MAX_MEMORY_BYTES
from turnstream.store.files.blob_writer import BlobWriter
from turnstream.store.files.memory_looks import MemoryLooks
from turnstream.store.lifecycle.memories import find_memory, open_memory
from turnstream.store.lifecycle.parts import StoreParts
from turnstream.store.log.session_log import SessionLog


def version_of(files: FileMap, path: str) -> str:
    """The name of the file's blob. It changes with the bytes, but unlike their hash it tells nothing of them."""
    content = files.contents.get(files.hash_of(path))
    return content.blob if content else ABSENT


class MemoryFolder(Folder):
    """`check_running` raises once the call is over, and `commit` writes for it to its session's log.

    With `known`, a file may be replaced only if it has the version that is given there, or one that the call
    has read or written.
    """

    def __init__(
        self,
        store: StoreParts,
        name: str,
        session: SessionLog,
        call: Call,
        check_running: Callable[[], None],
        commit: Callable[[Callable[[Step], None]], Awaitable[None]],
        known: Mapping[str, str] | None = None,
    ) -> None:
        self._store, self._name, self._call, self._check_running = store, name, call, check_running
        self._commit_to_session = commit
        self._sent_before = {(change.path, change.number): change for change in call.memory_changes}
        self._conflicts = Counter[tuple[str, int]]()
        self._session, self._tenant = session, session.state.tenant
        self._known = None if known is None else dict(known)
        self._log: SessionLog | None = None
        self._lock = asyncio.Lock()
        self._changes = Counter[str]()
        self._first_seen: dict[str, str] = {}
        self._contents: dict[str, tuple[str, Content]] = {}  # Of the versions that were found, by hash.
        self.found: dict[str, str] = {}
        """The version that each path had when the call first asked for it."""
        self.left: dict[str, str] = {}
        """The version that the call's last change left at each path."""
        self.looks: MemoryLooks | None = None
        """A durable tool's."""

    async def find(self, path: str) -> FileInfo | None:
        shown = await self._files_for(path)
        self._first_seen.setdefault(path, shown.hash_of(path))
        self.found.setdefault(path, version_of(shown, path))
        return self._handed_out(shown, path)

    async def list(self, prefix: str) -> list[FileInfo]:
        if then := await self._seen_before():
            return [file for one in then.listed(prefix) if (file := self._handed_out(then, one.path))]
        now = self._log.state.files if self._log else NO_FILES
        shown = [(await self._before_next_change(file.path) or now, file.path) for file in now.listed(prefix)]
        return [file for files_then, path in shown if (file := self._handed_out(files_then, path))]

    def read(self, file: FileInfo, offset: int = 0, length: int | None = None) -> AsyncIterator[bytes]:
        self._first_seen.setdefault(file.path, file.hash)
        if file.hash not in self._contents:
            raise damaged(MEMORY + file.path)
        memory_id, content = self._contents[file.hash]
        self._know(file.path, content.blob)
        return self._store.contents.read(memory_id, content.blob, content.size, offset, length)

    async def write(
        self, path: str, chunks: AsyncIterable[bytes], mime_type: str, if_hash: str | None = None
    ) -> FileInfo:
        async with self._attempt(path):
            self._check_running()
            guard = await self._store.guards.of(self._session.state)  # The writer's own hooks.
            await guard.check_path(path)
            if await self._was_made_and_erased(path):
                data = await joined(_within_limit(chunks))
                return FileInfo(path=path, hash=sha256(data).hexdigest(), size=len(data), mime_type=mime_type, seq=0)
            log = self._log or await self._opened()
            command = cmd.WriteFile(
                path=path, mime_type=mime_type, actor=self._session.session_id, request_id=self._request_id(path)
            )
            blobs, content = BlobWriter(self._store, log), None
            with self._store.bus.continuity.unbroken():  # A restore would take the blob away.
                if command.request_id not in log.state.requests:
                    self._check(log.state.files, command, if_hash)
                    content = await blobs.write_guarded(guard.file(_within_limit(chunks)))
                step, after = await self._commit(log, command, if_hash, content)
            await blobs.settle(step.state)
            file = self._handed_out(after, path)
            assert file
            return file

    async def delete(self, path: str, if_hash: str | None = None) -> None:
        async with self._attempt(path):
            if await self._was_made_and_erased(path):
                return
            if not (log := self._log):
                raise no_such_file(MEMORY + path)
            command = cmd.DeleteFile(path=path, actor=self._session.session_id, request_id=self._request_id(path))
            await self._commit(log, command, if_hash)

    @asynccontextmanager
    async def _attempt(self, path: str) -> AsyncIterator[None]:
        """A durable tool that met a conflict and tried again must meet it again, or it would take another course."""
        async with self._lock:
            key = path, self._changes[path]
            try:
                if self.looks and (sent := self._sent_before.get(key)) and self._conflicts[key] < sent.conflicts:
                    raise changed_meanwhile(MEMORY + path)
                yield
            except CommandError as error:
                self._conflicts[key] += error.code == "conflict"
                raise

    async def _was_made_and_erased(self, path: str) -> bool:
        """Whether to leave out the next change. The `requestId` that would show it as a repeat was erased with it."""
        log = await self._current()
        is_known = log and self._request_id(path) in log.state.requests
        sent = self._sent_before.get((path, self._changes[path]))
        if is_known or not sent or (log and log.session_id == sent.memory_id):
            return False
        self._changes[path] += 1
        return True

    async def _commit(
        self,
        log: SessionLog,
        command: cmd.WriteFile | cmd.DeleteFile,
        if_hash: str | None,
        content: Content | None = None,
    ) -> tuple[Step, FileMap]:
        """Returns the step, and the files as the change left them."""

        def decide(step: Step) -> tuple[int, Step]:
            self._check_running()
            if command.request_id not in step.state.requests:
                if isinstance(command, cmd.WriteFile) and not content:
                    raise CommandError("unavailable", "A restore has taken the memory back. Write the file again.")
                self._check(step.state.files, command, if_hash)
            return decisions.decide(step, command, decisions.Facts(content=content))["seq"], step

        if command.request_id not in log.state.requests:
            key = command.path, self._changes[command.path]
            change = MemoryChange(*key, log.session_id, self._conflicts[key])
            await self._commit_to_session(lambda step: memory.note_changing(step, self._call.id, change))
        seq, step = await log.commit(decide)
        after, path = (step.state if step.state.seq == seq else await log.state_at(seq)).files, command.path
        self._changes[path] += 1
        if self.looks:
            self.looks.note_change(log.session_id, seq)
        self._first_seen[path], self.left[path] = after.hash_of(path), version_of(after, path)
        self._know(path, self.left[path])
        return step, after

    def _know(self, path: str, version: str) -> None:
        if self._known is not None:
            self._known[path] = version

    def _check(self, now: FileMap, command: cmd.WriteFile | cmd.DeleteFile, if_hash: str | None) -> None:
        """The engine would refuse most of this too, but would name the path without its mount point."""
        path, file, replaces = command.path, now.get(command.path), isinstance(command, cmd.WriteFile)
        check_unchanged(MEMORY + path, file, self._first_seen.get(path) if if_hash is None else if_hash)
        if replaces:
            files.check_write(now, path, 0)
        elif not file:
            raise no_such_file(MEMORY + path)
        if self._known is None or not (replaces or path in self._known):
            return
        if self._known.get(path, ABSENT) != version_of(now, path):
            raise CommandError(
                "conflict",
                f"Nothing was changed: you have not seen {MEMORY}{path} as it is now. Another conversation may have "
                "changed it. Read it, and then repeat your change so that it keeps what is there.",
            )

    def _request_id(self, path: str) -> str:
        return f"call-{fingerprint([self._call.idempotency_key, path, self._changes[path]])}"

    async def _current(self) -> SessionLog | None:
        """The memory's log is looked up each time, since the memory may be erased and begun afresh during the call."""
        self._log = await find_memory(self._store, self._name, self._tenant)
        return self._log

    async def _opened(self) -> SessionLog:
        opened = await open_memory(self._store, self._name, self._tenant)
        self._log = await self._store.logs.cached(opened.session_id)
        return self._log

    async def _files_for(self, path: str) -> FileMap:
        if then := await self._seen_before():
            return then
        now = self._log.state.files if self._log else NO_FILES
        return await self._before_next_change(path) or now

    async def _seen_before(self) -> FileMap | None:
        """Look at the memory. Returns its files if an earlier execution has settled what this look is to show."""
        if self.looks:
            return await self.looks.take(self._current)
        await self._current()
        return None

    async def _before_next_change(self, path: str) -> FileMap | None:
        """The files just before the call's next change to this path, if an earlier execution has made it."""
        if (log := self._log) and (made := log.state.requests.get(self._request_id(path))):
            return (await log.state_at(made.reply["seq"] - 1)).files
        return None

    def _handed_out(self, of: FileMap, path: str) -> FileInfo | None:
        if not (self._log and (file := of.get(path))):
            return None
        if content := of.contents.get(file.hash):
            self._contents[file.hash] = self._log.session_id, content
        return FileInfo(path=path, hash=file.hash, size=file.size, mime_type=file.mime_type, seq=0)


async def _within_limit(chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    size_bytes = 0
    async for chunk in chunks:
        if (size_bytes := size_bytes + len(chunk)) > MAX_MEMORY_BYTES:
            raise memories.memory_full()
        yield chunk
