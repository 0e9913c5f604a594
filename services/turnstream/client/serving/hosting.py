"""Serving tools from this process: as remote tools, or as those of a guest passed by value."""

import contextlib
import secrets
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Protocol

from nats.aio.client import Client as Nats
from nats.aio.msg import Msg
from typing_extensions import TypeVar

from turnstream.bus.nats_py import max_body_bytes
from turnstream.client.serving.tool_server import ToolServer, unsubscribe
from turnstream.protocol.commands import GuestRef
from turnstream.protocol.errors import ConfigError
from turnstream.protocol.subjects import Subjects
from turnstream.protocol.tools import GuestDefinition, Tool
from turnstream.protocol.wire import JsonObject, encode

if TYPE_CHECKING:
    from typing_extensions import TypeForm

_Output_co = TypeVar("_Output_co", covariant=True, default=Any)


class Guest(Protocol[_Output_co]):
    """An `Agent`."""

    @property
    def output_type(self) -> "TypeForm[_Output_co]": ...

    @property
    def output_schema(self) -> JsonObject | None: ...

    def _as_guest(
        self, nc: Nats, subjects: Subjects
    ) -> contextlib.AbstractAsyncContextManager[tuple[GuestDefinition, Mapping[str, Tool]]]: ...


@contextlib.asynccontextmanager
async def serve_tools(
    nc: Nats, subjects: Subjects, tools: Iterable[Tool], *, max_calls: int = 1_000, drain_s: float = 20
) -> AsyncIterator[None]:
    """Serve `@tool` functions as remote tools. Replicas share the calls, and leaving lets running ones finish."""
    served: dict[str, Tool] = {}
    for tool in tools:
        if not isinstance(tool, Tool):
            raise ConfigError(
                f"{getattr(tool, '__name__', type(tool).__name__)} cannot be served. Decorate a function with @tool."
            )
        if tool.durable:
            raise ConfigError(f"The durable tool {tool.spec.name!r} cannot be served. Give it to a hosted agent.")
        if served.setdefault(subjects.tool(tool.spec.name), tool) is not tool:
            raise ConfigError(f"Two tools are named {tool.spec.name!r}. Rename one with tool(function, name=...).")
    server = ToolServer(nc, subjects, max_calls)
    try:
        await server.start(served)
        yield
    finally:
        await server.stop(drain_s)


@contextlib.asynccontextmanager
async def serve_guest(nc: Nats, subjects: Subjects, session_id: str, agent: Guest) -> AsyncIterator[GuestRef]:
    """Serve an agent's definition and tools to one session's worker. Leaving cancels the calls still running."""
    token = secrets.token_hex(12)
    async with agent._as_guest(nc, subjects) as (definition, tools), contextlib.AsyncExitStack() as stack:
        body = encode(definition)
        if len(body) > max_body_bytes(nc):
            raise ConfigError(
                f"The guest's instructions and tool schemas have {len(body):,} bytes, and NATS carries "
                f"{max_body_bytes(nc):,}. Shorten them, or host the agent and address it by name."
            )

        async def describe(message: Msg) -> None:
            if message.reply:
                await nc.publish(message.reply, body)

        server = ToolServer(nc, subjects, max_calls=1_000)
        stack.push_async_callback(server.stop, drain_s=None)
        stack.push_async_callback(unsubscribe, await nc.subscribe(subjects.guest(session_id, token), cb=describe))
        await server.start({subjects.guest(session_id, token, name): tool for name, tool in tools.items()})
        yield GuestRef(name=definition.name, token=token)
