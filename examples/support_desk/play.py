"""Plays two tickets through the desk, offline. Here a day lasts a second.

    python play.py FOLDER

Kill it whenever you like, and run it again with the same folder: it goes on from there.
"""

import asyncio
import json
import sys

from desk import NUDGE, Mail, agents, open_desk

import turnstream
from turnstream import Price, events
from turnstream.testing import Call, ScriptedModel

TICKETS = {"A-1": "acme", "G-1": "globex"}


def next_step(request):
    """Stands in for a language model."""
    last = request.messages[-1]
    if not request.tools:
        return "Order 7 was delivered on Monday, and sent back on Friday."
    if last.text == NUDGE:
        return Call("ask_user", question="A reminder: which order is it?")
    match last.tool_name if last.role == "toolResult" else last.text:
        case "nudge_if_silent":
            return Call("ask_user", question="Which order is it?")
        case "It is order 7.":
            return Call("researcher", task="What happened to order 7?")
        case "researcher":
            return Call("inspect", order=7)
        case "inspect":
            return Call("refund", order=7, cents=9_000)
        case "refund":
            cents = json.loads(last.content[-1].text)["cents"]
            return Call("final_result", refunded_cents=cents, summary="One of two lamps was broken.")
    return Call("nudge_if_silent")


class Outside:
    """Stands in for people and other systems. Each answer can safely be given twice."""

    def __init__(self, client):
        self.client = client

    async def send(self, ticket, mail_id, text):
        mail = Mail(id=mail_id, shop=TICKETS[ticket], ticket=ticket, text=text)
        await self.client.nc.request("tickets", mail.model_dump_json().encode(), timeout=30)

    async def mail_customer(self, shop, ticket, question):
        print(f"{ticket}: the agent asks: {question}")
        # If the play was stopped for three of its days before it could ask, the reminder is queued behind the question.
        state = await (await self.client.create_session("support", tenant=shop, key=ticket)).get_state()
        is_overdue = state.waits and state.input_ids
        if shop == "acme" or "reminder" in question or is_overdue:  # The other customer has to be reminded.
            await self.send(ticket, "answer", "It is order 7.")

    async def queue_inspection(self, session, wait):
        print(f"The warehouse inspects order {wait.args['order']}.")
        await session.resolve(wait.wait_id, "One of two lamps is broken.", actor="warehouse")

    async def ask_reviewer(self, session, approval):
        print(f"The reviewer lowers a refund from {approval.args['cents']} to 4500.")
        await session.approve(approval.approval_id, True, args=approval.args | {"cents": 4_500}, actor="reviewer")

    async def book(self, ticket, resolution):
        print(f"{ticket}: resolved: {resolution}")

    async def escalate(self, ticket, cause):
        sys.exit(f"{ticket}: a person must take over: {cause}")


async def main(folder):
    model = ScriptedModel(then=next_step, price=Price(input=3, output=15))
    async with turnstream.serve(agents(model, day_s=1), data=folder) as client:
        outside, closed, researchers = Outside(client), set(), set()
        desk = await open_desk(client, outside)
        for ticket in TICKETS:
            await outside.send(ticket, "first", "My lamp is broken.")
        print("Two tickets have arrived.")
        async for event in client.feed(types=[events.WaitStarted, events.SessionClosed]):
            if isinstance(event, events.SessionClosed):
                closed.add(event.session_id)
            elif event.kind == "agent":
                print(f"The researcher works in the session {event.child_id}.")
                researchers.add(event.child_id)
            if len(closed - researchers) == len(TICKETS):  # Closing a ticket closes its researcher too.
                break
        desk.cancel()
        for shop in TICKETS.values():
            print(f"{shop} has spent {(await client.get_tenant(shop)).cost:.4f} this month.")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1])) if len(sys.argv) == 2 else sys.exit(__doc__)
