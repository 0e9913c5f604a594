"""What one watcher is sent: the log since its `after`, the answer so far, and then its channel's frames."""

import asyncio
from collections.abc import AsyncGenerator

from turnstream.gateway.channels import Frame, Mailbox, Partial

HEARTBEAT_S = 15
WRITE_BYTES = 65_536

_HEARTBEAT = b": heartbeat\n\n"


async def watch(mailbox: Mailbox, after: int) -> AsyncGenerator[bytes, None]:
    """Whole events, several at a time when they are waiting, until the mailbox is closed and empty."""
    channel, position = mailbox.channel, _Position(mailbox, after)
    while position.seq < mailbox.start_seq:
        yield b"".join([await position.advance(f) for f in await channel.read_page(position.seq, mailbox.start_seq)])
    yield position.join(await channel.fetch_partial())
    while mailbox.size_bytes or not mailbox.closed:
        try:
            async with asyncio.timeout(HEARTBEAT_S):
                await mailbox.wait()
        except TimeoutError:
            yield _HEARTBEAT
        batch, size_bytes = [], 0
        while size_bytes < WRITE_BYTES and (frame := mailbox.take()):
            batch.append(await position.advance(frame))
            size_bytes += len(batch[-1])
        yield b"".join(batch)


class _Position:
    """The last logged event that a watcher has, and the delta that it needs next."""

    def __init__(self, mailbox: Mailbox, seq: int) -> None:
        self._channel, self.seq = mailbox.channel, seq
        self._next_delta = (0, 0)
        self._early: Partial | None = None

    def join(self, partial: Partial | None) -> bytes:
        if partial and partial.after > self.seq:
            self._early = partial  # It has overtaken its message_start, and waits for it.
            return b""
        return self._adopt(partial)

    async def advance(self, frame: Frame) -> bytes:
        """What to send for this frame. A watcher that comes from another replica may be ahead of it."""
        if frame.logged:
            return self._logged(frame) if frame.seq > self.seq else b""
        if frame.seq < self.seq:
            return b""
        if frame.delta is None:
            return frame.data
        missed = (
            self._adopt(await self._channel.partial_before(*frame.delta)) if frame.delta > self._next_delta else b""
        )
        if frame.delta != self._next_delta:
            return missed
        self._next_delta = (frame.delta[0], frame.delta[1] + 1)
        return missed + frame.data

    def _logged(self, frame: Frame) -> bytes:
        self.seq = frame.seq
        if not frame.starts_message:
            return frame.data
        self._next_delta = (frame.seq, 0)
        if self._early and self._early.after == frame.seq:
            return frame.data + self._adopt(self._early)
        return frame.data

    def _adopt(self, partial: Partial | None) -> bytes:
        if partial is None:
            return b""
        self._next_delta = (partial.after, partial.next_index)
        return partial.data
