"""Bytes of any size, owned by one session.

The layout is an object store's, but each chunk has a subject of its own under the session's. So racing puts of the
same bytes leave one copy, a read needs no consumer, and all that a session owns can be found and erased.
"""

import asyncio
from hashlib import sha256

from turnstream.bus.streams import Streams
from turnstream.protocol.wire import split
from turnstream.store.names import Names

CHUNK_BYTES = 256 * 1024
FILE_KIND = "file"
_AT_ONCE = 8
_WHOLE = "Ts-Whole"


class Blobs:
    def __init__(self, streams: Streams, names: Names) -> None:
        self._streams, self._names = streams, names
        self._stream = names.stream("blobs")

    @property
    def chunk_bytes(self) -> int:
        return min(CHUNK_BYTES, self._streams.bus.max_stored_bytes)

    async def put(self, session_id: str, kind: str, name: str, data: bytes) -> None:
        subject = self._names.subject("blobs", session_id, kind, name)
        chunks = split(data, self.chunk_bytes) or [b""]
        digest = sha256(data).hexdigest()
        # The server leaves a message that another replaces in its files, where no later delete can reach it.
        if self._streams.overwrites_erased and (old := await self._streams.last(self._stream, f"{subject}.0")):
            if old.header(_WHOLE).split()[1] != digest:
                await self.remove(session_id, kind, name)
            elif await self.get(session_id, kind, name) is not None:
                return
        for batch in _batches(len(chunks)):
            await asyncio.gather(*(self._streams.publish(f"{subject}.{i}", chunks[i]) for i in batch))
        # The first chunk goes last, so that a reader finds the whole blob or none of it.
        await self._streams.publish(f"{subject}.0", chunks[0], {_WHOLE: f"{len(chunks)} {digest}"})

    async def get(self, session_id: str, kind: str, name: str) -> bytes | None:
        """None if it is absent, or is not what was put."""
        subject = self._names.subject("blobs", session_id, kind, name)
        if not (first := await self._streams.last(self._stream, f"{subject}.0")):
            return None
        count, digest = first.header(_WHOLE).split()
        chunks = [first.data]
        for batch in _batches(int(count)):
            found = await asyncio.gather(*(self._streams.last(self._stream, f"{subject}.{i}") for i in batch))
            chunks += [chunk.data for chunk in found if chunk]
        data = b"".join(chunks)
        return data if sha256(data).hexdigest() == digest else None

    async def names(self, kind: str, session_id: str = "*") -> list[tuple[str, str]]:
        """The owner and name of each blob of this kind."""
        return [(tokens[2], tokens[4]) for tokens in await self._chunks(session_id, kind, "*", "0")]

    async def begun(self, kind: str, session_id: str) -> list[str]:
        """The names of the session's blobs of this kind, with those whose writer never got to the first chunk."""
        return sorted({tokens[4] for tokens in await self._chunks(session_id, kind, "*", "*")})

    async def remove(self, session_id: str, kind: str, name: str, *, from_chunk: int = 0) -> None:
        """The first chunk goes last, so that `names` still finds the blob if this is interrupted."""
        subjects = {int(tokens[5]): ".".join(tokens) for tokens in await self._chunks(session_id, kind, name, "*")}
        for index in sorted(subjects, reverse=True):
            if index >= from_chunk and (chunk := await self._streams.last(self._stream, subjects[index])):
                await self._streams.remove(self._stream, chunk.seq, erase=True)

    async def trim(self, session_id: str, kind: str, name: str) -> None:
        """Remove the chunks past the blob's end, which a longer blob of the same name has left."""
        if first := await self._streams.last(self._stream, self._names.subject("blobs", session_id, kind, name, "0")):
            await self.remove(session_id, kind, name, from_chunk=int(first.header(_WHOLE).split()[0]))

    async def _chunks(self, session_id: str, kind: str, name: str, index: str) -> list[list[str]]:
        """The tokens of each subject that matches."""
        pattern = self._names.subject("blobs", session_id, kind, name, index)
        return [subject.split(".") for subject in await self._streams.subjects(self._stream, pattern)]

    async def remove_kind(self, session_id: str, kind: str) -> None:
        await self._streams.purge(self._stream, self._names.subject("blobs", session_id, kind, ">"))

    async def erase(self, session_id: str, *, keep_kind: str) -> None:
        await self.remove_kind(session_id, FILE_KIND)  # Files may be gigabytes, which the scan would read.
        async for chunk in self._streams.scan(self._stream, self._names.subject("blobs", session_id, ">")):
            if chunk.subject.split(".")[3] != keep_kind:
                await self._streams.remove(self._stream, chunk.seq, erase=True)


def _batches(count: int) -> list[range]:
    return [range(start, min(start + _AT_ONCE, count)) for start in range(1, count, _AT_ONCE)]
