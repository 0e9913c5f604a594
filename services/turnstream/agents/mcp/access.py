"""How runs reach a server's tools: all on one connection, or each with its user's headers. It needs the `mcp` SDK."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from functools import partial

from mcp import types

from turnstream.agents.calling.containment import CallFailed
from turnstream.agents.mcp.client import McpConnection
from turnstream.agents.mcp.endpoint import Endpoint, Unauthorized
from turnstream.agents.mcp.pool import ConnectionPool
from turnstream.agents.mcp.server import Headers, McpServer, secrets_in
from turnstream.agents.mcp.tools import McpTool
from turnstream.protocol.tools import Tool, ToolContext
from turnstream.protocol.wire import JsonObject
from turnstream.secrecy import SECRETS

AskForHeaders = Callable[[], Awaitable[Headers | None]]

_SIGNED_OUT = "this user has not signed in to it"


class Access(ABC):
    """A server's tools as some runs have them. `outage` says why there are none."""

    def __init__(self, server: McpServer) -> None:
        self.server = server
        self.tools: Mapping[str, Tool] = {}
        self.outage: str | None = None
        self._listed: Mapping[str, McpTool] | None = None

    @abstractmethod
    async def refresh(self) -> None:
        """Bring `tools` up to date. It waits within bounds, and does not fail for a server that is down."""

    @abstractmethod
    async def _call(self, name: str, args: JsonObject, ctx: ToolContext) -> types.CallToolResult: ...

    async def _read(self, connection: McpConnection) -> None:
        """During an outage the tools stay as they were, so that the model's offer does not change."""
        await connection.settle()
        if not connection.outage and connection.tools is not self._listed:
            self._listed = connection.tools
            self.tools = {name: tool.through(self._call) for name, tool in connection.tools.items()}
        self.outage = None if self.tools else connection.outage

    def _did_not_run(self, reason: object) -> CallFailed:
        return CallFailed(f"The tool did not run: the MCP server {self.server.name} is unavailable ({reason}).")


class SharedAccess(Access):
    """One standing connection, for all of an agent's sessions."""

    def __init__(self, server: McpServer, headers: Headers) -> None:
        super().__init__(server)
        self.connection = McpConnection(Endpoint(server), headers)

    async def refresh(self) -> None:
        await self._read(self.connection)

    async def _call(self, name: str, args: JsonObject, ctx: ToolContext) -> types.CallToolResult:
        try:
            return await self.connection.call(name, args, ctx)
        except Unauthorized as error:
            raise self._did_not_run(error) from None


class UserAccess(Access):
    """One run's. It asks for its headers once, and once more after each 401."""

    def __init__(self, server: McpServer, pool: ConnectionPool, ask: AskForHeaders) -> None:
        super().__init__(server)
        self._pool, self._ask = pool, ask
        self._headers: Headers | None = None
        self._times_asked = 0
        self._asking = asyncio.Lock()

    async def refresh(self) -> None:
        """Only the first call connects. Later calls read what an open connection has heard since."""
        if not self._times_asked:
            for attempt in (0, 1):
                await self._ask_again(attempt)
                if not await self._list_is_refused():
                    break
        elif self._headers is not None and (connection := self._pool.find(self._headers)):
            await self._read(connection)
        elif self._headers is not None:
            SECRETS.add(secrets_in(self._headers), lasting=False)

    async def _list_is_refused(self) -> bool:
        if self._headers is None:
            self.outage = _SIGNED_OUT
            return False
        try:
            async with self._pool.use(self._headers) as connection:
                await self._read(connection)
                return connection.refused
        except CallFailed as no_room:
            self.outage = str(no_room)
            return False

    async def _ask_again(self, times_asked: int) -> None:
        """Parallel calls that meet the same 401 share one answer, since a refresh token may work only once."""
        async with self._asking:
            if self._times_asked == times_asked:
                self._headers = await self._ask()
                self._times_asked += 1
                SECRETS.add(secrets_in(self._headers or {}), lasting=False)

    async def _call(self, name: str, args: JsonObject, ctx: ToolContext) -> types.CallToolResult:
        times_asked = self._times_asked
        with contextlib.suppress(Unauthorized):
            return await self._call_once(name, args, ctx)
        await self._ask_again(times_asked)
        try:
            return await self._call_once(name, args, ctx)
        except Unauthorized as error:
            raise self._did_not_run(error) from None

    async def _call_once(self, name: str, args: JsonObject, ctx: ToolContext) -> types.CallToolResult:
        if self._headers is None:
            raise self._did_not_run(_SIGNED_OUT)
        async with contextlib.AsyncExitStack() as stack:
            try:
                connection = await stack.enter_async_context(self._pool.use(self._headers))
            except CallFailed as no_room:
                raise self._did_not_run(no_room) from None
            return await connection.call(name, args, ctx)


@contextlib.asynccontextmanager
async def opened(server: McpServer) -> AsyncIterator[SharedAccess | Callable[[AskForHeaders], UserAccess]]:
    """What all runs share, or, if the headers are a function, what gives each run its own access."""
    if callable(server.headers):
        async with contextlib.aclosing(ConnectionPool(Endpoint(server))) as pool:
            yield partial(UserAccess, server, pool)
    else:
        access = SharedAccess(server, server.headers)
        async with access.connection.kept_open():
            yield access
