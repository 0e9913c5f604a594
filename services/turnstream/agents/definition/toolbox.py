"""An agent's tools, connected and ready to call."""

import asyncio
import contextlib
import importlib
import importlib.util
import itertools
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from nats.aio.client import Client as Nats

from turnstream.agents.mcp.server import McpServer
from turnstream.agents.tools.remote import RemoteTool
from turnstream.protocol.errors import ConfigError
from turnstream.protocol.subjects import Subjects
from turnstream.protocol.tools import Tool
from turnstream.protocol.wire import clip

if TYPE_CHECKING:
    from turnstream.agents.mcp.access import Access, AskForHeaders, SharedAccess

_SignIn = Callable[["AskForHeaders"], "Access"]

MAX_REPORTED = 50
"""The report of tools that were left out has to fit in one message."""


class Toolbox:
    """`tools`, `outages` and `left_out` know only the MCP servers that all sessions share. `for_run` adds the rest."""

    def __init__(
        self, own: Mapping[str, Tool], servers: Sequence[tuple[McpServer, "SharedAccess | _SignIn"]] = ()
    ) -> None:
        self._own, self._servers = own, servers
        self._shared = [access for _, access in servers if not callable(access)]

    async def tools(self) -> Mapping[str, Tool]:
        return await RunToolbox(self._own, self._shared).tools()

    def outages(self) -> list[str]:
        return RunToolbox(self._own, self._shared).outages()

    def for_run(self, asking: Callable[[McpServer], "AskForHeaders"]) -> "RunToolbox":
        servers = [access(asking(server)) if callable(access) else access for server, access in self._servers]
        return RunToolbox(self._own, servers)

    def left_out(self) -> dict[str, str]:
        """The MCP tools that the model is not offered, each with the reason."""
        reasons: dict[str, str] = {}
        taken = set(self._own)
        for connection in (access.connection for access in self._shared):
            reasons |= connection.left_out()
            reasons |= dict.fromkeys(sorted(taken & connection.tools.keys()), "Another tool has the same name")
            taken |= connection.tools.keys()
        return {name: clip(reason, 500) for name, reason in itertools.islice(reasons.items(), MAX_REPORTED)}


class RunToolbox:
    def __init__(self, own: Mapping[str, Tool], servers: Sequence["Access"]) -> None:
        self._own, self._servers = own, servers

    async def tools(self) -> Mapping[str, Tool]:
        """The agent's own tools in the order given, then each MCP server's by name."""
        if not self._servers:
            return self._own
        for outcome in await asyncio.gather(*(access.refresh() for access in self._servers), return_exceptions=True):
            if outcome:
                raise outcome
        tools = dict(self._own)
        for access in self._servers:
            tools |= {name: tool for name, tool in access.tools.items() if name not in tools}
        return tools

    def outages(self) -> list[str]:
        """For the model: why it lacks the tools of some servers."""
        return [
            f"The MCP server {access.server.name} is unavailable ({access.outage})."
            for access in self._servers
            if access.outage
        ]


@contextlib.asynccontextmanager
async def open_toolbox(
    tools: Sequence[Tool | RemoteTool], servers: Sequence[McpServer], nc: Nats, subjects: Subjects
) -> AsyncIterator[Toolbox]:
    own = {tool.spec.name: tool._connect(nc, subjects) if isinstance(tool, RemoteTool) else tool for tool in tools}
    if not servers:
        yield Toolbox(own)
        return
    if importlib.util.find_spec("mcp") is None:
        raise ConfigError(f"The MCP server {servers[0].name!r} needs the MCP SDK. Install turnstream[mcp].")
    # The SDK takes about a second to import, which would stall every run in this process.
    module = await asyncio.to_thread(importlib.import_module, "turnstream.agents.mcp.access")
    async with contextlib.AsyncExitStack() as stack:
        yield Toolbox(own, [(server, await stack.enter_async_context(module.opened(server))) for server in servers])
