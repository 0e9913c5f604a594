"""A helpdesk backend: each ticket is a session, and each finished input is a reply to its ticket.

    python ticket_backend.py receive T-17 mail-1 "What is 2 + 3?"
    python ticket_backend.py reply

The two halves share nothing but NATS, and either may be down while the agent works.
"""

import asyncio
import sys

import turnstream
from turnstream import events


async def receive(ticket: str, message_id: str, text: str) -> None:
    async with turnstream.connect() as client:
        # The key finds the ticket's session or makes it, so the backend needs no table of its own.
        session = await client.create_session(key=ticket)
        # A webhook that is delivered twice is one input. If the agent is busy, the input waits its turn.
        await session.prompt(text, streaming_behavior="followUp", request_id=message_id)


async def reply() -> None:
    async with turnstream.connect() as client:
        async for event in client.feed(durable="helpdesk", types=[events.InputFinished]):
            if isinstance(event, events.InputFinished) and event.key:
                text = event.text if event.outcome == "completed" else "A colleague will take over from here."
                post_comment(event.key, text or "", idempotency_key=event.idempotency_key)


def post_comment(ticket: str, text: str, idempotency_key: str) -> None:
    """Your helpdesk's API goes here. The feed is at least once, and the key lets it drop a repeat."""
    print(f"{ticket} ({idempotency_key}): {text}", flush=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["receive", ticket, message_id, text]:
            asyncio.run(receive(ticket, message_id, text))
        case ["reply"]:
            asyncio.run(reply())
        case _:
            sys.exit(__doc__)
