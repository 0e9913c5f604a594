"""Asking a JetStream consumer for messages. The work queues, the feed's readers and bulk reads all pull this way."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, Self

import nats.errors
from nats.aio.client import Client as Connection
from nats.aio.msg import Msg

from turnstream.bus.core import REQUEST_TIMEOUT_S
from turnstream.protocol.wire import encode

_GRACE_S = 0.5
"""How long after a pull's expiry the server's notice of it may arrive."""
_PAUSE_AFTER_REFUSAL_S = 0.25
_NOTHING_LEFT = ("404", "408")


class Delivery(NamedTuple):
    """What the server says of a message, in the subject on which it takes the acknowledgement."""

    attempts: int
    stream_seq: int
    consumer_seq: int
    pending: int
    """How many more messages the consumer has not yet delivered."""

    @classmethod
    def of(cls, message: Msg) -> Self:
        tokens = message.reply.split(".")
        # The newer form has a domain and an account before the names of the stream and the consumer.
        attempts, stream_seq, consumer_seq, _, pending = tokens[4:] if len(tokens) == 9 else tokens[6:11]
        return cls(int(attempts), int(stream_seq), int(consumer_seq), int(pending))


class Puller:
    """Hands each message of one consumer to `take` as it arrives, even one that comes after its pull has ended."""

    def __init__(
        self, nc: Connection, api_prefix: str, stream: str, consumer: str, take: Callable[[Msg], None]
    ) -> None:
        self._nc, self._take = nc, take
        self._subject = f"{api_prefix}.CONSUMER.MSG.NEXT.{stream}.{consumer}"
        self._inbox = nc.new_inbox()
        self._pulls = self._expected = 0
        self._status = ""
        self._ended = asyncio.Event()

    async def open(self) -> None:
        self._subscription = await self._nc.subscribe(f"{self._inbox}.*", cb=self._on_message)

    async def close(self) -> None:
        with suppress(nats.errors.Error):
            await self._subscription.unsubscribe()

    async def pull(self, batch: int, *, wait_s: float = 0, fill: bool = False, max_bytes: int = 0) -> bool:
        """Ask for up to `batch` messages. False if the pull was lost or refused, so the consumer may be gone.

        The pull waits up to `wait_s` for a first message, and ends when no more are there. With `fill`, it stays open
        for that long unless the whole batch has come.
        """
        self._pulls, self._expected, self._status = self._pulls + 1, batch, ""
        self._ended.clear()
        request = {"batch": batch, "expires": int(wait_s * 1e9), "no_wait": not fill, "max_bytes": max_bytes}
        await self._send(encode(request))
        with suppress(TimeoutError):
            async with asyncio.timeout(wait_s + _GRACE_S if wait_s else REQUEST_TIMEOUT_S):
                await self._ended.wait()
        answered = self._expected < batch or self._status in _NOTHING_LEFT
        if self._status and not answered:
            await asyncio.sleep(_PAUSE_AFTER_REFUSAL_S)
        return answered

    async def _send(self, request: bytes) -> None:
        task = asyncio.current_task()
        assert task
        cancellations = task.cancelling()
        if self._nc.is_connected:  # Otherwise nats-py would keep the pull, and send it after the outage.
            with suppress(nats.errors.Error):
                await self._nc.publish(self._subject, request, f"{self._inbox}.{self._pulls}")
        if task.cancelling() > cancellations:  # nats-py swallows one that comes while it waits for a full socket.
            raise asyncio.CancelledError

    async def _on_message(self, message: Msg) -> None:
        if message.reply:
            self._expected -= 1
            self._take(message)
        elif message.subject == f"{self._inbox}.{self._pulls}":  # A late notice must not end the next pull.
            self._status = (message.headers or {}).get("Status", "")
        if self._status or self._expected <= 0:
            self._ended.set()
