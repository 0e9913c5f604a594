"""Atomic batches on the feed, which sessions share.

A cluster replicates a batch as one write. A single server that syncs each write does so four times for a batch of any
size, but it also makes and removes files, so that a batch costs it as much as about 25 single events.
"""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

from turnstream.bus.core import NoAnswer
from turnstream.bus.streams import Conflict, Streams
from turnstream.protocol.errors import CommandError
from turnstream.store.names import nonce

Message = tuple[str, bytes, dict[str, str]]
"""A subject, a body and headers."""

GATHER_S = 0.03
"""After one batch, how long the next waits for more sessions, unless it has `AMPLE_EVENTS`."""
AMPLE_EVENTS = 128
MAX_EVENTS, MAX_BYTES = 512, 1024 * 1024
WORTH_A_BATCH = 32
"""Fewer events than this cost less one by one, where they can be pipelined."""


@dataclass(eq=False)
class _Part:
    messages: list[Message]
    epoch: int | None
    is_stored: bool = False
    was_shared: bool = False


class FeedBatches:
    def __init__(self, streams: Streams, *, pipelined: bool) -> None:
        """`pipelined` says that a burst which goes in no batch need not wait for each acknowledgement."""
        self._streams, self._pipelined = streams, pipelined
        self._waiting: list[_Part] = []
        self._turn = asyncio.Lock()
        self._next_at = 0.0

    async def store(self, burst: list[Message]) -> bool:
        """Whether the burst is known to be stored. If not, the caller sends it in another way."""
        self._waiting.append(part := _Part(burst, self._streams.bus.continuity.required_epoch))
        try:
            async with self._turn:
                if part in self._waiting:
                    await self._send_with_others(part)
        finally:
            with suppress(ValueError):
                self._waiting.remove(part)
        # The server refuses a whole batch if it has just seen any event in it, and that may be another session's.
        return part.is_stored or (part.was_shared and not self._pipelined and await self._send(burst))

    async def _send_with_others(self, first: _Part) -> None:
        clock = asyncio.get_running_loop().time
        if sum(len(part.messages) for part in self._waiting) < AMPLE_EVENTS:
            await asyncio.sleep(self._next_at - clock())
        parts = self._take(first)
        messages = [message for part in parts for message in part.messages]
        is_stored = (len(messages) >= WORTH_A_BATCH or not self._pipelined) and await self._send(messages)
        for part in parts:
            part.is_stored, part.was_shared = is_stored, len(parts) > 1
        self._next_at = clock() + GATHER_S

    def _take(self, first: _Part) -> list[_Part]:
        """Only parts of the sender's epoch go with it, so that none is sent after a break that it must not outlast."""
        parts, events, size = list[_Part](), 0, 0
        for part in [part for part in self._waiting if part.epoch == first.epoch]:
            events, size = events + len(part.messages), size + sum([len(data) for _, data, _ in part.messages])
            if parts and (events > MAX_EVENTS or size > MAX_BYTES):
                break
            parts.append(part)
            self._waiting.remove(part)
        return parts

    async def _send(self, messages: list[Message]) -> bool:
        streams, batch_id = self._streams, nonce(16)

        def placed(number: int, headers: dict[str, str]) -> dict[str, str]:
            return headers | {"Nats-Batch-Id": batch_id, "Nats-Batch-Sequence": str(number)}

        for number, (subject, data, headers) in enumerate(messages[:-1], 1):
            streams.bus.send_unanswered(subject, data, placed(number, headers))
        subject, data, headers = messages[-1]
        with suppress(NoAnswer, Conflict, CommandError):
            streams.acknowledged(
                await streams.send(subject, data, placed(len(messages), headers) | {"Nats-Batch-Commit": "1"})
            )
            return True
        return False
