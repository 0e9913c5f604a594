"""The bytes of sessions' files, as blobs that are written and read a piece at a time.

A blob's name is random and is never used for other bytes, and the log says which hash it has. So a writer needs no hash
before it begins, a subject tells nothing of the content, and dropping a blob cannot hit one that a racing writer has
just made of the same bytes.

A blob is *staged* from before its first piece until its commit is known to be stored or lost. If its writer dies, that
entry leads the sweep to it.
"""

import asyncio
import math
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Iterable
from hashlib import sha256
from time import monotonic

from cachetools import LRUCache

from turnstream.bus.retry import RETRY_FOR_S
from turnstream.bus.streams import Streams
from turnstream.engine.file_map import Content
from turnstream.folders.chunks import damaged, in_pieces, pipelined, run_all
from turnstream.protocol.files import check_size
from turnstream.protocol.wire import Wire
from turnstream.store.names import Names, nonce
from turnstream.store.tables.blobs import CHUNK_BYTES, FILE_KIND
from turnstream.store.tables.catalog import Table, Versioned

_ASK_AGAIN_S = 0.25


class Staging(Wire, frozen=True, kw_only=True):
    """`holder` is the claim of the worker whose call writes the blob. A command's blob has none."""

    session_id: str
    begun_at: int
    holder: str | None = None


Staged = Versioned[Staging]
"""Its key is the blob's name."""


class Contents:
    def __init__(self, streams: Streams, names: Names) -> None:
        self._streams, self._names, self._stream = streams, names, names.stream("blobs")
        self.staged = Table(streams, names, "registry", "staged", Staging)
        self._piece_sizes: LRUCache[tuple[int, str, str], int] = LRUCache(10_000)

    async def stage(self, session_id: str, now_ms: int, holder: str | None = None) -> Staged:
        staging = Staging(session_id=session_id, begun_at=now_ms, holder=holder)
        return await self.staged.swap(f"{now_ms}-{nonce(16)}", staging, 0)

    async def write(self, session_id: str, blob: str, chunks: AsyncIterable[bytes]) -> Content:
        digest, size, piece_bytes = sha256(), 0, min(CHUNK_BYTES, self._streams.bus.max_stored_bytes)

        async def puts() -> AsyncIterator[Awaitable[object]]:
            nonlocal size
            async for piece in in_pieces(chunks, piece_bytes):
                index, size = size // piece_bytes, size + len(piece)
                check_size(size)
                digest.update(piece)
                yield self._streams.publish(self._subject(session_id, blob, index), piece)

        await run_all(puts())
        return Content(digest.hexdigest(), size, blob)

    async def add_piece(self, session_id: str, blob: str, index: int, data: bytes) -> None:
        """Store a piece of an upload. One that is there already stays, so that no piece changes after it is hashed."""
        await self._streams.swap(self._subject(session_id, blob, index), data, 0)

    async def piece(self, session_id: str, blob: str, index: int) -> bytes | None:
        found = await self._streams.last(self._stream, self._subject(session_id, blob, index))
        return found.data if found else None

    async def read(
        self, session_id: str, blob: str, size: int, offset: int = 0, length: int | None = None
    ) -> AsyncIterator[bytes]:
        """A range of a blob that has `size` bytes. All its pieces but the last are as long as the first."""
        if offset >= (end := size if length is None else min(size, offset + length)):
            return
        key, first = (self._streams.bus.continuity.epoch, session_id, blob), None
        if not (piece_bytes := self._piece_sizes.get(key)):
            if not (first := await self.piece(session_id, blob, 0)):
                raise damaged("this file")
            piece_bytes = self._piece_sizes[key] = len(first)

        async def part(start: int) -> bytes:
            piece = first if first and not start else await self.piece(session_id, blob, start // piece_bytes)
            if not piece or len(piece) != min(piece_bytes, size - start):
                raise damaged("this file")
            return piece[max(0, offset - start) : end - start]

        async for chunk in pipelined(map(part, range(offset - offset % piece_bytes, end, piece_bytes))):
            yield chunk

    def whole(self, session_id: str, content: Content) -> AsyncIterator[bytes]:
        return self.read(session_id, content.blob, content.size)

    async def copy(self, from_id: str, to_id: str, contents: Iterable[Content]) -> None:
        """A blob that is damaged is copied as far as it goes, since a fork is the way out of a damaged session."""
        # A cluster's leader that has been replaced may lack a new piece, and goes on answering for some seconds.
        sure_at = monotonic() + (RETRY_FOR_S if self._streams.bus.clustered else 0)

        async def copy_piece(blob: str, index: int) -> int:
            while True:
                is_sure = monotonic() >= sure_at
                if piece := await self.piece(from_id, blob, index):
                    await self._streams.publish(self._subject(to_id, blob, index), piece)
                if piece or is_sure:
                    return len(piece or b"")
                await asyncio.sleep(_ASK_AGAIN_S)

        async def copy_blob(content: Content) -> None:
            if content.size and (piece_bytes := await copy_piece(content.blob, 0)):
                count = math.ceil(content.size / piece_bytes)
                await run_all(copy_piece(content.blob, index) for index in range(1, count))

        await run_all(map(copy_blob, contents))

    async def drop(self, session_id: str, blob: str) -> None:
        await self._streams.purge(self._stream, self._subject(session_id, blob, "*"))

    @staticmethod
    def in_namespace(session_id: str, blob: str, index: int) -> str:
        """A piece's subject, less the namespace."""
        return f"blobs.{session_id}.{FILE_KIND}.{blob}.{index}"

    def _subject(self, session_id: str, blob: str, index: int | str) -> str:
        return self._names.subject("blobs", session_id, FILE_KIND, blob, str(index))
