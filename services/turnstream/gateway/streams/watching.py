"""What one watcher gets: the log since its `after`, the answer so far, and then its channel's frames."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress

from turnstream.client.following.deltas import DeltaCursor
from turnstream.gateway.streams.channels import Frame, Mailbox

HEARTBEAT_S = 15
WRITE_BYTES = 65_536


async def watch(mailbox: Mailbox, after: int) -> AsyncGenerator[list[Frame], None]:
    """The frames that are waiting, until the mailbox is closed and empty. After a silence, there are none."""
    channel, deltas, seq = mailbox.channel, DeltaCursor(mailbox.channel.partials), after

    async def admit(frame: Frame) -> list[Frame]:
        nonlocal seq
        if frame.seq < seq + ("seq" in frame.event):
            return []  # A watcher that comes from another replica may be ahead of this one.
        seq = frame.seq
        return [frame if event is frame.event else Frame(event) for event in await deltas.admit(frame.event)]

    while seq < mailbox.start_seq:
        yield [one for frame in await channel.read_page(seq, mailbox.start_seq) for one in await admit(frame)]
    yield [Frame(event) for event in await deltas.join(seq)]
    while mailbox.size_bytes or not mailbox.closed:
        with suppress(TimeoutError):
            async with asyncio.timeout(HEARTBEAT_S):
                await mailbox.wait()
        batch, size_bytes = [], 0
        while size_bytes < WRITE_BYTES and (frame := mailbox.take()):
            batch += await admit(frame)
            size_bytes += len(frame.data)
        yield batch
