"""Runs uvicorn in a process that already has its own event loop, signals and logging."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from turnstream.chores import start_chore

GRACE_S = 2
"""How long a response may still be written after the services have stopped."""
KEEP_ALIVE_S = 75
"""Longer than a load balancer's usual 60 s, so that it never reuses a connection as we close it."""


_Ends = tuple[tuple[str, int], tuple[str, int]]
"""The peer's address and ours, which together name a connection."""

_in_our_server = ContextVar("in_our_server", default=False)


class Connection(asyncio.Protocol):
    """Stands between a socket and uvicorn, and cuts off a peer that sends no request or reads nothing.

    uvicorn would keep that peer's socket and buffer for ever.
    """

    def __init__(self, connections: dict[_Ends, "Connection"], **for_uvicorn: Any) -> None:
        # uvicorn's other parser drops the body of a request that offers HTTP/2.
        self._http: asyncio.Protocol = H11Protocol(**for_uvicorn)
        self._connections = connections
        self.requests_begun = self.requests_ended = 0
        self._stalled_on: tuple[int, int] | None = None
        """The requests and the unsent bytes at the last check, if it was then the peer's turn to send or read."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        peer, ours = (transport.get_extra_info(end) or () for end in ("peername", "sockname"))
        self._ends = cast(_Ends, (peer[:2], ours[:2]))
        self._connections[self._ends] = self
        self._http.connection_made(transport)
        self._abort_if_stalled()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._connections.pop(self._ends, None)
        self._http.connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._http.data_received(data)

    def pause_writing(self) -> None:
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._stalled_on = None
        self._http.resume_writing()

    def _abort_if_stalled(self) -> None:
        before, unsent_bytes = self._stalled_on, self.transport.get_write_buffer_size()
        responding = self.requests_begun > self.requests_ended
        self._stalled_on = None if responding and not unsent_bytes else (self.requests_begun, unsent_bytes)
        self._timer = asyncio.get_running_loop().call_later(KEEP_ALIVE_S, self._abort_if_stalled)
        if before and before == self._stalled_on:
            self.transport.abort()


class Peers:
    """The connections of one server. As the application's outermost layer, it tells each when it is being answered."""

    def __init__(self, app: ASGIApp) -> None:
        self._app, self._connections = app, dict[_Ends, Connection]()
        self.protocol = cast(type[asyncio.Protocol], partial(Connection, self._connections))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not (connection := self._connections.get((scope["client"], scope["server"]))):
            return await self._app(scope, receive, send)  # The peer has already gone.
        connection.requests_begun += 1
        try:
            await self._app(scope, receive, send)
        finally:
            connection.requests_ended += 1

    def cut_off(self) -> None:
        for connection in list(self._connections.values()):
            connection.transport.abort()


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Java's client offers HTTP/2 with each request, and it is normal to decline. Other servers' lines are kept."""
    return not (_in_our_server.get() and str(record.msg).startswith(("Unsupported upgrade", "No supported WebSocket")))


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


@asynccontextmanager
async def serve_http(app: ASGIApp, listener: socket.socket) -> AsyncIterator[None]:
    peers = Peers(app)
    config = uvicorn.Config(
        peers,
        http=peers.protocol,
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
    logging.getLogger("uvicorn.error").addFilter(_is_worth_logging)

    async def serve() -> None:
        _in_our_server.set(True)
        await server.serve([listener])

    serving = start_chore(serve)
    try:
        yield
    finally:
        server.should_exit = True
        await asyncio.wait([serving], timeout=GRACE_S)
        peers.cut_off()
        await serving
