"""The agents that both versions host. Their answers and their tools' results say which version gave them."""

import asyncio
import os
from pathlib import Path

from turnstream import Agent, Budget, Compaction, Defer, Hooks, ToolContext, tool
from turnstream.protocol.messages import Usage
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


async def job() -> Defer:
    """Begin something that a backend finishes."""
    return Defer()


async def remind(ctx: ToolContext) -> str:
    """Come back in an hour."""
    await ctx.schedule("reminder", "Hello again.", after_s=3_600)
    return "Set."


def _answer(request):
    """The prompt "call a b" calls the tools a and b at once, and "delegate TASK" gives the task to a sub-agent."""
    last, texts = request.messages[-1], [message.text for message in request.messages]
    if "poison" in texts:
        return ModelError("rejected", "Refused.")
    if last.text.endswith("recite"):
        return " ".join(texts)
    if any(offered.name == "final_result" for offered in request.tools):
        return Call("final_result", ok=True)
    match last.text.split() if last.role == "user" else []:
        case ["call", *names]:
            return [Call(name) for name in names]
        case ["delegate" | "dispatch" as verb, *task]:
            return Call("helper", task=" ".join(task), background=verb == "dispatch")
        case ["ask"]:
            return Call("ask_user", question="Which?")
        case ["fail"] if len(texts) == 1:
            return ModelError("final", "Down.")
    return [f"{VERSION} answers", Usage(input=90, output=10, total_tokens=100)]


_SETTINGS = {
    "default": {},
    "helper": {"description": "Helps."},
    "lead": {"subagents": ["helper"], "client_tools": True, "record_requests": True, "version": "2"},
    "thrifty": {"subagents": ["helper"], "budget": Budget(run_tokens=100_000)},
    "screened": {"hooks": Hooks(user_prompt_submit=lambda ctx, message: None)},
}


def agent(name="default", **changes):
    settings = {
        "model": ScriptedModel(then=_answer, context_window=2_000_000, price={"input": 1_000, "output": 1_000}),
        "tools": [echo, refund, gated, job, remind],
        "shell": True,
        "ask_user": True,
        "compaction": Compaction(keep_recent_tokens=1),
    }
    return Agent(name=name, **settings | _SETTINGS[name] | changes)
