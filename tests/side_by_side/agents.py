"""The agent that both versions host. Its answers and its tools' results say which version gave them."""

import asyncio
import os
from pathlib import Path

from turnstream import Agent, Compaction, ToolContext, tool
from turnstream.testing import Call, ModelError, ScriptedModel

VERSION = os.environ.get("SIDE_BY_SIDE_VERSION", "checkout")

LARGE_BYTES = 400_000
"""A commit with this much text is stored as a blob."""


async def echo(text: str = "an echo") -> str:
    """Say it back."""
    return f"{VERSION}: {text}"


@tool(approval=True)
async def refund(amount: int = 100) -> str:
    """Pay back an amount, once that is approved."""
    return f"{VERSION}: refunded {amount}"


async def gated(ctx: ToolContext) -> str:
    """Wait until the test opens the gate."""
    folder = Path(ctx.metadata["folder"])
    (folder / f"reached by {VERSION}").touch()
    while not (folder / "gate").exists():
        await asyncio.sleep(0.01)
    return f"{VERSION}: passed"


def _answer(request):
    """The prompt "call a b" calls the tools a and b at once. "refuse" is refused once, and "poison" for good."""
    last, texts = request.messages[-1], [message.text for message in request.messages]
    if last.text == "refuse" or "poison" in texts:
        return ModelError("rejected", "Refused.")
    if last.text.endswith("recite"):
        return " ".join(texts)
    if last.role == "user" and last.text.startswith("call "):
        return [Call(name) for name in last.text.split()[1:]]
    return f"{VERSION} answers"


def default_agent():
    return Agent(
        name="default",
        model=ScriptedModel(then=_answer, context_window=2_000_000),
        tools=[echo, refund, gated],
        shell=True,
        compaction=Compaction(keep_recent_tokens=1),
    )
