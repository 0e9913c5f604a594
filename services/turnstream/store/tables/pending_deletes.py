"""Deletes that are decided, and have no tombstone yet.

A full store takes no message, but it does make a stream. So each is an empty stream, with the event as its description.
"""

import msgspec

from turnstream.bus.streams import Streams
from turnstream.protocol.events import SessionDeleted
from turnstream.protocol.wire import encode
from turnstream.store.names import Names


class PendingDeletes:
    def __init__(self, streams: Streams, names: Names) -> None:
        self._streams, self._names = streams, names

    async def add(self, tombstone: SessionDeleted) -> SessionDeleted:
        """Returns the tombstone that counts, which is an earlier attempt's if there was one."""
        stream, subject = self._stream(tombstone.session_id), self._subject(tombstone.session_id)
        await self._streams.ensure(stream, subject, description=encode(tombstone).decode())
        return await self._read(stream) or tombstone

    async def all(self) -> list[SessionDeleted]:
        stats = await self._streams.stats(self._subject("*"))
        return [tombstone for stat in stats if (tombstone := await self._read(stat.name))]

    async def remove(self, session_id: str) -> None:
        await self._streams.drop(self._stream(session_id))

    async def _read(self, stream: str) -> SessionDeleted | None:
        description = await self._streams.description(stream)
        return msgspec.json.decode(description, type=SessionDeleted) if description else None

    def _stream(self, session_id: str) -> str:
        return f"{self._names.namespace.upper()}_DELETING_{session_id}"

    def _subject(self, session_id: str) -> str:
        return f"{self._names.namespace}.deleting.{session_id}"
