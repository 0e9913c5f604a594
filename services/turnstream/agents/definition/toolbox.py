"""An agent's tools, connected and ready to call."""

import asyncio
import contextlib
import importlib
import importlib.util
import itertools
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import TYPE_CHECKING

from nats.aio.client import Client as Nats

from turnstream.agents.mcp.server import McpServer
from turnstream.agents.tools.remote import RemoteTool
from turnstream.protocol.errors import ConfigError
from turnstream.protocol.subjects import Subjects
from turnstream.protocol.tools import Tool
from turnstream.protocol.wire import clip

if TYPE_CHECKING:
    from turnstream.agents.mcp.client import McpConnection

MAX_REPORTED = 50
"""The report of tools that were left out has to fit in one message."""


class Toolbox:
    def __init__(self, own: Mapping[str, Tool], connections: Sequence["McpConnection"]) -> None:
        self._own, self._connections = own, connections

    async def tools(self) -> Mapping[str, Tool]:
        """The agent's own tools in the order given, then each MCP server's by name."""
        if not self._connections:
            return self._own
        tools = dict(self._own)
        for connection in self._connections:
            await connection.settle()
            tools |= {name: tool for name, tool in connection.tools.items() if name not in tools}
        return tools

    def left_out(self) -> dict[str, str]:
        """The MCP tools that the model is not offered, each with the reason."""
        reasons: dict[str, str] = {}
        taken = set(self._own)
        for connection in self._connections:
            reasons |= connection.left_out()
            reasons |= dict.fromkeys(sorted(taken & connection.tools.keys()), "Another tool has the same name")
            taken |= connection.tools.keys()
        return {name: clip(reason, 500) for name, reason in itertools.islice(reasons.items(), MAX_REPORTED)}


@contextlib.asynccontextmanager
async def open_toolbox(
    tools: Sequence[Tool | RemoteTool], servers: Sequence[McpServer], nc: Nats, subjects: Subjects
) -> AsyncIterator[Toolbox]:
    own = {tool.spec.name: tool._connect(nc, subjects) if isinstance(tool, RemoteTool) else tool for tool in tools}
    async with contextlib.AsyncExitStack() as stack:
        connections = [await _connection_to(server) for server in servers]
        for connection in connections:
            await stack.enter_async_context(connection.kept_open())
        yield Toolbox(own, connections)


async def _connection_to(server: McpServer) -> "McpConnection":
    if importlib.util.find_spec("mcp") is None:
        raise ConfigError(f"The MCP server {server.name!r} needs the MCP SDK. Install turnstream[mcp].")
    # The SDK takes about a second to import, which would stall every run in this process.
    module = await asyncio.to_thread(importlib.import_module, "turnstream.agents.mcp.client")
    connection: McpConnection = module.McpConnection(server)
    return connection
