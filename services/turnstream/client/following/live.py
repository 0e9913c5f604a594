"""A session's live subjects, heard into a bounded buffer."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import msgspec
import nats.errors
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from turnstream.client.requests import Requester, check_session_id
from turnstream.protocol.wire import JsonObject

MAX_BUFFERED_EVENTS = 10_000
MAX_BUFFERED_BYTES = 16_000_000
SILENCE_S = 3


class Listener:
    """What was heard, oldest first. It may have holes: the log is there to fill them."""

    def __init__(self, requester: Requester) -> None:
        self._requester = requester
        self._buffer: deque[bytes] = deque()
        self._size_bytes = 0
        self._arrived = asyncio.Event()
        self._reconnects = requester.nc.stats["reconnects"]

    async def hear(self, message: Msg) -> None:
        self._buffer.append(message.data)
        self._size_bytes += len(message.data)
        # Drop the oldest: the newest tell a slow reader how far it must read in the log.
        while len(self._buffer) > MAX_BUFFERED_EVENTS or self._size_bytes > MAX_BUFFERED_BYTES:
            self._size_bytes -= len(self._buffer.popleft())
        self._arrived.set()

    def take(self) -> JsonObject | None:
        while self._buffer:
            data = self._buffer.popleft()
            self._size_bytes -= len(data)
            with suppress(msgspec.DecodeError):
                event = msgspec.json.decode(data, type=JsonObject)
                if isinstance(event.get("type"), str) and isinstance(event.get("seq", event.get("after")), int):
                    return event
        return None

    async def wait(self) -> bool:
        """Wait for something to take. False after a reconnect or a silence: the log may then have more."""
        give_up = time.monotonic() + SILENCE_S
        while not self._buffer:
            self._requester.check_open()
            reconnects = self._requester.nc.stats["reconnects"]
            if reconnects != self._reconnects or time.monotonic() >= give_up:
                self._reconnects = reconnects
                return False
            self._arrived.clear()
            timer = asyncio.get_running_loop().call_later(SILENCE_S / 6, self._arrived.set)
            try:
                await self._arrived.wait()
            finally:
                timer.cancel()
        return True


@asynccontextmanager
async def listen(requester: Requester, session_id: str, *event_types: str) -> AsyncIterator[Listener]:
    """Hear these types, or `*`. The server takes the subscription before any later request of this connection."""
    check_session_id(session_id)
    requester.check_open()
    listener = Listener(requester)
    async with AsyncExitStack() as stack:
        for event_type in event_types:
            subscription = await requester.nc.subscribe(
                requester.subjects.live(session_id, event_type), cb=listener.hear
            )
            stack.push_async_callback(_unsubscribe, subscription)
        yield listener


async def _unsubscribe(subscription: Subscription) -> None:
    with suppress(nats.errors.Error):  # A closed connection has none left.
        await subscription.unsubscribe()
