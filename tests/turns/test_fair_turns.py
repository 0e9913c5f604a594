"""Tenants share each worker's slots, and `maxRuns` holds across workers."""

import asyncio
import random
from contextlib import AsyncExitStack

import pytest

from tests.support.stack import replica
from tests.support.waiting import until
from turnstream import Agent, Defer, Tenants, Workers, tool
from turnstream.scheduling.shares import Shares
from turnstream.store.tables.line import StoredTicket, Ticket
from turnstream.testing import Call, ModelError, ScriptedModel


class Gate:
    """A model whose answers wait to be let through, the oldest first. A prompt's first letter is its tenant."""

    def __init__(self):
        self.started, self.at_work, self.most = [], {}, 0
        self.is_open = False
        self.agent = Agent(name="default", model=ScriptedModel(then=self._answer))

    async def _answer(self, request):
        self.started.append(prompt := request.messages[-1].text)
        self.at_work[prompt] = asyncio.Event()
        self.most = max(self.most, len(self.at_work))
        try:
            await (asyncio.sleep(0.01) if self.is_open else self.at_work[prompt].wait())
        finally:
            del self.at_work[prompt]
        return "Done."

    async def has(self, count):
        await until(lambda: len(self.at_work) == count, what=f"{count} runs at work")

    async def next_after_one_ends(self):
        before = len(self.started)
        next(iter(self.at_work.values())).set()
        return (await until(lambda: self.started[before:]))[0]

    def open(self):
        self.is_open = True
        for event in self.at_work.values():
            event.set()


@pytest.fixture
def gate():
    return Gate()


@pytest.fixture
async def worker(nats_url, namespace, desk):
    async with AsyncExitStack() as stack:

        def start(*agents, slots=100, **config):
            workers = Workers(max_runs=slots, drain_s=0)
            return stack.enter_async_context(replica(nats_url, namespace, *agents, workers=workers, **config))

        yield start


async def prompt(desk, tenant, count=1):
    sessions = [await desk.session(**{"tenant": tenant} if tenant != "-" else {}) for _ in range(count)]
    for number, session in enumerate(sessions):
        await session.prompt(message=f"{tenant}{number}")
    return sessions


async def all_end(services, sessions):
    for session in sessions:
        assert (await session.logged("agent_settled"))["outcome"] == "completed"
    streams, names = services.store.streams, services.store.names

    async def line_is_empty():
        return not await streams.subjects(names.stream("line"), names.subject("line", ">"))

    await until(line_is_empty)


@pytest.mark.parametrize(("busy", "late"), ["ab", "-b", "a-"], ids=["tenants", "burst of none", "late of none"])
async def test_a_burst_gets_every_slot_until_another_tenant_wants_one(desk, worker, gate, busy, late):
    services = await worker(gate.agent, slots=4)
    sessions = await prompt(desk, busy, 12)
    await gate.has(4)

    sessions += await prompt(desk, late, 4)

    assert await gate.next_after_one_ends() == f"{late}0"
    await gate.next_after_one_ends()
    await gate.has(4)
    assert sorted(name[0] for name in gate.at_work) == sorted([busy, late] * 2)
    gate.open()
    await all_end(services, sessions)
    assert gate.most == 4


async def test_one_slot_goes_round_and_each_tenants_prompts_keep_their_order(desk, worker, gate):
    await worker(gate.agent, slots=1)
    for tenant in "abc":
        await prompt(desk, tenant, 3)
        await gate.has(1)

    order = [await gate.next_after_one_ends() for _ in range(8)]

    assert order == ["b0", "c0", "a1", "b1", "c1", "a2", "b2", "c2"]


async def test_max_runs_holds_across_workers_and_changes_with_no_restart(desk, worker, gate):
    for _ in range(3):
        services = await worker(gate.agent, slots=2, tenants=Tenants(max_runs=3))
    sessions = await prompt(desk, "a", 20)
    await gate.has(3)
    for _ in range(4):
        await gate.next_after_one_ends()
    assert gate.most == 3

    await desk.request("set_tenant", {"tenant": "a", "maxRuns": 5})
    await gate.has(5)
    gate.open()

    await all_end(services, sessions)
    assert gate.most == 5 and len(gate.started) == 20


@tool(approval=True)
def refund() -> str:
    """Refund."""
    return "Refunded."


@tool
def order() -> Defer:
    """Order."""
    return Defer()


async def test_a_run_that_waits_holds_no_slot(desk, worker):
    answers = {
        "approval": Call("refund"),
        "result": Call("order"),
        "retry": ModelError("transient", "Busy."),
        "child": Call("helper", task="Help."),
    }
    model = ScriptedModel(then=lambda request: answers.get(request.messages[-1].text, "Done."))
    settings = {"tools": [refund, order], "subagents": ["helper"], "retry": {"base_delay_ms": 50_000}}
    agents = Agent(name="default", model=model, **settings), Agent(name="helper", model=ScriptedModel("Helped."))
    await worker(*agents, slots=1, tenants=Tenants(max_runs=1))

    for text, event in zip(
        answers, ["approval_requested", "wait_started", "auto_retry_start", "agent_end"], strict=True
    ):
        session = await desk.session(tenant="a")
        await session.prompt(message=text)
        await session.logged(event)

    assert (await session.logged("input_finished"))["text"] == "Done."


async def test_a_worker_that_stops_hands_back_its_runs_and_a_new_one_finds_the_line(desk, worker, gate):
    await desk.serve(gate.agent, only=["api"])
    async with desk.replica(gate.agent, only=["turns"], tenants=Tenants(max_runs=2)):
        sessions = await prompt(desk, "a", 4)
        await gate.has(2)
    services = await worker(gate.agent, only=["turns"], tenants=Tenants(max_runs=2))

    await gate.has(2)
    assert sorted(gate.at_work) == ["a0", "a1"]
    gate.open()
    await all_end(services, sessions)


async def test_a_ticket_whose_writer_died_before_announcing_it_is_cleared(desk, worker, gate, monkeypatch):
    monkeypatch.setattr("turnstream.scheduling.fair_turns.RELOAD_S", 0)
    services = await worker(gate.agent)
    streams, names, idle = services.store.streams, services.store.names, await desk.session(tenant="a")

    await streams.publish(names.subject("line", "ticket", "default", idle.id, "turn"), b'{"tenant_id":"a"}')

    await all_end(services, [])


async def test_short_runs_that_need_not_wait_write_no_ticket_and_share_one_count(desk, worker, gate, monkeypatch):
    for name in ("TICKET_AFTER_S", "KEEP_COUNT_S"):
        monkeypatch.setattr(f"turnstream.scheduling.fair_turns.{name}", 60)
    services = await worker(gate.agent, tenants=Tenants(max_runs=1))
    gate.open()

    for _ in range(3):
        await (await desk.session(tenant="a")).run()
        await until(lambda: [share.slots for share in services.shares] == [0])

    assert await services.store.streams.last_seq(services.store.names.stream("line")) == 1


async def test_a_run_that_lasts_gets_a_ticket_that_names_its_worker(desk, worker, gate):
    services = await worker(gate.agent, tenants=Tenants(max_runs=1))
    sessions = await prompt(desk, "a")

    [stored] = await until(services.store.queues.line.entries)

    assert stored.ticket.holder == services.claims.process
    gate.open()
    await all_end(services, sessions)


async def test_a_worker_that_stops_leaves_a_ticket_for_a_run_that_had_none_and_no_count(desk, gate, monkeypatch):
    for name in ("TICKET_AFTER_S", "KEEP_COUNT_S"):
        monkeypatch.setattr(f"turnstream.scheduling.fair_turns.{name}", 60)
    async with desk.replica(gate.agent, tenants=Tenants(max_runs=1)) as services:
        [session], names = await prompt(desk, "a"), services.store.names
        await gate.has(1)

    info = await desk.nc.jetstream().stream_info(names.stream("line"), subjects_filter=">")

    assert list(info.state.subjects) == [names.subject("line", "ticket", "default", session.id, "turn")]


async def test_sessions_with_no_tenant_write_nothing_for_tenants(desk, worker, gate):
    store = (await worker(gate.agent)).store
    gate.open()

    await (await desk.session()).run()

    assert await store.streams.last_seq(store.names.stream("line")) == 0
    catalog = await store.streams.subjects(store.names.stream("catalog"), store.names.subject("catalog", ">"))
    assert not [subject for subject in catalog if ".spend." in subject or ".counted." in subject]


@pytest.mark.parametrize("seed", range(5))
def test_the_next_in_turn_is_always_a_tenant_with_the_fewest_slots_that_may_have_more(seed):
    chance, shares = random.Random(seed), Shares()
    for _ in range(2_000):
        share = shares.of(chance.choice("abcdef"))
        share.slots, share.room = chance.randrange(4), chance.randrange(5)
        share.waiting = chance.choice([{}, {"key": StoredTicket("default", "s", "turn", Ticket(share.tenant_id))}])
        shares.changed(share)

        able = [one.slots for one in shares if one.waiting and one.slots < one.room]
        assert (chosen.slots if (chosen := shares.next_in_turn()) else None) == min(able, default=None)
        assert all(one.waiting or one.slots for one in shares)
