"""Two agents on one history: the session's host, and a guest that the caller brings for one run.

    python two_agents.py

It runs its own services, on the offline demo model, which calls a tool when told to `call` it.
"""

import asyncio

import turnstream
from turnstream import Agent, Input, messages, tool


@tool
async def order_status(order: int) -> str:
    """Find out where an order is."""
    return "lost in transit"


@tool
async def refund_policy() -> str:
    """Look up what the customer is owed."""
    return "a lost order is refunded in full"


support = Agent(name="support", instructions="Help the customer.", tools=[order_status])
billing = Agent(name="billing", instructions="Advise the support team on money.", tools=[refund_policy])


async def main() -> None:
    async with turnstream.serve([support]) as client:
        session = await client.create_session("support")
        await session.run(Input('Please call order_status {"order": 7}', actor="customer"))
        # No worker hosts `billing`. Its tools run here, and its definition never enters the log.
        await session.run(Input("Please call refund_policy", actor="supervisor"), agent=billing)
        await session.run(Input("Thank you.", actor="customer"))

        for message in await session.messages():
            match message:
                case messages.UserMessage(actor=speaker) | messages.AssistantMessage(agent=speaker) if message.text:
                    print(f"{speaker}: {message.text}")


if __name__ == "__main__":
    asyncio.run(main())
