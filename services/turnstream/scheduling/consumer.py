"""Takes items from a work queue. The server leases each item to one process, and offers it again if the lease ends."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from time import monotonic
from typing import cast

from nats.aio.msg import Msg

from turnstream.bus.pulls import Delivery, Puller
from turnstream.bus.streams import Streams
from turnstream.chores import start_chore
from turnstream.engine.state import Lane
from turnstream.protocol.errors import CommandError
from turnstream.scheduling.slots import Slots
from turnstream.store.names import Names
from turnstream.store.tables.queues import Item, QueueName

logger = logging.getLogger(__name__)

LEASE_S = 4.0
RENEW_S = 1.0
PULL_S = 2.4
"""How long a pull stays open.

It is shorter than what is left of a lease after a renewal, so that an item taken from a frozen worker is not sent back
to it. It must differ from the previous release's, which is 2.7 s: the server serves the oldest pull, so with equal
lengths an item that an old worker refuses can go back to that worker for minutes.
"""
PULL_BATCH = 64
MAX_UNACKNOWLEDGED = 200_000
"""Per consumer. Waiting retries count, though they hold no worker."""

Handler = Callable[[Item], Awaitable[float | None]]
"""Returns None when the log shows nothing left to do, or else the seconds after which to look again."""


def pause_after(error: Exception, session_id: str, attempts: int) -> float | None:
    """Log a handler's failure, and return the seconds after which to try again. None if the session is gone."""
    if isinstance(error, CommandError) and error.code == "not_found":
        return None
    expected = isinstance(error, CommandError)
    logger.warning("Work failed: %s", error, exc_info=not expected, extra={"session_id": session_id})
    return min(attempts, 30)


class Consumer:
    """A durable pull consumer that keeps a pull open while it has free slots, and renews the leases of its items."""

    def __init__(
        self, streams: Streams, names: Names, queue: QueueName, agent: str, handle: Handler, slots: Slots | int
    ) -> None:
        """Consumers may share `slots`. A number gives this one that many of its own."""
        self._streams, self._bus, self._handle = streams, streams.bus, handle
        self._slots = slots if isinstance(slots, Slots) else Slots(slots)
        self._stream, self._name = names.stream(queue), agent
        self._filter = names.subject(queue, agent, ">")
        self._puller = Puller(self._bus.nc, streams.api_prefix, self._stream, agent, self._take)
        self._held: dict[asyncio.Task[None], tuple[str, float]] = {}
        self._batch, self._handed_back = PULL_BATCH, False

    async def start(self) -> None:
        await self._ensure()
        await self._puller.open()
        self._slots.join()
        self._pulling, self._renewer = start_chore(self._keep_pulling), start_chore(self._renew)

    async def stop(self, drain_s: float) -> None:
        """Take no more. What has not finished in time is cancelled, and goes back to the queue."""
        self._pulling.cancel()
        await self._puller.close()
        try:
            if self._held:
                await asyncio.wait(self._held, timeout=drain_s)
        finally:
            for task in (*self._held, self._renewer):
                task.cancel()
            await asyncio.wait((*self._held, self._renewer, self._pulling))

    async def _ensure(self) -> None:
        settings = await self._streams.ensure_consumer(
            self._stream,
            self._name,
            filter_subject=self._filter,
            ack_wait=int(LEASE_S * 1e9),
            max_ack_pending=MAX_UNACKNOWLEDGED,
        )
        self._batch = min(PULL_BATCH, settings.get("max_batch") or PULL_BATCH)  # The server's max_request_batch.

    async def _keep_pulling(self) -> None:
        while True:
            share = await self._slots.wait_for_share(first_in_line=self._handed_back)
            self._handed_back = False
            if not await self._puller.pull(min(self._batch, share), wait_s=PULL_S, fill=True):
                with suppress(CommandError):
                    await self._ensure()

    def _take(self, message: Msg) -> None:
        if self._slots.take(more_queued=Delivery.of(message).pending > 0):
            task = asyncio.create_task(self._work(message))
            self._held[task] = message.reply, monotonic()
            task.add_done_callback(self._done)
        else:  # Another consumer's item took the last slot. Another process may have one free.
            self._bus.publish(message.reply, b"-NAK")
            self._handed_back = True

    def _done(self, task: "asyncio.Task[None]") -> None:
        del self._held[task]
        self._slots.give_back()

    async def _work(self, message: Msg) -> None:
        *_, session_id, lane = message.subject.split(".")
        again_s: float | None = 0
        try:
            again_s = await self._handle(Item(session_id, cast(Lane, lane)))
        except Exception as error:
            again_s = pause_after(error, session_id, Delivery.of(message).attempts)
        finally:
            verdict = b"+ACK" if again_s is None else b'-NAK {"delay":%d}' % (again_s * 1e9) if again_s > 0 else b"-NAK"
            self._bus.publish(message.reply, verdict)

    async def _renew(self) -> None:
        while True:
            await asyncio.sleep(RENEW_S / 4)
            now = monotonic()
            for task, (reply, renewed_at) in self._held.items():
                if now - renewed_at >= RENEW_S and not task.done():
                    self._bus.publish(reply, b"+WPI")
                    self._held[task] = reply, now
