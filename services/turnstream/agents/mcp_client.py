"""A standing connection to an MCP server, and its tools. This module needs the optional `mcp` SDK."""

import asyncio
import contextlib
import hashlib
import logging
import os
import re
import sys
from collections.abc import AsyncIterator
from typing import Any

import httpx2
import mcp
from mcp import types
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError

from turnstream.agents.calling import CallFailed, describe
from turnstream.agents.mcp_server import McpServer
from turnstream.agents.results import as_reply, plain_json
from turnstream.agents.schemas import Schema
from turnstream.agents.tools import GuardedTool
from turnstream.protocol.errors import ConfigError
from turnstream.protocol.limits import MAX_REQUEST_BYTES
from turnstream.protocol.messages import Content, ImageContent, TextContent
from turnstream.protocol.subjects import NAME
from turnstream.protocol.tools import Tool, ToolContext, ToolReply, ToolSpec
from turnstream.protocol.wire import JsonObject, clip, encode, valid_text

log = logging.getLogger(__name__)

CONNECT_S = 60.0
"""How long a server may take to start. Package runners download it first."""

WAIT_S = 15.0
"""How long a run waits for a server that is not connected."""

REFRESH_S = 30.0
MAX_PAGES = 100


class McpConnection:
    """`tools` outlive an outage, so that a server's restart does not change what the model is offered."""

    def __init__(self, server: McpServer) -> None:
        self.server = server
        self.tools: dict[str, Tool] = {}
        self._secrets = {name: _secret(server, name) for name in [*server.pass_env, server.token_env] if name}
        self._listed: list[types.Tool] = []
        self._client: mcp.Client | None = None
        self._connected = asyncio.Event()
        self._tried = asyncio.Event()
        self._wake = asyncio.Event()
        self._fault = "it is still starting"

    @contextlib.asynccontextmanager
    async def kept_open(self) -> AsyncIterator[None]:
        # One task owns the connection, because the SDK's cancel scopes must be left by the task that entered them.
        keeper = asyncio.create_task(self._keep())
        try:
            yield
        finally:
            keeper.cancel()
            await asyncio.wait([keeper])

    async def first_attempt(self) -> None:
        if not self._tried.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._tried.wait(), WAIT_S)
            self._tried.set()

    async def call(self, name: str, args: JsonObject, ctx: ToolContext) -> ToolReply:
        async def report(progress: float, total: float | None, message: str | None) -> None:
            await ctx.progress(message or (f"{progress:g} of {total:g}" if total else f"{progress:g}"))

        client = await self._answering_client()
        try:
            return _reply(await client.call_tool(name, args, progress_callback=report))
        except Exception as error:
            if isinstance(error, MCPError) and not isinstance(error, ConnectionClosedError):
                raise CallFailed(self._describe(error)) from None
            self._wake.set()  # The keeper checks whether the connection failed, or only this call.
            raise CallFailed(
                f"The MCP server {self.server.name} failed during the call, so its outcome is unknown: "
                f"{self._describe(error)}"
            ) from None

    async def _answering_client(self) -> mcp.Client:
        """A server that died while idle shows only when asked. Ask something harmless, so that no call is in doubt."""
        loop = asyncio.get_running_loop()
        give_up_at = loop.time() + WAIT_S
        while loop.time() < give_up_at:
            if client := self._client:
                try:
                    await client.list_tools()
                    return client
                except Exception as error:
                    self._drop(client, error)
            self._wake.set()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(give_up_at):
                    await self._connected.wait()
        raise CallFailed(f"The tool did not run: the MCP server {self.server.name} is unavailable ({self._fault}).")

    def _drop(self, client: mcp.Client | None, error: BaseException) -> None:
        if client is self._client:
            if (fault := self._describe(error)) != self._fault:
                log.warning("The MCP server %s is unavailable, and will be tried again: %s", self.server.name, fault)
            self._client, self._fault = None, fault
            self._connected.clear()
            self._wake.set()

    async def _keep(self) -> None:
        delay_s = 0.1
        while True:
            try:
                async with asyncio.timeout(CONNECT_S) as connecting, self._connect() as client:
                    await self._list(client)
                    connecting.reschedule(None)
                    self._client = client
                    self._connected.set()
                    self._tried.set()
                    delay_s = 0.1
                    await self._follow(client)
            except Exception as error:
                self._drop(self._client, error)
            if (task := asyncio.current_task()) and task.cancelling():
                return  # A failure while closing took the place of the cancellation.
            self._tried.set()
            await asyncio.sleep(delay_s)
            delay_s = min(delay_s * 2, 5.0)

    async def _follow(self, client: mcp.Client) -> None:
        """Keep the list of tools fresh until the connection is dropped."""
        while True:
            self._wake.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(REFRESH_S):
                    await self._wake.wait()
            if self._client is client:
                async with asyncio.timeout(self.server.timeout_s + WAIT_S):  # It may be busy with a call.
                    await self._list(client)
            if self._client is not client:
                return

    @contextlib.asynccontextmanager
    async def _connect(self) -> AsyncIterator[mcp.Client]:
        server = self.server
        async with contextlib.AsyncExitStack() as stack:
            if server.url:
                headers = {"Authorization": f"Bearer {self._secrets[server.token_env]}"} if server.token_env else {}
                http = httpx2.AsyncClient(headers=headers, timeout=httpx2.Timeout(WAIT_S, read=None, pool=None))
                transport = streamable_http_client(
                    server.url,
                    http_client=await stack.enter_async_context(http),
                    max_sse_event_size=MAX_REQUEST_BYTES,
                    keep_open_on_network_error=True,
                )
            else:
                process = mcp.StdioServerParameters(
                    command=str(server.command),
                    args=list(server.args),
                    cwd=server.cwd,
                    env={**server.env, **self._secrets},
                )
                # The child inherits a descriptor, which a replaced sys.stderr may not have.
                transport = stdio_client(process, errlog=sys.__stderr__ or sys.stderr)
            yield await stack.enter_async_context(mcp.Client(transport, cache=None, validate_tool_results=False))

    async def _list(self, client: mcp.Client) -> None:
        listed: list[types.Tool] = []
        cursor = None
        for _ in range(MAX_PAGES):
            page = await client.list_tools(cursor=cursor)
            listed += page.tools
            if not (cursor := page.next_cursor):
                break
        listed.sort(key=lambda described: described.name)
        if listed == self._listed:
            return
        tools: dict[str, Tool] = {}
        for described in listed:
            try:
                tool = _McpTool(self, described)
                tools[tool.spec.name] = tool
            except ValueError as error:
                log.warning(
                    "Left out %r of the MCP server %s, for its schema: %s", described.name, self.server.name, error
                )
        if isinstance(self.server.approval, list):
            for name in set(self.server.approval) - {described.name for described in listed}:
                log.warning("approval names %r, but the MCP server %s has no such tool.", name, self.server.name)
        self._listed, self.tools = listed, tools

    def _describe(self, error: BaseException) -> str:
        text = describe(error)
        for secret in filter(None, [self.server.url, *self._secrets.values()]):
            text = text.replace(secret, "[hidden]")
        return clip(text, 2_000)


class _McpTool(GuardedTool):
    def __init__(self, connection: McpConnection, described: types.Tool) -> None:
        server, hints = connection.server, described.annotations or types.ToolAnnotations()
        self._connection, self._name = connection, described.name
        self.spec = ToolSpec(
            name=_model_facing_name(server.name, described.name),
            description=valid_text(described.description or described.title or ""),
            schema=plain_json(described.input_schema),
            timeout_s=server.timeout_s,
            approval=server.approval if isinstance(server.approval, bool) else described.name in server.approval,
            approval_timeout_s=server.approval_timeout_s,
            at_most_once=not (hints.read_only_hint or hints.idempotent_hint),
        )
        self._schema = Schema(self.spec.schema)

    def check(self, args: JsonObject) -> str | None:
        problems = self._schema.problems(args)
        return self._invalid(problems) if problems else None

    async def _run(self, args: JsonObject, ctx: ToolContext) -> ToolReply:
        return as_reply(await self._connection.call(self._name, args, ctx))


def _secret(server: McpServer, variable: str) -> str:
    value = os.environ.get(variable, "")
    if variable == server.token_env:
        value = value.strip()
        if not (value.isascii() and value.isprintable()):
            raise ConfigError(f"{variable} holds characters that no token has. Set it to the bare token.")
    if not value:
        raise ConfigError(f"The MCP server {server.name!r} needs the environment variable {variable}. Set it.")
    return value


def _model_facing_name(server: str, tool: str) -> str:
    """MCP allows names that providers refuse. A digest keeps such names apart once they are simplified."""
    name = f"{server}__{tool}"
    if NAME.fullmatch(name):
        return name
    digest = hashlib.sha256(valid_text(name).encode()).hexdigest()[:8]
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', name)[:55]}_{digest}"


def _reply(result: types.CallToolResult) -> ToolReply:
    content = [_block(block) for block in result.content]
    if not content and result.structured_content is not None:
        content = [TextContent(text=encode(plain_json(result.structured_content)).decode())]
    return ToolReply(content=content, details=result.structured_content, is_error=result.is_error)


def _block(block: Any) -> Content:
    match block:
        case types.TextContent(text=text) | types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
            return TextContent(text=text)
        case types.ImageContent():
            return ImageContent(data=block.data, mime_type=block.mime_type)
        case types.EmbeddedResource(resource=types.BlobResourceContents(mime_type=str(kind), blob=data)) if (
            kind.startswith("image/")
        ):
            return ImageContent(data=data, mime_type=kind)
        case types.ResourceLink():
            return TextContent(text=f"[{block.name}]({block.uri})")
    return TextContent(text=f"[Content of type {block.type} was left out: only text and images can be passed on.]")
