"""An agent's tools and a past for them, for rehearsals."""

from tests.support.waiting import until
from turnstream import Agent, Price, tool
from turnstream.client.commits import stored_commits
from turnstream.messages import Usage
from turnstream.store.format.audit import export_line
from turnstream.testing import ScriptedModel

A_DOLLAR = Usage(input=1_000_000)
PRICE = Price(input=1, output=1)


@tool(approval=True)
async def refund(order: int, amount: float = 10) -> str:
    """Pay money back."""
    return "Refunded."


async def lookup(order: int, note: str = "", history: bool = False) -> str:
    """Find an order."""
    return "Shipped."


def new_agent(*answers, then="Done.", price=None, **settings):
    model = ScriptedModel(*answers, then=then, price=price)
    return Agent(**{"name": "default", "model": model, "tools": [refund, lookup]} | settings)


async def asking(office, session, *calls):
    """Have the model make these calls, and return their approvals."""
    office.model.add(list(calls))
    await session.prompt("Go.")

    async def pending():
        approvals = (await office.client.request("get_state", {}, session.id)).get("pendingApprovals", [])
        return [one["approvalId"] for one in approvals] if len(approvals) == len(calls) else None

    return await until(pending)


async def decided(office, call, **verdict):
    """A session in which someone has answered this call's approval, and the model has then said "Done."."""
    session = await office.client.create_session()
    [approval] = await asking(office, session, call)
    await office.client.request("approve", {"approvalId": approval} | verdict, session.id)
    await until(lambda: office.events(session, "agent_settled"))
    return session


async def exported(session, path):
    path.write_bytes(b"".join([export_line(one) async for one in stored_commits(session._requester, session.id)]))
    return path
