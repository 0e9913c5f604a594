"""A server's connections, one for each set of headers. This module needs the optional `mcp` SDK."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass

from turnstream.agents.calling.containment import CallFailed
from turnstream.agents.mcp import client
from turnstream.agents.mcp.client import McpConnection
from turnstream.agents.mcp.endpoint import Endpoint
from turnstream.agents.mcp.server import Headers
from turnstream.pools import Held, Pool

MAX_CONNECTIONS = 128
IDLE_S = 60.0
ROOM_WAIT_S = 60.0
"""How long a run waits while all the connections that it may have are in use."""
_HURRIED_CLOSE_S = 0.1

_Key = frozenset[tuple[str, str]]


@dataclass
class _Pooled:
    """While it has `users` it holds a `place`. Otherwise it has a timer that closes it."""

    connection: McpConnection
    keeper: asyncio.Task[None]
    users: int = 0
    place: Held | None = None
    timer: asyncio.TimerHandle | None = None


class ConnectionPool:
    """A connection is in use only while it connects or calls. An idle one gives way as soon as its room is needed."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._places = Pool("MCP connections", MAX_CONNECTIONS)
        self._open: dict[_Key, _Pooled] = {}  # Those that were last used longest ago come first.
        self._closing: set[asyncio.Task[None]] = set()

    def find(self, headers: Headers) -> McpConnection | None:
        pooled = self._open.get(frozenset(headers.items()))
        return pooled.connection if pooled else None

    @contextlib.asynccontextmanager
    async def use(self, headers: Headers) -> AsyncIterator[McpConnection]:
        """Raises CallFailed if no room comes free in time."""
        key = frozenset(headers.items())
        pooled = await self._take(key, headers)
        try:
            yield pooled.connection
        finally:
            pooled.users -= 1
            if not pooled.users and self._open.get(key) is pooled:
                self._rest(key, pooled)

    async def aclose(self) -> None:
        for key in list(self._open):
            self._close(key)
        await asyncio.gather(*self._closing)

    async def _take(self, key: _Key, headers: Headers) -> _Pooled:
        if not ((pooled := self._open.get(key)) and pooled.users):
            place = await self._free_place()
            pooled = self._open.get(key) or self._connect(key, headers)
            if pooled.users:  # Another of this user's runs came first.
                place.release()
            else:
                pooled.place = place
        if pooled.timer:
            pooled.timer.cancel()
        pooled.users += 1
        return pooled

    async def _free_place(self) -> Held:
        try:
            async with asyncio.timeout(ROOM_WAIT_S):
                return await self._places.wait()
        except TimeoutError:
            raise CallFailed("this worker has no connection to spare, so try again later") from None

    def _connect(self, key: _Key, headers: Headers) -> _Pooled:
        if len(self._open) >= MAX_CONNECTIONS:  # The caller has a place, so one of them is idle.
            self._close(next(other for other, pooled in self._open.items() if not pooled.users))
        connection = McpConnection(self._endpoint, headers)
        self._open[key] = _Pooled(connection, connection.open())
        return self._open[key]

    def _rest(self, key: _Key, pooled: _Pooled) -> None:
        assert pooled.place
        self._open[key] = self._open.pop(key)
        if pooled.connection.refused:  # Or it would keep reconnecting with credentials that have expired.
            self._close(key)
        else:
            pooled.timer = asyncio.get_running_loop().call_later(IDLE_S, self._close, key)
        pooled.place.release()

    def _close(self, key: _Key) -> None:
        """In the background, since one user's slow server must not keep the next user waiting."""
        pooled = self._open.pop(key)
        if pooled.timer:
            pooled.timer.cancel()
        grace_s = client.CLOSE_S if len(self._closing) < MAX_CONNECTIONS // 4 else _HURRIED_CLOSE_S
        self._closing.add(task := asyncio.create_task(client.close(pooled.keeper, grace_s)))
        task.add_done_callback(self._closing.discard)
