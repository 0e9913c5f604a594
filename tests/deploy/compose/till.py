import asyncio
import socket
from pathlib import Path

from turnstream import ToolContext, tool


@tool(approval=True)
async def refund(order: int, ctx: ToolContext) -> str:
    """Says which container runs it, and ends once the test has made /tmp/go there."""
    await ctx.append_entry("began", socket.gethostname())
    while not Path("/tmp/go").exists():
        await asyncio.sleep(0.1)
    return f"Refunded order {order} on {socket.gethostname()}."
