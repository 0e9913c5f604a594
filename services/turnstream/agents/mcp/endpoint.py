"""How an MCP server is reached: over HTTP, or as a child process. This module needs the optional `mcp` SDK."""

import contextlib
import json
import os
import sys
from collections.abc import AsyncIterator, Callable
from functools import cached_property, partial
from ssl import SSLContext

import httpx2
import mcp
from mcp.client.oauth import OAuthError
from mcp.client.session import MessageHandlerFnT
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

from turnstream.agents.mcp.server import Headers, McpServer
from turnstream.agents.mcp.tools import KnownTools, isolate_malformed_tools
from turnstream.protocol.errors import ConfigError
from turnstream.protocol.limits import MAX_REQUEST_BYTES
from turnstream.secrecy import SECRETS

_HTTP_TIMEOUT_S = 15.0


class Unauthorized(OAuthError):
    """The server answered a request with 401, and so did not act on it. The SDK hands this to the request's caller."""

    def __init__(self) -> None:
        super().__init__("it refused the credentials, with HTTP 401")


class Endpoint:
    """What all connections to one server share."""

    def __init__(self, server: McpServer) -> None:
        self.server, self.known_tools = server, KnownTools(server)
        self.variables = {name: _secret(server, name) for name in [*server.pass_env, server.token_env] if name}
        SECRETS.add(server._secrets())

    @cached_property
    def tls(self) -> SSLContext:
        return httpx2.create_ssl_context()

    @contextlib.asynccontextmanager
    async def connect(
        self, headers: Headers, on_message: MessageHandlerFnT, on_refusal: Callable[[bool], None]
    ) -> AsyncIterator[mcp.Client]:
        """`on_refusal` is told after each request over HTTP whether the server answered it with 401."""
        server, variables = self.server, self.variables
        async with contextlib.AsyncExitStack() as stack:
            if server.url:
                token = {"authorization": f"Bearer {variables[server.token_env]}"} if server.token_env else {}
                http = httpx2.AsyncClient(
                    headers={**token, **headers},
                    timeout=httpx2.Timeout(_HTTP_TIMEOUT_S, read=None, pool=None),
                    verify=self.tls,
                    event_hooks={"response": [partial(_check_status, on_refusal)]},
                )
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
                    env={**server.env, **variables},
                )
                # The child needs a real file descriptor, and a notebook or a test may have replaced sys.stderr.
                transport = stdio_client(process, errlog=sys.__stderr__ or sys.stderr)
            client = mcp.Client(
                transport,
                cache=None,
                validate_tool_results=False,
                message_handler=on_message,
                middleware=[isolate_malformed_tools],
            )
            yield await stack.enter_async_context(client)


async def _check_status(on_refusal: Callable[[bool], None], response: httpx2.Response) -> None:
    """The SDK would hide a 401 among other failures. One for a stream or a notification says nothing of a call."""
    request = response.request
    if response.status_code == 401 and request.method == "POST":
        if {"id", "method"} <= json.loads(request.content).keys():
            on_refusal(True)
            raise Unauthorized
    elif request.method == "POST":
        on_refusal(False)


def _secret(server: McpServer, variable: str) -> str:
    value = os.environ.get(variable, "")
    if variable == server.token_env:
        value = value.strip()
        if not (value.isascii() and value.isprintable()):
            raise ConfigError(f"{variable} holds characters that no token has. Set it to the bare token.")
    if not value:
        raise ConfigError(f"The MCP server {server.name!r} needs the environment variable {variable}. Set it.")
    return value
