"""A support desk for several shops, with no database: all that it knows is in its sessions.

`play.py` runs it offline. It stands in for the model, the customers, the warehouse and the reviewer.
"""

import asyncio

from pydantic import BaseModel

import turnstream
from turnstream import Agent, RemoteTool, SessionContext, ToolContext, events, tool

POLICIES = {"acme": "Refund broken goods in full.", "globex": "Always ask for the order number."}
MONTHLY_COST = 50
NUDGE = "The customer has been silent for three days. Remind them once."


class Mail(BaseModel):
    """What arrives on the subject `tickets`. Its sender repeats it until it gets a reply."""

    id: str
    shop: str
    ticket: str
    text: str


class Resolution(BaseModel):
    refunded_cents: int
    summary: str


def agents(model, day_s: float = 86_400) -> list[Agent]:
    def instructions(ctx: SessionContext) -> str:
        return f"You answer the tickets of {ctx.tenant}. {POLICIES[ctx.tenant]}"

    async def nudge_if_silent(ctx: ToolContext) -> str:
        """Call this before you ask the customer something."""
        await ctx.schedule("nudge", NUDGE, after_s=3 * day_s, cancel_on_input=True)
        return "You will be told if they are silent for three days."

    @tool(approval=True)
    async def refund(order: int, cents: int, ctx: ToolContext) -> dict:
        """Refund an order."""
        # Your payment provider goes here. Given this key, it pays once even if a crash repeats the call.
        return {"order": order, "cents": cents, "payment": ctx.idempotency_key}

    # Nothing is called: the call's event on the feed is the warehouse's job, and `resolve` is its answer.
    inspect = RemoteTool("inspect", description="Have the warehouse inspect a returned order.", deferred=True)
    support = Agent(
        name="support",
        model=model,
        instructions=instructions,
        tools=[nudge_if_silent, inspect, refund],
        subagents=["researcher"],
        ask_user=True,
        output_type=Resolution,
    )
    return [support, Agent(name="researcher", model=model, description="Finds out an order's history.")]


async def take_mail(client: turnstream.Client, mail: Mail) -> None:
    """The first mail of a ticket starts its session, and a later one answers the agent's question."""
    session = await client.create_session("support", tenant=mail.shop, key=mail.ticket)
    await session.prompt(mail.text, streaming_behavior="followUp", request_id=mail.id)


async def pass_on_requests(client: turnstream.Client, outside) -> None:
    """Tell people and systems what the agent needs of them. A crash repeats an event, and never skips one."""
    types = [events.WaitStarted, events.ApprovalRequested, events.InputFinished]
    async for event in client.feed(durable="desk", types=types):
        session = await client.open_session(event.session_id)
        state = await session.get_state()
        match event:
            case events.WaitStarted(kind="question"):
                await outside.mail_customer(state.tenant, state.key, event.args["question"])
            case events.WaitStarted(tool_name="inspect"):
                await outside.queue_inspection(session, event)
            case events.ApprovalRequested():
                await outside.ask_reviewer(session, event)
            case events.InputFinished(outcome="completed", key=str(ticket)):  # A sub-agent's session has no key.
                await outside.book(ticket, Resolution.model_validate(event.output))
                await session.close()
            case events.InputFinished(outcome="failed", key=str(ticket)):
                await outside.escalate(ticket, event.error_message)  # Such as at the cap. `retry` would go on.


async def open_desk(client: turnstream.Client, outside) -> asyncio.Task:
    """Start taking mail. Returns the task that reads the feed."""

    async def on_mail(message) -> None:
        await take_mail(client, Mail.model_validate_json(message.data))
        await message.respond(b"taken")

    for shop in POLICIES:
        await client.set_tenant(shop, monthly_cost=MONTHLY_COST)
    await client.nc.subscribe("tickets", queue="desk", cb=on_mail)
    return asyncio.create_task(pass_on_requests(client, outside))
