"""The filters and orders of `list`."""

import asyncio
import random
from datetime import UTC, datetime

import pytest

from tests.benchmarks.seeding import seed, session_id_of
from tests.support.desk import Session, refusal
from tests.support.waiting import until
from turnstream import Agent, connect, tool
from turnstream.api.listing import paging, projection
from turnstream.bus import bulk, streams
from turnstream.clock import system_clock
from turnstream.store import Store
from turnstream.store.lifecycle.rebuild import rebuild_catalog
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
    for query in (
        {"cursor": "17"},
        {"cursor": "ü"},
        {"cursor": str(paging.Place((2**63, "")))},
        {"cursor": str(paging.Place()), "order": "updated"},
    ):
        assert "`cursor` is not one" in await refusal(ids(desk, tenant="acme", **query))


async def test_a_search_follows_each_change_that_another_replica_makes(desk):
    async with desk.replica(only=["api"]):
        assert await ids(desk, search="") == []
        await serve(desk, only=["turns"])  # With no fanout service, the news is the commit's announcement alone.
        session = await desk.session(agent="curious", name="Draft")
        assert await ids(desk, search="draft") == [session.id]

        await session.prompt(message="Go.")
        wait = await session.logged("wait_started")
        assert await ids(desk, waiting=True) == [session.id]
        await session.resolve(waitId=wait["waitId"], content="That.")
        await session.logged("agent_settled")
        await session.set_metadata(metadata={"order": 1})
        assert await ids(desk, waiting=False, lastOutcome="completed", metadata={"order": 1}) == [session.id]

        await session.delete()
        assert await ids(desk, search="draft") == []


async def test_a_session_that_was_just_made_is_listed_however_slow_its_log_is_to_read(desk, monkeypatch):
    read = projection.Projection._info_from_log

    async def slowly(*arguments):
        await asyncio.sleep(0.05)
        return await read(*arguments)

    monkeypatch.setattr(projection.Projection, "_info_from_log", slowly)
    monkeypatch.setattr(projection, "CATCH_UP_WAIT_S", 0)
    await serve(desk)
    assert await ids(desk) == []

    session = await desk.session(tenant="acme")

    assert await ids(desk, tenant="acme") == [session.id]


async def test_a_commit_that_was_never_announced_is_found_once_it_is_on_the_feed(desk, monkeypatch):
    async def lost(*_):
        pass

    monkeypatch.setattr(projection.Projection, "_on_commit", lost)
    await serve(desk)
    session = await desk.session()
    assert await ids(desk, waiting=False) == [session.id]

    await session.set_metadata(metadata={"order": 1})

    await until(lambda: ids(desk, metadata={"order": 1}))


@pytest.mark.slow
@pytest.mark.parametrize("max_named", [750, 3])
@pytest.mark.parametrize("order", ["created", "updated"])
async def test_paging_neither_skips_nor_repeats_while_sessions_change(desk, nats_url, monkeypatch, order, max_named):
    monkeypatch.setattr(paging, "MAX_NAMED", max_named)
    monkeypatch.setattr(paging, "MAX_LOGS_READ", 1)
    monkeypatch.setattr(paging, "PIPELINE", 2)
    monkeypatch.setattr(paging, "_ROWS_AT_ONCE", 2)
    await seed(nats_url, range(16), namespace=desk.namespace)
    for _ in range(2):  # Either replica may be asked for the next page.
        await desk.serve(Agent(name="default", model=ScriptedModel()))
    old = [Session(desk, session_id_of(number)) for number in range(16)]
    sessions, chance = old + [await desk.session() for _ in range(6)], random.Random(max_named)
    listed, query, deleted = [], {"order": order, "limit": 2}, old[1]

    while query.get("cursor", True):
        page = await desk.request("list", query)
        listed += [one["sessionId"] for one in page["sessions"]]
        query["cursor"] = page.get("cursor")
        if len(listed) == 2 and deleted in sessions:
            sessions.remove(deleted)
            await deleted.delete()
        await asyncio.gather(*(one.set_metadata(metadata={"n": chance.random()}) for one in chance.sample(sessions, 3)))
        if len(listed) == 4:
            await desk.session()

    assert len(listed) == len(set(listed)) and deleted.id not in listed
    assert set(listed) >= {session.id for session in sessions}
    if order == "created":
        assert listed == [session.id for session in reversed(sessions)]


async def test_a_session_that_changes_during_a_listing_keeps_the_place_that_it_had(desk):
    ahead_ms = 0
    await serve(desk, clock=lambda: system_clock() + ahead_ms)
    first, second, third = sessions = [await desk.session() for _ in range(3)]
    for session in (second, first, third):
        ahead_ms += 10
        await session.run()
    ahead_ms += 60_000
    page = await desk.request("list", {"order": "updated", "limit": 1})

    for session in sessions:
        await session.run()

    assert page["sessions"][0]["sessionId"] == third.id
    assert await ids(desk, order="updated", limit=1, cursor=page["cursor"]) == [first.id, second.id]


@pytest.mark.parametrize("by_consumer", [True, False])
async def test_archived_sessions_are_loaded_with_or_without_a_consumer(desk, nats_url, monkeypatch, by_consumer):
    await seed(nats_url, range(110), namespace=desk.namespace)
    await serve(desk)
    monkeypatch.setattr(streams, "_PULL", 100)
    if by_consumer:
        monkeypatch.setattr(streams.Streams, "at", None)
    else:
        monkeypatch.setattr(streams, "_CONSUMER_IDLE_NS", "The server refuses this.")

    assert await ids(desk, lastOutcome="failed") == [session_id_of(number) for number in (103, 102, 101, 3, 2, 1)]
    assert await ids(desk, waiting="question", metadata={"plan": "gold"}) == [session_id_of(100), session_id_of(0)]


async def test_the_first_search_finds_a_session_that_wakes_while_the_rows_are_loaded(desk, nats_url, monkeypatch):
    await seed(nats_url, [5], namespace=desk.namespace)
    await serve(desk)
    to_wake = [session_id_of(5)]

    async def overtaken(*arguments):
        while to_wake:
            await desk.call(to_wake.pop(), "set_session_name", name="Awake")
        async for batch in bulk.read_between(*arguments):
            yield batch

    monkeypatch.setattr(projection, "read_between", overtaken)

    assert await ids(desk, tenant="tenant-5") == [session_id_of(5)]


async def test_a_search_that_is_not_ready_gives_an_empty_page_with_a_cursor(desk, monkeypatch):
    await serve(desk)
    session = await desk.session(tenant="acme")

    with monkeypatch.context() as patch:
        patch.setattr(projection, "LOAD_WAIT_S", 0)
        page = await desk.request("list", {"tenant": "acme"})

    assert page["sessions"] == [] and await ids(desk, tenant="acme", cursor=page["cursor"]) == [session.id]


async def test_an_outcome_that_an_entry_lacks_is_read_once_and_goes_with_its_session(desk, nats_url):
    await seed(nats_url, range(3, 6), namespace=desk.namespace, as_release=True)
    await serve(desk)
    store = await Store.open(desk.nc, desk.namespace)

    assert await ids(desk, lastOutcome="failed", tenant="tenant-3") == [session_id_of(3)]
    assert await store.catalog.outcomes.keys() == [session_id_of(3)]
    await rebuild_catalog(store, lambda _: None)
    assert await ids(desk, lastOutcome="completed") == [session_id_of(5), session_id_of(4)]
    await desk.call(session_id_of(3), "delete", wait=True)

    assert set(await store.catalog.outcomes.keys()) == {session_id_of(4), session_id_of(5)}
    await store.close()


async def test_a_search_begins_again_when_the_catalog_is_lost_and_rebuilt(desk, nats_url):
    await seed(nats_url, range(5), namespace=desk.namespace)
    await serve(desk)
    assert len(await ids(desk, lastOutcome="failed")) == 3

    await desk.nc.jetstream().delete_stream(f"{desk.namespace.upper()}_CATALOG")
    store = await Store.open(desk.nc, desk.namespace)
    await seed(nats_url, [101], namespace=desk.namespace)
    await rebuild_catalog(store, lambda _: None)
    await store.close()

    assert await ids(desk, lastOutcome="failed") == [session_id_of(number) for number in (101, 3, 2, 1)]
