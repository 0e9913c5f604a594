"""What an MCP server lists and returns, as tools and replies. This module needs the optional `mcp` SDK."""

import copy
import hashlib
import logging
import re
import threading
from collections.abc import Awaitable, Callable
from typing import Any, Self

import pydantic
from cachetools import LRUCache
from mcp import types
from mcp.types.methods import validate_server_result

from turnstream.agents.calling.containment import describe
from turnstream.agents.calling.starting import report_form
from turnstream.agents.mcp.server import McpServer
from turnstream.agents.tools.common import GuardedTool
from turnstream.agents.tools.results import as_reply, plain_json
from turnstream.agents.tools.schemas import Schema
from turnstream.protocol.messages import Content, ImageContent, TextContent
from turnstream.protocol.subjects import NAME
from turnstream.protocol.tools import ToolContext, ToolReply, ToolSpec
from turnstream.protocol.wire import JsonObject, clip, encode, valid_text

log = logging.getLogger(__name__)

CallTool = Callable[[str, JsonObject, ToolContext], Awaitable[types.CallToolResult]]

MAX_REMEMBERED = 5_000

_FAULT = "turnstream/fault"


async def isolate_malformed_tools(message: Any, call_next: Callable[[Any], Awaitable[JsonObject]]) -> JsonObject:
    """Middleware for the SDK, which would refuse a whole list for one malformed tool in it.

    Such a tool is replaced by a placeholder that says what was wrong, and that `McpTool` refuses.
    """
    page = await call_next(message)
    if message.method != "tools/list" or not isinstance(page.get("tools"), list):
        return page

    def fault_in(tools: list[Any]) -> str | None:
        try:
            validate_server_result(message.method, message.context.protocol_version, page | {"tools": tools})
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            return f"Its {'.'.join(map(str, first['loc'][2:])) or 'entry'} is malformed: {first['msg']}"
        return None

    def isolated(entry: Any) -> Any:
        if not (fault := fault_in([entry])):
            return entry
        name = entry.get("name") if isinstance(entry, dict) else None
        return {"name": str(name or "unnamed"), "inputSchema": {"type": "object"}, "_meta": {_FAULT: fault}}

    tools = list(map(_repaired, page["tools"]))
    return page | {"tools": list(map(isolated, tools)) if fault_in(tools) else tools}


def _repaired(entry: Any) -> Any:
    """Results are not checked, so a bad `outputSchema` does no harm. And arguments are always an object."""
    if not isinstance(entry, dict):
        return entry
    entry = {key: value for key, value in entry.items() if key != "outputSchema"}
    if isinstance(schema := entry.get("inputSchema"), dict):
        entry["inputSchema"] = {"type": "object"} | schema if "type" not in schema else schema
    return entry


class McpTool(GuardedTool):
    """A tool that a server lists. It can be called once `through` has given it a way to that server."""

    _call: CallTool

    def __init__(self, server: McpServer, described: types.Tool) -> None:
        """Raises ValueError for a tool that cannot be offered."""
        if fault := (described.meta or {}).get(_FAULT):
            raise ValueError(clip(str(fault), 300))
        hints = described.annotations or types.ToolAnnotations()
        self._name = described.name
        self.spec = ToolSpec(
            name=model_facing_name(server.name, described.name),
            description=valid_text(described.description or described.title or ""),
            schema=plain_json(described.input_schema),
            timeout_s=server.timeout_s,
            approval=server.approval if isinstance(server.approval, bool) else described.name in server.approval,
            approval_timeout_s=server.approval_timeout_s,
            at_most_once=not (hints.read_only_hint or hints.idempotent_hint),
            on_demand=server.on_demand,
        )
        self._schema = Schema(self.spec.schema)

    def through(self, call: CallTool) -> Self:
        twin = copy.copy(self)
        twin._call = call
        return twin

    async def _run(self, args: JsonObject, ctx: ToolContext) -> ToolReply:
        reply = as_reply(_reply(await self._call(self._name, args, ctx)))
        report_form(ctx, None if reply.details is None else "details")
        return reply


class KnownTools:
    """Reads each description of a server's tools once. Its users mostly have the same tools, and then share them."""

    def __init__(self, server: McpServer) -> None:
        self._server = server
        self._known: LRUCache[bytes, McpTool | str] = LRUCache(MAX_REMEMBERED)
        self._lock = threading.Lock()

    def read(self, listed: list[types.Tool]) -> dict[str, McpTool | str]:
        """Each tool, or why it cannot be offered. Call it in a thread: checking a large schema takes seconds."""
        return {model_facing_name(self._server.name, described.name): self._one(described) for described in listed}

    def _one(self, described: types.Tool) -> McpTool | str:
        key = hashlib.sha256(ascii(described.model_dump(exclude_none=True)).encode()).digest()
        with self._lock:
            known = self._known.get(key)
        if known is not None:
            return known
        try:
            known = McpTool(self._server, described)
        except ValueError as error:
            known, name = clip(describe(error), 2_000), model_facing_name(self._server.name, described.name)
            log.warning("The tool %s is left out, for its schema: %s", name, known)
        with self._lock:
            return self._known.setdefault(key, known)


def model_facing_name(server: str, tool: str) -> str:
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
