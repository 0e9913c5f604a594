"""What one watcher is sent: the log since its `after`, the answer so far, and then its channel's frames."""

import asyncio
from collections.abc import AsyncGenerator

from msgspec import Raw

from turnstream.client.following.deltas import DeltaCursor, DeltaId, Partial
from turnstream.gateway.access.door import Door
from turnstream.gateway.streams.channels import Frame, Mailbox
from turnstream.protocol.http import LogRestored
from turnstream.protocol.wire import JsonObject, encode

HEARTBEAT_S = 15
WRITE_BYTES = 65_536

HEARTBEAT = b": heartbeat\n\n"


async def watch(mailbox: Mailbox, after: int, door: Door | None = None) -> AsyncGenerator[bytes, None]:
    """Whole events, several at a time when they are waiting, until the mailbox is closed and empty."""
    channel, position = mailbox.channel, _Position(mailbox, after, door)
    while position.seq < mailbox.start_seq:
        yield b"".join([await position.advance(f) for f in await channel.read_page(position.seq, mailbox.start_seq)])
    yield position.join(await channel.partials.fetch())
    while mailbox.size_bytes or not mailbox.closed:
        try:
            async with asyncio.timeout(HEARTBEAT_S):
                await mailbox.wait()
        except TimeoutError:
            yield HEARTBEAT
        batch, size_bytes = [], 0
        while size_bytes < WRITE_BYTES and (frame := mailbox.take()):
            batch.append(await position.advance(frame))
            size_bytes += len(batch[-1])
        yield b"".join(batch)
    if channel.log_went_back:
        yield b"id: 0\ndata: %b\n\n" % encode(LogRestored(session_id=channel.session_id))


class _Position:
    """The last logged event that a watcher has, and the delta that it needs next."""

    def __init__(self, mailbox: Mailbox, seq: int, door: Door | None) -> None:
        self._session_id, self.seq = mailbox.channel.session_id, seq
        self._deltas = DeltaCursor(mailbox.channel.partials)
        self._early_partial: Partial | None = None
        self._door = door if door and door.view.kind != "full" else None

    def join(self, partial: Partial | None) -> bytes:
        """What to send of the answer that was being streamed when the watcher came."""
        if partial and partial.next_delta.after > self.seq:
            self._early_partial = partial  # Its message_start is still in the mailbox, and must go first.
            return b""
        return self._adopt(partial)

    async def advance(self, frame: Frame) -> bytes:
        """What to send for this frame. A watcher that comes from another replica may be ahead of it."""
        if frame.logged:
            return await self._logged(frame) if frame.seq > self.seq else b""
        if frame.seq < self.seq:
            return b""
        if frame.delta is None:
            return await self._shown(frame)
        missed = self._adopt(await self._deltas.catch_up(frame.delta))
        return missed + await self._shown(frame) if self._deltas.accept(frame.delta) else missed

    async def _logged(self, frame: Frame) -> bytes:
        self.seq = frame.seq
        if not frame.starts_message:
            return await self._shown(frame)
        self._deltas.move_to(DeltaId(frame.seq, 0))
        if self._early_partial and self._early_partial.next_delta.after == frame.seq:
            return await self._shown(frame) + self._adopt(self._early_partial)
        return await self._shown(frame)

    def _adopt(self, partial: Partial | None) -> bytes:
        """The partial as a message_partial. The watcher's deltas go on from there."""
        if partial is None:
            return b""
        self._deltas.move_to(partial.next_delta)
        event = {"type": "message_partial", "sessionId": self._session_id, "after": partial.next_delta.after}
        frame = Frame.of(event | {"message": Raw(partial.encoded)})
        return _encoded(self._door.view.event(frame.event)) if self._door else frame.data

    async def _shown(self, frame: Frame) -> bytes:
        """The first watcher with a view applies it for all that have the same."""
        if not (door := self._door):
            return frame.data
        if door.view not in frame.shown:
            frame.shown[door.view] = _encoded(await door.event(frame.event))
        elif frame.logged:
            door.inputs.see(frame.event)
        return frame.shown[door.view]


def _encoded(event: JsonObject | None) -> bytes:
    return Frame.of(event).data if event else b""
