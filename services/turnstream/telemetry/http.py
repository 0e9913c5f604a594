"""Runs uvicorn in a process that already has its own event loop, signals and logging."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

GRACE_S = 2
"""How long a response may still be written after the services have stopped."""
KEEP_ALIVE_S = 75
"""Longer than a load balancer's usual 60 s, so that it never reuses a connection as we close it."""


class Connection(H11Protocol):
    """Cuts off a peer that sends no request, or reads nothing. uvicorn would keep its socket and buffer for ever.

    It extends the h11 protocol, since uvicorn's other parser drops the body of a request that offers HTTP/2.
    """

    _stalled_on: object = None
    """The request and the count of unsent bytes at the last check, if it was then the peer's turn to send or read."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._abort_if_stalled()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def resume_writing(self) -> None:
        self._stalled_on = None
        super().resume_writing()

    def shutdown(self) -> None:
        self._timer.cancel()
        self._timer: asyncio.TimerHandle = self.loop.call_later(GRACE_S, self.transport.abort)
        super().shutdown()

    def _abort_if_stalled(self) -> None:
        unsent_bytes = self.transport.get_write_buffer_size()
        responding = self.cycle and not self.cycle.response_complete
        before = self._stalled_on
        self._stalled_on = None if responding and not unsent_bytes else (self.cycle, unsent_bytes)
        self._timer = self.loop.call_later(KEEP_ALIVE_S, self._abort_if_stalled)
        if before and before == self._stalled_on:
            self.transport.abort()

    def _unsupported_upgrade_warning(self) -> None:
        """Log nothing: Java's client offers HTTP/2 with each request, and it is normal to decline."""


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


@asynccontextmanager
async def serve_http(app: ASGIApp, listener: socket.socket) -> AsyncIterator[None]:
    config = uvicorn.Config(
        app,
        http=Connection,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,  # A query string may hold a token.
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_S,
        timeout_graceful_shutdown=GRACE_S + 1,
    )
    server = _Server(config)
    serving = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        server.should_exit = True
        await serving
