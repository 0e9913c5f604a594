"""The requests in progress: how much they may hold, and when they are cut short."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.requests import ClientDisconnect, Request

from turnstream.pools import Held, Pool
from turnstream.protocol.errors import CommandError
from turnstream.protocol.limits import MAX_REQUEST_BYTES, MAX_WAIT_S
from turnstream.protocol.wire import JsonObject, parse_object

MAX_OPEN_REQUESTS = 20_000
MAX_HELD_BYTES = 8 * MAX_REQUEST_BYTES
UPLOAD_S = 120

_LONGEST_S = 24 * MAX_WAIT_S
_STOP_S = 2


class OpenRequests:
    def __init__(self) -> None:
        self._open: dict[asyncio.Task[None], asyncio.Timeout] = {}
        self._requests, self._bytes = Pool("requests", MAX_OPEN_REQUESTS), Pool("uploads", MAX_HELD_BYTES)
        self._stopping = False

    @asynccontextmanager
    async def body(self, request: Request) -> AsyncIterator[JsonObject]:
        """The request's JSON object, whose size counts toward the replica's limit for the length of the block."""
        with self._bytes.take(0) as held:
            try:
                with self._requests.take():
                    async with asyncio.timeout(UPLOAD_S):
                        body = parse_object(await _receive(request, held))
            except (TimeoutError, ClientDisconnect):
                raise CommandError("invalid_request", "The body did not arrive whole. Send it again.") from None
            yield body

    @asynccontextmanager
    async def while_wanted(self, request: Request, for_s: float) -> AsyncIterator[None]:
        """Cut the block short, as `unavailable`, when the caller leaves, the time is up or the gateway stops."""
        if self._stopping:
            raise _interrupted()
        place = self._requests.take()
        try:
            async with asyncio.timeout(min(for_s, _LONGEST_S)) as timeout:
                disconnect_watch = asyncio.create_task(_expire_when_gone(request, timeout))
                self._open[disconnect_watch] = timeout
                try:
                    yield
                finally:
                    del self._open[disconnect_watch]
                    disconnect_watch.cancel()
        except TimeoutError:
            raise _interrupted() from None
        finally:
            place.release()

    async def stop(self) -> None:
        self._stopping = True
        for timeout in self._open.values():
            _expire(timeout)
        if self._open:
            await asyncio.wait(self._open, timeout=_STOP_S)


async def _receive(request: Request, held: Held) -> bytes:
    _check_size(int(request.headers.get("content-length", 0)))
    data = bytearray()
    async for chunk in request.stream():
        _check_size(len(data) + len(chunk))
        held.add(len(chunk))
        data += chunk
    return bytes(data)


async def _expire_when_gone(request: Request, timeout: asyncio.Timeout) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    _expire(timeout)
    await asyncio.Future()  # `while_wanted` cancels this task when its block ends, and `stop` waits for that.


def _expire(timeout: asyncio.Timeout) -> None:
    if not timeout.expired():
        timeout.reschedule(0)


def _check_size(size_bytes: int) -> None:
    if size_bytes > MAX_REQUEST_BYTES:
        raise CommandError("too_large", f"The body is over the limit of {MAX_REQUEST_BYTES:,} bytes. Send less.")


def _interrupted() -> CommandError:
    return CommandError(
        "unavailable",
        "The gateway is stopping, or the token expired. The command may still take effect: "
        "send it again with the same requestId.",
    )
