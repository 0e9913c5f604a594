"""The commands that read and change a session's files."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from hashlib import sha256

import msgspec
from cachetools import TTLCache
from msgspec.structs import replace

from turnstream.api.commands import guarding
from turnstream.engine.commands import decisions, memories
from turnstream.engine.file_map import Content, FileMap
from turnstream.engine.run import files
from turnstream.engine.state import State
from turnstream.engine.step import Step
from turnstream.folders.chunks import checked, chunks_of, joined
from turnstream.folders.folder import check_own, mime_type_for
from turnstream.pools import Pool
from turnstream.protocol import commands as cmd
from turnstream.protocol import events as ev
from turnstream.protocol import replies
from turnstream.protocol.errors import CommandError
from turnstream.protocol.files import check_size, clean_path, clean_prefix, no_workspace
from turnstream.protocol.limits import MAX_MEMORY_BYTES, MAX_PAGE, MAX_READ_BYTES
from turnstream.protocol.wire import JsonObject, encode
from turnstream.secrecy import SECRETS
from turnstream.store import Store
from turnstream.store.files.blob_writer import BlobWriter
from turnstream.store.files.collector import UPLOAD_LASTS_MS
from turnstream.store.files.logged import LoggedFolder
from turnstream.store.log.session_log import SessionLog
from turnstream.store.tables.contents import Staged
from turnstream.store.tables.guards import Guard
from turnstream.store.tables.sealing import Seal, with_new_key
from turnstream.store.tables.tenants import check_room

FileCommand = cmd.WriteFile | cmd.PutPiece | cmd.ReadFile | cmd.ListFiles | cmd.DeleteFile

LARGE_AT_ONCE = 8
"""How many requests may hash an upload, or hold more than one message of a file in memory."""
_MIN_PIECE_BYTES = 1_024


class FileCommands:
    def __init__(self, store: Store) -> None:
        self._store, self._contents = store, store.contents
        self._large = Pool("files", LARGE_AT_ONCE)
        # An old version is read in many pieces, and the log should be folded once for all of them.
        self._past: TTLCache[tuple[str, int, int], FileMap] = TTLCache(maxsize=16, ttl=30)

    async def handle(self, session_id: str, command: FileCommand) -> object:
        log = await self._store.logs.current(session_id)
        match command:
            case cmd.ReadFile():
                return await self._read(log, replace(command, path=clean_path(command.path)))
            case cmd.ListFiles():
                return await self._list(log, command)
            case cmd.PutPiece():
                return await self._put_piece(log, command)
            case cmd.DeleteFile():
                deletion = replace(command, path=self._own_path(log.state, command.path))
                deletion = await guarding.as_stored(await self._store.guards.of(log.state), deletion)
                return await log.commit(lambda step: decisions.decide(step, deletion))
        path, guard = self._own_path(log.state, command.path), await self._store.guards.of(log.state)
        await guard.check_path(path)
        command = await guarding.as_stored(guard, command)
        return await self._write(
            log, replace(command, path=path, mime_type=mime_type_for(path, command.mime_type)), guard
        )

    def _own_path(self, state: State, text: str) -> str:
        path = clean_path(text)
        if not state.memory:  # Nothing is mounted in a memory.
            check_own(path)
        return path

    async def _check_writable(self, state: State) -> None:
        decisions.check_open(state)
        if state.memory:
            return
        host = await self._store.catalog.agents.get(state.agent)
        if not (host and host.value.workspace):
            raise no_workspace()

    async def _read(self, log: SessionLog, command: cmd.ReadFile) -> replies.FileContent:
        latest, seq = log.state.files.get(command.path), command.seq
        is_latest = seq is None or (latest and latest.seq <= seq <= log.state.seq)
        folder = LoggedFolder(self._contents, log.session_id, await self._files_at(log, None if is_latest else seq))
        file = await folder.get(command.path)
        length = min(max(0, file.size - command.offset), file.size if command.length is None else command.length)
        if length > MAX_READ_BYTES:
            raise CommandError(
                "too_large",
                f"One reply may have {MAX_READ_BYTES:,} of the file's {file.size:,} bytes. Give `offset` and `length`.",
            )
        chunks = folder.read(file, command.offset, length)
        chunks = checked(chunks, file.hash, file.path) if length == file.size else chunks
        if length <= self._store.bus.max_bytes:
            data = await joined(chunks)
        else:
            async with self._large.turn():
                data = await joined(chunks)
        return replies.FileContent(data=data, mime_type=file.mime_type, hash=file.hash, size=file.size, seq=file.seq)

    async def _list(self, log: SessionLog, command: cmd.ListFiles) -> replies.FilePage:
        """A cursor names the point that the first page was read at, and the last path so far."""
        seq, after = log.state.seq if command.seq is None else command.seq, ""
        if command.cursor:
            digits, _, after = command.cursor.partition(":")
            if not (digits.isascii() and digits.isdigit() and len(digits) <= 16):
                raise CommandError("invalid_request", "The `cursor` is not one that list_files gave. Leave it out.")
            seq = int(digits)
        listed = (await self._files_at(log, seq)).listed(clean_prefix(command.prefix))
        rest, room, count = [file for file in listed if file.path > after], self._store.bus.max_bytes // 2, 0
        while count < min(len(rest), command.limit, MAX_PAGE) and room > 0:
            room, count = room - len(encode(rest[count])), count + 1
        cursor = f"{seq}:{rest[count - 1].path}" if count < len(rest) else None
        return replies.FilePage(files=rest[:count], seq=seq, cursor=cursor)

    async def _files_at(self, log: SessionLog, seq: int | None) -> FileMap:
        if seq is None or seq == log.state.seq:
            return log.state.files
        if not (found := self._past.get(key := (log.session_id, log.chain.epoch, seq))):
            found = self._past[key] = (await log.state_at(seq)).files
        return found

    async def _put_piece(self, log: SessionLog, command: cmd.PutPiece) -> replies.PieceStored:
        if not 0 < len(command.data) <= self._store.bus.max_stored_bytes or (command.index and not command.upload):
            raise CommandError(
                "invalid_request",
                "Send `data` that fits one message; after the first piece, with `upload` and `index`.",
            )
        check_size(command.index * max(len(command.data), _MIN_PIECE_BYTES) + len(command.data))
        if log.state.memory and command.index * len(command.data) > MAX_MEMORY_BYTES:
            raise memories.memory_full()
        check_room((command.index + 1) * len(command.data), await self._store.tenants.room_for_files(log.state))
        if upload := command.upload:
            await self._upload(log, upload)
        else:
            await self._check_writable(log.state)
            guard = await self._store.guards.of(log.state)
            upload = (await self._contents.stage(log.session_id, self._store.clock())).key
            upload = with_new_key(upload) if guard.before_log else upload
        seal = Seal(upload)
        await self._contents.add_piece(log.session_id, seal.name, command.index, seal.close(command.data))
        return replies.PieceStored(upload=upload)

    async def _upload(self, log: SessionLog, name: str) -> Staged:
        staged = await self._contents.staged.get(Seal(name).name or name)
        if not staged or staged.value.session_id != log.session_id or staged.value.holder:
            raise files.upload_expired()
        if self._store.clock() > staged.value.begun_at + UPLOAD_LASTS_MS:
            raise files.upload_expired()
        return staged

    async def _write(self, log: SessionLog, command: cmd.WriteFile, guard: Guard) -> replies.Written:
        if (command.data is None) == (command.upload is None) or (command.upload is None) != (command.size is None):
            raise CommandError("invalid_request", "Give `data`, or else `upload` and `size`.")
        if command.request_id not in log.state.requests:
            try:
                return await self._written(log, await self._write_anew(log, command, guard))
            except CommandError:
                # Another replica may have finished the same request meanwhile, and dropped its upload.
                if command.request_id not in (await log.refresh()).requests:
                    raise
        written = await self._written(log, await log.commit(lambda step: decisions.decide(step, command)))
        if command.data is not None:
            data = await joined(SECRETS.remove_from_file(guard.file(chunks_of(command.data))))
            if sha256(data).hexdigest() != written.hash:
                raise decisions.reused_request_id()
        return written

    async def _write_anew(self, log: SessionLog, command: cmd.WriteFile, guard: Guard) -> JsonObject:
        # These checks only spare the store a blob that the commit would refuse.
        await self._check_writable(log.state)
        decisions.check_head(log.state, command)
        size = command.size or len(command.data or b"")
        files.check_write(log.state.files, command.path, size, command.if_hash)
        memories.check_room(log.state, command.path, size)
        blobs = BlobWriter(self._store, log)
        with self._store.bus.continuity.unbroken():  # A restore would take the blob away.
            if command.upload:
                async with self._large.turn():
                    finish = self._copy_upload if Seal(command.upload) or guard.before_log else self._finish_upload
                    content = await finish(log, blobs, command.upload, command.size or 0)
            else:
                content = await blobs.write(chunks_of(command.data or b""))

            def decide(step: Step) -> tuple[JsonObject, Step]:
                guarding.admit(step, guard)
                return decisions.decide(step, command, decisions.Facts(content=content)), step

            reply, step = await log.commit(decide)
        await blobs.settle(step.state)
        return reply

    async def _copy_upload(self, log: SessionLog, blobs: BlobWriter, upload: str, size: int) -> Content:
        """The pieces have yet to pass `before_log`, so the file gets a blob of its own."""
        blobs.take_over(await self._upload(log, upload))
        seal = Seal(upload)

        async def pieces() -> AsyncIterator[bytes]:
            index, left_bytes = 0, size
            while left_bytes >= 0 and (stored := await self._contents.piece(log.session_id, seal.name, index)):
                yield (piece := seal.open(stored))
                index, left_bytes = index + 1, left_bytes - len(piece)
            if left_bytes:
                raise _incomplete(size)

        return await blobs.write(pieces())

    async def _finish_upload(self, log: SessionLog, blobs: BlobWriter, upload: str, size: int) -> Content:
        """The pieces become the file's blob as they are, unless they hold a secret."""
        blobs.take_over(await self._upload(log, upload))
        check_room(size, await self._store.tenants.room_for_files(log.state))
        as_sent, cleaned = sha256(), sha256()

        async def pieces() -> AsyncIterator[bytes]:
            count = 0
            try:
                async for piece in self._contents.read(log.session_id, upload, size):
                    as_sent.update(piece)
                    count += 1
                    yield piece
            except CommandError as error:
                raise _incomplete(size) if error.code == "failed" else error from None
            # An empty piece marks the end, so that the upload cannot be finished again with another size.
            await self._contents.add_piece(log.session_id, upload, count, b"")
            if await self._contents.piece(log.session_id, upload, count):
                raise _incomplete(size)

        if SECRETS.any_known:
            async for chunk in SECRETS.remove_from_file(pieces()):
                cleaned.update(chunk)
            if cleaned.digest() != as_sent.digest():
                return await blobs.write(self._contents.read(log.session_id, upload, size))
        else:
            async for _ in pieces():
                pass
        return blobs.add(Content(as_sent.hexdigest(), size, upload))

    async def _written(self, log: SessionLog, reply: JsonObject) -> replies.Written:
        """The log remembers only the `seq` of this reply, so that few records hold a file's hash."""
        async with aclosing(log.chain.events_after(reply["seq"] - 1, log.length)) as events:
            event = msgspec.json.decode((await anext(events))[1].data, type=ev.FileWritten)
        return replies.Written(seq=event.seq, hash=event.hash, size=event.size)


def _incomplete(size: int) -> CommandError:
    return CommandError(
        "invalid_request",
        f"The upload's pieces do not make {size:,} bytes. Send each, and make all but the last as long as the first.",
    )
