"""An MCP server on the official SDK. With a port as its argument it serves HTTP, and otherwise stdio."""

import asyncio
import os
import sys
from pathlib import Path

import uvicorn
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from starlette.responses import Response

server = MCPServer("fixture", log_level="CRITICAL")


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
async def add(a: int, b: int, ctx: Context) -> int:
    """Add two numbers."""
    await ctx.report_progress(1, 2, "adding")
    return a + b


@server.tool(name="chart.draw", annotations=ToolAnnotations(idempotent_hint=True))
def draw() -> Image:
    return Image(data=b"\x89PNG\r\n\x1a\n" + bytes(1_500_000), format="png")


@server.tool()
def fail() -> str:
    raise ToolError("no such file")


@server.tool()
def about() -> dict[str, int | list[str]]:
    return {"pid": os.getpid(), "variables": list(os.environ)}


@server.tool()
async def wait(marker: str, ctx: Context) -> str:
    try:
        await ctx.report_progress(0)
        await asyncio.Event().wait()
    finally:
        Path(marker).touch()


@server.tool()
async def grow(ctx: Context) -> None:
    server.add_tool(lambda: "new", name="grown")
    await ctx.notify_tools_changed()


def with_token(app):
    async def guarded(scope, receive, send):
        allowed = scope["type"] != "http" or (b"authorization", b"Bearer open-sesame") in scope["headers"]
        await (app if allowed else Response(status_code=401))(scope, receive, send)

    return guarded


if len(sys.argv) > 1:
    uvicorn.run(with_token(server.streamable_http_app()), port=int(sys.argv[1]), log_level="critical")
else:
    server.run()
