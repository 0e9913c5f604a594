"""An analyst for a firm's bookkeepers, with no database: files, memories and approvals are all in its sessions.

`play.py` runs it offline. It stands in for the model, the ledger, the users and the controller.
"""

import asyncio
import re
from pathlib import Path

from pydantic import BaseModel

from turnstream import Agent, Budget, Hooks, McpServer, SessionContext, ToolContext, tool

INSTRUCTIONS = "You are a financial analyst. Compute with run_code, and put reports in /outputs."
CARD = re.compile(r"\b\d(?:[ -]?\d){14,15}\b")


class Reconciled(BaseModel):
    difference: int


@tool(approval=True, on_demand=True)
async def book(month: str, corrections: dict[str, int], ctx: ToolContext) -> str:
    """Book a month's corrections."""
    # Your accounting system goes here. Given this key, it books once even if a crash repeats the call.
    return f"Booked as {ctx.idempotency_key}."


@tool(durable=True)
async def close_month(month: str, accounts: list[str], sheet: str, ctx: ToolContext) -> str:
    """Reconcile each account with a spreadsheet, and book the differences."""

    async def reconcile(account: str) -> int:
        reply = await ctx.call("reconciler", task=f"Reconcile {account} with {sheet}", files=[sheet])
        if reply.is_error:
            raise RuntimeError(f"{account}: {reply.text}")
        return Reconciled.model_validate_json(reply.text).difference

    differences = dict(zip(accounts, await asyncio.gather(*map(reconcile, accounts)), strict=True))
    corrections = {account: amount for account, amount in differences.items() if amount}
    booked = await ctx.call("book", month=month, corrections=corrections)  # This may wait for days.
    if booked.is_error:
        raise RuntimeError(booked.text)
    await ctx.files.write("/outputs/close.md", f"{month} is closed. Corrections: {corrections}")
    await ctx.files.write(f"/memory/closed/{month}.md", booked.text)
    return "The report is in /outputs/close.md"


def agents(model, ledger_url: str, tokens: dict[str, str], instructions: str = INSTRUCTIONS) -> list[Agent]:
    def sign_in(ctx: SessionContext) -> dict[str, str]:
        return {"Authorization": f"Bearer {tokens[ctx.metadata['user']]}"}

    shared = {
        "model": model,
        "code": True,
        "workspace": True,
        "capabilities": [McpServer(name="ledger", url=ledger_url, headers=sign_in, on_demand=True)],
        "hooks": Hooks(before_log=lambda ctx, text: CARD.sub("[card]", text)),
    }
    analyst = Agent(
        name="analyst",
        instructions=instructions,
        memory="user",
        skills=[Path(__file__).parent / "skills"],
        tools=[close_month, book],
        subagents=["reconciler"],
        budget=Budget(run_cost=2),  # For a run and all of its reconcilers together.
        **shared,
    )
    task = "Say by how much a spreadsheet's total for one account exceeds the ledger's balance."
    return [analyst, Agent(name="reconciler", description=task, instructions=task, output_type=Reconciled, **shared)]
