"""The requests in progress: how much they may hold, and when they are cut short."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from functools import partial

from starlette.requests import ClientDisconnect, Request

from turnstream.pools import Held, Pool
from turnstream.protocol.errors import CommandError
from turnstream.protocol.limits import MAX_REQUEST_BYTES, MAX_WAIT_S
from turnstream.protocol.wire import JsonObject, parse_object

MAX_OPEN_REQUESTS = 20_000
MAX_HELD_BYTES = 8 * MAX_REQUEST_BYTES
UPLOAD_S = 120
FILE_WINDOW_BYTES = 2_000_000
"""About how much of a large file is in memory while it passes through."""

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
                raise _incomplete() from None
            yield body

    @contextmanager
    def room_for_file(self, size_bytes: int) -> Iterator[None]:
        """A place for a request that streams so many bytes of a file."""
        with self._requests.take(), self._bytes.take(min(size_bytes, FILE_WINDOW_BYTES)):
            yield

    @asynccontextmanager
    async def file_body(self, request: Request, for_s: float) -> AsyncIterator[AsyncIterator[bytes]]:
        """The body as it arrives. Reading it fails if the caller leaves, so nothing else has to watch for that."""
        with self.room_for_file(int(request.headers.get("content-length", FILE_WINDOW_BYTES))):
            async with self._interruptible(for_s, _never):
                yield _chunks(request)

    def while_wanted(self, request: Request, for_s: float) -> AbstractAsyncContextManager[None]:
        """Cut the block short, as `unavailable`, when the caller leaves, the time is up or the gateway stops."""
        return self._interruptible(for_s, partial(_expire_when_gone, request))

    @asynccontextmanager
    async def _interruptible(
        self, for_s: float, watch: Callable[[asyncio.Timeout], Coroutine[None, None, None]]
    ) -> AsyncIterator[None]:
        if self._stopping:
            raise _interrupted()
        place = self._requests.take()
        try:
            async with asyncio.timeout(min(for_s, _LONGEST_S)) as timeout:
                disconnect_watch = asyncio.create_task(watch(timeout))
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


async def _chunks(request: Request) -> AsyncIterator[bytes]:
    stream = request.stream()
    try:
        while chunk := await asyncio.wait_for(anext(stream, b""), UPLOAD_S):
            yield chunk
    except (TimeoutError, ClientDisconnect):
        raise _incomplete() from None


async def _never(_: asyncio.Timeout) -> None:
    await asyncio.Future()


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


def _incomplete() -> CommandError:
    return CommandError("invalid_request", "The body did not arrive whole. Send it again.")


def _interrupted() -> CommandError:
    return CommandError(
        "unavailable",
        "The gateway is stopping, or the token expired. The command may still take effect: "
        "send it again with the same requestId.",
    )
