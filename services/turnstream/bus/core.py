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

from turnstream.bus.continuity import Continuity, Interrupted
from turnstream.bus.nats_py import max_body_bytes, server_info
from turnstream.chores import start_chore

Headers = dict[str, str] | None

REQUEST_TIMEOUT_S = 3.0
_TICK_S = 0.25
_STALL_S = 2.0
_CATCH_UP_S = 0.05


class NoAnswer(Exception):
    """A request may or may not have been served."""


class NoResponders(NoAnswer):
    """Nobody was subscribed."""


class Bus:
    """One writer task sends everything, so a burst needs no task per message, and one timer serves all requests."""

    def __init__(self, nc: Connection) -> None:
        self.nc = nc
        self.continuity = Continuity(lambda: nc.stats["reconnects"])
        self._inbox = nc.new_inbox()
        self._outbox: deque[tuple[str, bytes, str, Headers, int | None]] = deque()
        self._has_mail = asyncio.Event()
        self._pending: dict[str, tuple[asyncio.Future[bytes], int]] = {}
        self._count = self._ticks = 0
        self._reconnects = nc.stats["reconnects"]
        self._unsteady_at = -float("inf")
        self._awake_at = monotonic()

    async def open(self) -> None:
        self._owners_callback = getattr(self.nc, "_disconnected_cb", None)
        self.nc._disconnected_cb = self._on_disconnected
        self._replies = await self.nc.subscribe(f"{self._inbox}.*", cb=self._on_reply)
        self._tasks = [start_chore(self._write), start_chore(self._expire)]

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        await self._send_all()
        await self.unsubscribe(self._replies)
        if self.nc._disconnected_cb == self._on_disconnected:
            self.nc._disconnected_cb = self._owners_callback

    @property
    def max_bytes(self) -> int:
        """The largest body that is safe to publish."""
        return max_body_bytes(self.nc)

    @property
    def max_stored_bytes(self) -> int:
        """The largest body to store. JetStream reads it back as base64, and a reply past the limit cuts a leaf link."""
        return self.max_bytes * 3 // 4

    @property
    def clustered(self) -> bool:
        return bool(server_info(self.nc).get("cluster"))

    @staticmethod
    def reply_subject(request: Request) -> str:
        return request._msg.reply

    def steady_for(self, seconds: float) -> bool:
        """Whether this process has been running and connected for that long, or ever since it started."""
        connected = self.nc.is_connected and self.nc.stats["reconnects"] == self._reconnects
        return connected and monotonic() - self._unsteady_at > seconds

    def publish(self, subject: str, data: bytes = b"", reply: str = "", headers: Headers = None) -> None:
        self._outbox.append((subject, data, reply, headers, None))
        self._has_mail.set()

    def request(
        self, subject: str, data: bytes, headers: Headers = None, timeout_s: float = REQUEST_TIMEOUT_S
    ) -> "asyncio.Future[bytes]":
        self._count += 1
        reply, answer = f"{self._inbox}.{self._count}", asyncio.get_running_loop().create_future()
        # Counted in ticks, so that a stall of this process is not taken for the other side's silence.
        self._pending[reply] = answer, self._ticks + round(timeout_s / _TICK_S) + 1
        self._outbox.append((subject, data, reply, headers, self.continuity.required_epoch))
        self._has_mail.set()
        return answer

    def send_unanswered(self, subject: str, data: bytes, headers: Headers) -> None:
        """As `request`, if a later answer tells how this one fared. It too is never sent after a break.

        Nobody subscribes to its reply subject, so the server drops the answer, and this process need not read it.
        """
        self._outbox.append((subject, data, f"{self._inbox}.no.answer", headers, self.continuity.required_epoch))
        self._has_mail.set()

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
            if monotonic() - self._awake_at > _STALL_S:
                await asyncio.sleep(_CATCH_UP_S)  # News of a restore may be waiting in the socket.
            await self._send_all()

    async def _send_all(self) -> None:
        while self._outbox:
            subject, data, reply, headers, epoch = self._outbox.popleft()
            if epoch not in (None, self.continuity.epoch):
                self._fail(reply, Interrupted())
                continue
            try:
                # nats-py would buffer it until the reconnect, long after its sender has given up.
                if not self.nc.is_connected:
                    raise nats.errors.ConnectionReconnectingError
                await self.nc.publish(subject, data, reply, headers)
            except nats.errors.Error as error:
                self._fail(reply, NoAnswer(str(error)))

    async def _on_disconnected(self) -> None:
        """nats-py would send what is left in its buffer after the reconnect, when the store may be another."""
        ours = f" {self._inbox}.".encode()
        self.nc._pending = [command for command in self.nc._pending if ours not in command.partition(b"\r\n")[0]]
        self.nc._pending_data_size = sum(map(len, self.nc._pending))
        if self._owners_callback:
            await self._owners_callback()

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
            asyncio.get_running_loop().call_later(_CATCH_UP_S, self._note_awake)
            reconnects = self.nc.stats["reconnects"]
            if not self.nc.is_connected or reconnects != self._reconnects or monotonic() - before > _STALL_S:
                self._reconnects, self._unsteady_at = reconnects, monotonic()
            for reply in [reply for reply, (_, last_tick) in self._pending.items() if last_tick <= self._ticks]:
                self._fail(reply, NoAnswer("timed out"))

    def _note_awake(self) -> None:
        self._awake_at = monotonic()

    def _fail(self, reply: str, error: NoAnswer | Interrupted) -> None:
        if (waiter := self._pending.pop(reply, None)) and not waiter[0].done():
            waiter[0].set_exception(error)
