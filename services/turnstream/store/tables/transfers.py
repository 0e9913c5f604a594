"""Requests and replies that are too large for one message. They are kept for a few minutes, in chunks."""

from contextlib import suppress

from turnstream.bus.streams import StoreFull, Streams
from turnstream.protocol.commands import NEW_SESSION
from turnstream.protocol.errors import CommandError
from turnstream.protocol.limits import MAX_REQUEST_BYTES
from turnstream.protocol.replies import BlobChunk, Reference, Uploaded
from turnstream.protocol.wire import split
from turnstream.store.names import Names, nonce
from turnstream.store.tables.blobs import CHUNK_BYTES
from turnstream.store.tables.sealing import EXTRA_BYTES, Seal, with_new_key

_MADE_FROM = "made-from"


class Transfers:
    def __init__(self, streams: Streams, names: Names) -> None:
        self._streams, self._names = streams, names
        self._stream = names.stream("transfers")

    @property
    def chunk_bytes(self) -> int:
        """What fits in a reply as base64."""
        return min(CHUNK_BYTES, self._streams.bus.max_bytes * 2 // 3)

    async def upload(
        self, session_id: str, ref: str | None, offset: int, data: bytes, *, sealed: bool = False
    ) -> Uploaded:
        if offset + len(data) > MAX_REQUEST_BYTES:
            raise CommandError("too_large", f"A request may have {MAX_REQUEST_BYTES:,} bytes. Send less.")
        if not data or len(data) > self._streams.bus.max_bytes or (ref is None and offset):
            raise CommandError(
                "invalid_request", "Send `data`; after the first chunk, with the last reply's `ref` and `offset`."
            )
        ref = ref or _named(f"upload-{nonce(16)}", sealed=sealed)
        seal = Seal(ref)
        size = self._streams.bus.max_stored_bytes - (EXTRA_BYTES if seal else 0)
        for index, part in enumerate(split(data, size)):
            await self._streams.publish(self._subject(session_id, ref, offset + index * size), seal.close(part))
        return Uploaded(ref=ref, offset=offset + len(data))

    async def uploaded(self, session_id: str, ref: str) -> bytes:
        data = bytearray()
        while chunk := await self._streams.last(self._stream, self._subject(session_id, ref, len(data))):
            data += Seal(ref).open(chunk.data)
        if not data:
            raise _expired(ref)
        return bytes(data)

    async def offer(self, session_id: str, data: bytes, *, sealed: bool = False) -> Reference:
        size = self.chunk_bytes
        ref = _named(f"reply-{nonce(12 if sealed else 16)}-{len(data)}-{size}", sealed=sealed)
        for index, chunk in enumerate(split(data, size)):
            await self._streams.publish(self._subject(session_id, ref, index * size), Seal(ref).close(chunk))
        return Reference(ref=ref, size=len(data))

    async def offered(self, session_id: str, ref: str, offset: int) -> BlobChunk:
        try:
            total, size = map(int, Seal(ref).name.split("-")[2:])
            within = offset % size
        except (ValueError, ZeroDivisionError):
            raise _expired(ref) from None
        if offset >= total:
            return BlobChunk(data=b"", size=total)
        if not (chunk := await self._streams.last(self._stream, self._subject(session_id, ref, offset - within))):
            raise _expired(ref)
        return BlobChunk(data=Seal(ref).open(chunk.data)[within:], size=total)

    async def give_to(self, session_id: str, ref: str) -> None:
        """Have the upload of a `create`, which had no session yet, erased with the session that it made."""
        with suppress(StoreFull):  # The session exists, so its caller must be told. The upload expires by itself.
            await self._streams.publish(self._names.subject("transfers", session_id, _MADE_FROM, Seal(ref).name), b"")

    async def erase(self, session_id: str) -> None:
        async for link in self._streams.scan(
            self._stream, self._names.subject("transfers", session_id, _MADE_FROM, "*")
        ):
            ref = link.subject.rpartition(".")[2]
            await self._streams.purge(self._stream, self._names.subject("transfers", NEW_SESSION, ref, "*"))
        await self._streams.purge(self._stream, self._names.subject("transfers", session_id, ">"))

    def _subject(self, session_id: str, ref: str, offset: int) -> str:
        return self._names.subject("transfers", session_id, Seal(ref).name or "_", str(offset))


def _named(name: str, *, sealed: bool) -> str:
    return with_new_key(name) if sealed else name


def _expired(ref: str) -> CommandError:
    return CommandError("not_found", f"There is no blob {ref!r}. One lasts 15 minutes; send the request again.")
