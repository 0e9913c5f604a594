"""A session's files as a client reaches them: by the commands, and large ones in pieces."""

from collections.abc import AsyncIterable, AsyncIterator, Awaitable

from turnstream.bus.nats_py import max_body_bytes
from turnstream.client.requests import Requester
from turnstream.folders.chunks import in_pieces, peeked, pipelined, run_all
from turnstream.folders.folder import Folder
from turnstream.protocol import commands, replies
from turnstream.protocol.errors import CommandError
from turnstream.protocol.files import FileInfo, check_size, no_such_file

PIECE_BYTES = 256 * 1024
_OTHER_FIELDS_BYTES = 4_096


class RemoteFolder(Folder):
    """With `seq`, it shows the files as they were then. `actor` is logged with each change."""

    def __init__(self, requester: Requester, session_id: str, seq: int | None = None, actor: str | None = None) -> None:
        self._requester, self._session_id, self._seq, self._actor = requester, session_id, seq, actor

    def at(self, seq: int) -> "RemoteFolder":
        return RemoteFolder(self._requester, self._session_id, seq)

    async def find(self, path: str) -> FileInfo | None:
        try:
            found = await self._read(path, self._seq, 0, 0)
        except CommandError as error:
            if error.message == no_such_file(path).message:  # A missing session has the same code.
                return None
            raise
        return FileInfo(path=path, hash=found.hash, size=found.size, mime_type=found.mime_type, seq=found.seq)

    async def list(self, prefix: str) -> list[FileInfo]:
        command, found = commands.ListFiles(prefix=prefix, seq=self._seq), []
        while True:
            page = await self._requester.send(command, replies.FilePage, self._session_id)
            found += page.files
            if not page.cursor:
                return found
            command = commands.ListFiles(prefix=prefix, cursor=page.cursor)

    async def read(self, file: FileInfo, offset: int = 0, length: int | None = None) -> AsyncIterator[bytes]:
        end, size = file.size if length is None else min(file.size, offset + length), self._piece_bytes
        pieces = (self._read(file.path, file.seq, start, min(size, end - start)) for start in range(offset, end, size))
        async for piece in pipelined(pieces):
            yield piece.data

    async def write(
        self, path: str, chunks: AsyncIterable[bytes], mime_type: str, if_hash: str | None = None
    ) -> FileInfo:
        data, chunks = await peeked(chunks, self._piece_bytes)
        upload, size = await self._upload(chunks) if data is None else (None, None)
        command = commands.WriteFile(
            path=path, data=data, upload=upload, size=size, mime_type=mime_type, if_hash=if_hash, actor=self._actor
        )
        written = await self._requester.send(command, replies.Written, self._session_id)
        return FileInfo(path=path, hash=written.hash, size=written.size, mime_type=mime_type, seq=written.seq)

    async def delete(self, path: str, if_hash: str | None = None) -> None:
        command = commands.DeleteFile(path=path, if_hash=if_hash, actor=self._actor)
        await self._requester.send(command, replies.Done, self._session_id)

    @property
    def _piece_bytes(self) -> int:
        """What fits in one message as base64."""
        room = max_body_bytes(self._requester.nc)
        return min(PIECE_BYTES, max(room - _OTHER_FIELDS_BYTES, room // 2) * 3 // 4)

    async def _read(self, path: str, seq: int | None, offset: int, length: int) -> replies.FileContent:
        command = commands.ReadFile(path=path, seq=seq, offset=offset, length=length)
        return await self._requester.send(command, replies.FileContent, self._session_id)

    async def _upload(self, chunks: AsyncIterable[bytes]) -> tuple[str, int]:
        pieces = in_pieces(chunks, self._piece_bytes)
        first = await anext(pieces)
        upload, size = (await self._put(commands.PutPiece(data=first))).upload, len(first)

        async def puts() -> AsyncIterator[Awaitable[object]]:
            nonlocal size
            async for piece in pieces:
                index, size = size // len(first), size + len(piece)
                check_size(size)
                yield self._put(commands.PutPiece(data=piece, upload=upload, index=index))

        await run_all(puts())
        return upload, size

    async def _put(self, command: commands.PutPiece) -> replies.PieceStored:
        return await self._requester.send(command, replies.PieceStored, self._session_id)
