"""Core NATS for the store: publishes and requests that keep the order in which they were started."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from time import monotonic

import nats.errors
from nats.aio.client import Client as Connection
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription
from nats.micro.request import Request

from turnstream.protocol.limits import HEADER_ROOM_BYTES

Headers = dict[str, str] | None

REQUEST_TIMEOUT_S = 3.0
_TICK_S = 0.25


class NoAnswer(Exception):
    """A request may or may not have been served."""


class NoResponders(NoAnswer):
    """Nobody was subscribed."""


class Bus:
    """One writer task sends everything, so a burst needs no task per message, and one timer serves all requests."""

    def __init__(self, nc: Connection) -> None:
        self.nc = nc
        self._inbox = nc.new_inbox()
        self._outbox: deque[tuple[str, bytes, str, Headers]] = deque()
        self._has_mail = asyncio.Event()
        self._pending: dict[str, tuple[asyncio.Future[bytes], int]] = {}
        self._count = self._ticks = 0
        self._reconnects = nc.stats["reconnects"]
        self._unsteady_at = -float("inf")

    async def open(self) -> None:
        self._replies = await self.nc.subscribe(f"{self._inbox}.*", cb=self._on_reply)
        self._tasks = [asyncio.create_task(self._write()), asyncio.create_task(self._expire())]

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        await self._send_all()
        await self.unsubscribe(self._replies)

    @property
    def max_bytes(self) -> int:
        """The largest body that is safe to publish."""
        return self.nc.max_payload - HEADER_ROOM_BYTES

    @property
    def clustered(self) -> bool:
        return bool(self.nc._server_info.get("cluster"))

    @staticmethod
    def reply_subject(request: Request) -> str:
        return request._msg.reply

    def steady_for(self, seconds: float) -> bool:
        """Whether this process has been running and connected for that long, or ever since it started."""
        connected = self.nc.is_connected and self.nc.stats["reconnects"] == self._reconnects
        return connected and monotonic() - self._unsteady_at > seconds

    def publish(self, subject: str, data: bytes = b"", reply: str = "", headers: Headers = None) -> None:
        self._outbox.append((subject, data, reply, headers))
        self._has_mail.set()

    def request(
        self, subject: str, data: bytes, headers: Headers = None, timeout_s: float = REQUEST_TIMEOUT_S
    ) -> "asyncio.Future[bytes]":
        self._count += 1
        reply, answer = f"{self._inbox}.{self._count}", asyncio.get_running_loop().create_future()
        # Counted in ticks, so that a stall of this process is not taken for the other side's silence.
        self._pending[reply] = answer, self._ticks + round(timeout_s / _TICK_S) + 1
        self.publish(subject, data, reply, headers)
        return answer

    async def subscribe(self, subject: str, handle: Callable[[Msg], Awaitable[None]], queue: str = "") -> Subscription:
        return await self.nc.subscribe(subject, queue=queue, cb=handle)

    async def unsubscribe(self, subscription: Subscription) -> None:
        with suppress(nats.errors.Error):
            await subscription.unsubscribe()

    async def _write(self) -> None:
        # nats-py swallows a cancellation that comes while it waits for a full socket.
        while not ((task := asyncio.current_task()) and task.cancelling()):
            await self._has_mail.wait()
            self._has_mail.clear()
            await self._send_all()

    async def _send_all(self) -> None:
        while self._outbox:
            subject, data, reply, headers = self._outbox.popleft()
            try:
                # nats-py would buffer it until the reconnect, long after its sender has given up.
                if not self.nc.is_connected:
                    raise nats.errors.ConnectionReconnectingError
                await self.nc.publish(subject, data, reply, headers)
            except nats.errors.Error as error:
                self._fail(reply, NoAnswer(str(error)))

    async def _on_reply(self, message: Msg) -> None:
        if message.headers and message.headers.get("Status") == "503":
            self._fail(message.subject, NoResponders("no responders"))
        elif (waiter := self._pending.pop(message.subject, None)) and not waiter[0].done():
            waiter[0].set_result(message.data)

    async def _expire(self) -> None:
        while True:
            before = monotonic()
            await asyncio.sleep(_TICK_S)
            self._ticks += 1
            reconnects = self.nc.stats["reconnects"]
            if not self.nc.is_connected or reconnects != self._reconnects or monotonic() - before > 2:
                self._reconnects, self._unsteady_at = reconnects, monotonic()
            for reply in [reply for reply, (_, last_tick) in self._pending.items() if last_tick <= self._ticks]:
                self._fail(reply, NoAnswer("timed out"))

    def _fail(self, reply: str, error: NoAnswer) -> None:
        if (waiter := self._pending.pop(reply, None)) and not waiter[0].done():
            waiter[0].set_exception(error)
