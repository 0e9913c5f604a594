"""The filters and orders of `list`."""

from datetime import UTC, datetime

from tests.support.desk import refusal
from turnstream import Agent, connect, tool
from turnstream.testing import Call, ScriptedModel


@tool(approval=True)
async def refund() -> str:
    """Refund."""
    return "Refunded."


async def serve(desk, **options):
    def agent(name, *answers, **more):
        return Agent(name=name, model=ScriptedModel(*answers, then="Done."), **more)

    await desk.serve(
        agent("default"),
        agent("careful", Call("refund"), tools=[refund]),
        agent("curious", Call("ask_user", question="Which?"), ask_user=True),
        agent("boss", Call("helper", task="Help."), subagents=["helper"]),
        agent("helper", description="Helps."),
        agent("broken", *["Not data."] * 9, output_type=int),
        **options,
    )


async def ids(desk, **query):
    found, cursor = [], {}
    while True:
        page = await desk.request("list", query | cursor)
        found += [one["sessionId"] for one in page["sessions"]]
        if "cursor" not in page:
            return found
        cursor = {"cursor": page["cursor"]}


async def test_each_filter_finds_its_sessions_and_no_others(desk):
    await serve(desk)
    plain = await desk.session(name="Straße 5", metadata={"order": 4711, "paid": True, "to": {"a": 1, "b": 2}})
    careful = await desk.session(agent="careful", tenant="acme", key="Ticket-9", metadata={"order": "4711", "paid": 1})
    curious, boss, broken = [await desk.session(agent=name, tenant="acme") for name in ("curious", "boss", "broken")]
    for session, event in ((careful, "approval_requested"), (curious, "wait_started")):
        await session.prompt(message="Go.")
        await session.logged(event)
    await boss.run()
    child = (await boss.logged("wait_started"))["childId"]
    await broken.run()
    failed_at = (await broken.logged("agent_settled"))["time"]

    for query, expected in [
        ({"metadata": {"order": 4711.0}}, [plain.id]),
        ({"metadata": {"order": "4711"}}, [careful.id]),
        ({"metadata": {"paid": True, "to": {"b": 2, "a": 1}}}, [plain.id]),
        ({"metadata": {"paid": True, "order": 1}}, []),
        ({"metadata": {"to": {"a": 1}}}, []),
        ({"search": "STRASSE"}, [plain.id]),
        ({"search": "ket-9"}, [careful.id]),
        ({"search": boss.id[-9:].upper()}, [boss.id]),
        ({"search": ".*"}, []),
        ({"waiting": True}, [curious.id, careful.id]),
        ({"waiting": "question"}, [curious.id]),
        ({"waiting": "approval"}, [careful.id]),
        ({"waiting": False, "tenant": "acme"}, [child, broken.id, boss.id]),
        ({"lastOutcome": "completed"}, [child, boss.id]),
        ({"lastOutcome": "failed", "tenant": "acme", "updatedAfter": failed_at - 1}, [broken.id]),
        ({"lastOutcome": "failed", "updatedAfter": failed_at}, []),
        ({"spawnedBy": boss.id}, [child]),
        ({"key": "Ticket-9", "tenant": "acme", "waiting": False}, []),
    ]:
        assert await ids(desk, **query, limit=2) == expected, query


async def test_the_client_lists_by_the_time_of_the_last_event(desk, nats_url):
    await serve(desk)
    first, second = await desk.session(), await desk.session()
    await first.run()

    async with connect(nats_url, namespace=desk.namespace) as client:
        since = datetime(2020, 1, 1, tzinfo=UTC)
        listed = [
            (one.session_id, one.last_outcome) async for one in client.sessions(order="updated", updated_after=since)
        ]

    assert listed == [(first.id, "completed"), (second.id, None)]


async def test_a_filter_that_cannot_be_meant_is_refused_with_its_remedy(desk):
    await serve(desk)

    assert "approval, result, client, question, agent" in await refusal(ids(desk, waiting="person"))
    assert "milliseconds" in await refusal(ids(desk, updatedAfter=1_800_000_000))
    assert "too_large" in await refusal(ids(desk, search="x" * 513))
