"""What a tenant has spent, and its cap. Each answer here costs 1."""

import asyncio
import io
import random
from datetime import UTC, datetime

import pytest

from tests.support.desk import refusal
from tests.support.stack import caller
from tests.support.waiting import until
from turnstream import Agent, Price, Tenants, serve, tool
from turnstream.engine.state import State
from turnstream.protocol.messages import Usage
from turnstream.store import Store
from turnstream.store.backup.restoring import restore
from turnstream.store.backup.saving import back_up
from turnstream.store.lifecycle import rebuild
from turnstream.store.tables.spend import Spend
from turnstream.testing import Call, Hold, ModelError, MovableClock, ScriptedModel

ACME = "Acme, Inc. * > /\n"
ONE = Usage(input=1, total_tokens=1)
BUSY = ModelError("transient", "Busy.")


def priced(*answers, then=("Done.", ONE), **settings):
    return ScriptedModel(*answers, then=then, price=Price(input=1_000_000, output=0), **settings)


@tool
def look() -> str:
    """Look."""
    return "Seen."


async def cost(desk, **body):
    return (await desk.request("get_tenant", {"tenant": ACME} | body))["cost"]


async def test_failed_attempts_summaries_and_children_count_once_and_forks_and_deletes_change_nothing(desk):
    model = priced([ONE, ModelError("transient", "Busy.")], [Call("helper", task="Help."), ONE])
    settings = {"retry": {"base_delay_ms": 1}, "compaction": {"keep_recent_tokens": 1}, "subagents": ["helper"]}
    await desk.serve(Agent(name="default", model=model, **settings), Agent(name="helper", model=priced()))
    session = await desk.session(tenant=ACME)

    await session.run()
    await session.compact(wait=True)
    assert await cost(desk) == (await session.get_state())["usage"]["cost"] == 5
    await (await desk.fork(session)).run()
    await (await desk.session()).run()
    await session.delete(includeForks=True, wait=True)

    info = await desk.request("get_tenant", {"tenant": ACME})
    assert (info["cost"], info["usage"]["totalTokens"], info["month"]) == (6, 6, f"{datetime.now(UTC):%Y-%m}")


async def test_a_run_fails_at_the_cap_and_goes_on_when_it_is_raised(desk):
    model = priced([Call("look"), ONE], [Call("look"), ONE])
    agent = Agent(name="default", model=model, tools=[look], compaction={"keep_recent_tokens": 1})
    await desk.serve(agent, tenants=Tenants(monthly_cost=2))
    session = await desk.session(tenant=ACME)

    failed = await session.run()
    assert (failed["errorCode"], len(model.requests)) == ("budget_exceeded", 2)
    assert "monthlyCost" in await refusal(session.compact(wait=True)) and len(model.requests) == 2
    await desk.request("set_tenant", {"tenant": ACME, "monthlyCost": 3})

    assert (await session.retry(wait=True))["text"] == "Done."
    assert len(await session.events("tool_execution_end")) == 2 and await cost(desk) == 3
    assert (await (await desk.session()).run())["text"] == "Done."


async def test_a_cap_refuses_a_model_with_no_price_even_as_a_fallback(desk):
    free, down = ScriptedModel(then="Free.", id="free"), priced(then=ModelError("transient", "Down."))
    await desk.serve(
        Agent(name="default", model=free), Agent(name="b", model=down, fallback=[free], retry={"max_retries": 0})
    )
    assert (await (await desk.session(tenant=ACME)).run())["text"] == "Free."
    await desk.request("set_tenant", {"tenant": ACME, "monthlyCost": 10})

    refused, failed = [await (await desk.session(agent=name, tenant=ACME)).run() for name in ("default", "b")]

    assert refused["errorCode"] == "budget_exceeded" and "no price" in refused["errorMessage"]
    assert failed["errorCode"] == "model_error" and len(free.requests) == 1


async def test_concurrent_runs_pass_the_cap_by_at_most_one_call_each(desk):
    hold = Hold()
    model = priced(then=[hold, Call("look"), ONE])
    for _ in range(2):
        await desk.serve(Agent(name="default", model=model, tools=[look]), tenants=Tenants(monthly_cost=10.5))
    runs = [asyncio.create_task((await desk.session(tenant=ACME)).run()) for _ in range(6)]
    await until(lambda: len(model.requests) == 6)
    hold.release()

    assert {outcome["errorCode"] for outcome in await asyncio.gather(*runs)} == {"budget_exceeded"}
    assert 10.5 <= await cost(desk) == len(model.requests) < 10.5 + 6


async def test_calls_that_queue_at_a_gate_pass_the_cap_by_at_most_those_that_were_sent(desk):
    hold = Hold()
    model = priced(then=[hold, "Done.", ONE], max_concurrent=2)
    await desk.serve(Agent(name="default", model=model), tenants=Tenants(monthly_cost=4.5))
    sessions = [await desk.session(tenant=ACME) for _ in range(20)]
    runs = asyncio.gather(*(session.run() for session in sessions))
    for session in sessions:
        await session.logged("message_start", 2)
    hold.release()

    refused = [outcome for outcome in await runs if outcome.get("errorCode") == "budget_exceeded"]
    assert 4.5 <= await cost(desk) == len(model.requests) == 20 - len(refused) < 4.5 + 2


async def test_a_model_that_failed_and_its_fallback_are_each_paid_at_their_own_price(desk):
    spare = ScriptedModel(["Spare.", ONE], id="spare", price=Price(input=10_000_000, output=0))
    await desk.serve(Agent(name="default", model=priced([ONE, BUSY]), fallback=[spare]))
    session = await desk.session(tenant=ACME)

    assert (await session.run())["usage"]["cost"] == await cost(desk) == 11
    assert (await session.events("message_end"))[-1]["message"]["usage"]["cost"] == 10


@pytest.mark.parametrize("limit", [{"monthly_cost": 1}, {"run_tokens": 1}, {"run_cost": 1}])
async def test_no_fallback_is_asked_once_the_failed_call_has_reached_a_limit(desk, limit):
    spare, budget = priced(id="spare"), {} if "monthly_cost" in limit else limit
    agent = Agent(name="default", model=priced([ONE, BUSY]), fallback=[spare], budget=budget)
    await desk.serve(agent, tenants=Tenants(monthly_cost=limit.get("monthly_cost")))

    assert (await (await desk.session(tenant=ACME)).run())["errorCode"] == "budget_exceeded"
    assert not spare.requests and await cost(desk) == 1


async def test_no_trial_is_sent_past_the_cap(desk):
    model = priced(then=[ONE, ModelError("rejected", "No.")])
    await desk.serve(Agent(name="default", model=model), tenants=Tenants(monthly_cost=2))
    session = await desk.session(tenant=ACME)

    assert [(await session.run())["errorCode"] for _ in range(2)] == ["model_error", "budget_exceeded"]
    assert await cost(desk) == len(model.requests) == 2


async def test_a_stopped_answer_and_a_stopped_summary_are_paid_by_an_estimate(desk):
    answering, summarising = Hold(), Hold()
    model = priced(("Done.", ONE), ["Half", answering], ["Half", summarising])
    await desk.serve(Agent(name="default", model=model, compaction={"keep_recent_tokens": 1}))
    session = await desk.session(tenant=ACME)
    await session.run("word " * 80)

    await session.prompt(message="Go on.")
    await answering.reached()
    await session.abort(wait=True)
    [*_, stopped] = await session.events("input_finished")
    assert stopped["usage"]["estimated"] and stopped["usage"]["input"] > 100
    before = await cost(desk)
    assert before == 1 + stopped["usage"]["input"]

    async def has_risen():
        return await cost(desk) > before + 100

    await session.compact()
    await summarising.reached()
    await session.abort()
    await until(has_risen)


async def test_a_worker_that_shuts_down_logs_what_its_unfinished_answer_used(desk):
    hold = Hold()
    agent = Agent(name="default", model=priced([ONE, hold]))
    await desk.serve(agent, only=["api", "fanout"])
    async with desk.replica(agent, only=["turns"]):
        session = await desk.session(tenant=ACME)
        run = asyncio.create_task(session.run())
        await hold.reached()
    await desk.serve(agent, only=["turns"])

    assert (await run)["usage"]["cost"] == await cost(desk) == 2


async def test_the_sessions_budget_holds_for_a_summary_that_a_caller_asks_for(desk):
    model = priced()
    await desk.serve(
        Agent(name="default", model=model, budget={"session_tokens": 1}, compaction={"keep_recent_tokens": 1})
    )
    session = await desk.session()
    await session.run()

    assert "session_tokens" in await refusal(session.compact(wait=True)) and len(model.requests) == 1


async def test_only_the_last_input_that_the_cap_refused_is_retried(desk):
    model = priced()
    await desk.serve(Agent(name="default", model=model), tenants=Tenants(monthly_cost=0))
    session = await desk.session(tenant=ACME)
    for number in range(3):
        await session.run(f"Try {number}.")
    await desk.request("set_tenant", {"tenant": ACME, "monthlyCost": 5})

    assert (await session.retry(wait=True))["text"] == "Done."
    assert [message.text for message in model.requests[0].messages] == ["Try 2."]


async def test_limits_are_changed_one_by_one_and_a_late_repeat_undoes_nothing(desk):
    await desk.serve(Agent(name="default"), tenants=Tenants(max_runs=7))

    async def limits(**body):
        info = await desk.request("set_tenant", {"tenant": ACME} | body)
        return info.get("maxRuns"), info.get("monthlyCost")

    assert await limits(monthlyCost=0, requestId="first") == (7, 0)
    assert await limits(maxRuns=2) == (2, 0)
    assert await limits(monthlyCost=None) == (2, None)
    assert await limits(monthlyCost=0, requestId="first") == (2, None)
    assert await limits(maxRuns=None) == (7, None)
    for body in ({"maxRuns": 0}, {"monthlyCost": -1}, {"monthlyCost": "1"}, {"tenant": ""}):
        assert (await refusal(limits(**body))).startswith("invalid_request")
    assert "YYYY-MM" in await refusal(cost(desk, month="2030-13"))


async def test_each_month_begins_at_nothing(nats_url, namespace):
    clock, agents = MovableClock(datetime(2031, 1, 31, 23, tzinfo=UTC)), [Agent(name="default", model=priced())]
    async with serve(agents, nats=nats_url, namespace=namespace, clock=clock) as client:
        await client.set_tenant(ACME, monthly_cost=1)
        session = await client.create_session(tenant=ACME)
        assert (await client.request("prompt", {"message": "Go.", "wait": True}, session.id))["text"] == "Done."
        clock.advance(hours=2)
        assert (await client.get_tenant(ACME)).cost == 0
        assert (await client.request("prompt", {"message": "Go.", "wait": True}, session.id))["text"] == "Done."

        assert [(await client.get_tenant(ACME, month=month)).cost for month in ("2031-01", "2031-02")] == [1, 1]


async def test_the_fanout_service_counts_what_a_dying_worker_did_not(desk):
    async with desk.replica(Agent(name="default", model=priced()), only=["api", "turns"]) as services:
        services.store.spend.is_counted = lambda state: True
        await (await desk.session(tenant=ACME)).run()
        assert await cost(desk) == 0
    await desk.serve(Agent(name="default"), only=["api", "fanout"])

    await until(lambda: cost(desk))
    assert await cost(desk) == 1


async def test_the_total_survives_a_backup_and_is_rebuilt_from_the_logs(desk, nats_url):
    async with desk.replica(Agent(name="default", model=priced())) as services:
        await desk.request("set_tenant", {"tenant": ACME, "maxRuns": 3})
        kept, deleted = await desk.session(tenant=ACME), await desk.session(tenant=ACME)
        for session in (kept, kept, deleted):
            await session.run()
        await deleted.delete(wait=True)
        store, file = services.store, io.BytesIO()
        await back_up(store, file, lambda _: None)
        file.seek(0)
        await restore(store, file, lambda _: None, replace=True)
        assert await cost(desk) == 3 and (await desk.request("get_tenant", {"tenant": ACME}))["maxRuns"] == 3

        for lost, left in (("spend.>", 3), (">", 2)):
            await store.streams.purge(store.names.stream("catalog"), store.names.subject("catalog", lost))
            await rebuild.rebuild_catalog(store, lambda _: None)
            assert await cost(desk) == left


async def test_racing_counters_that_die_between_any_two_writes_count_each_call_once(nats_url, namespace, monkeypatch):
    chance = random.Random(1)
    async with caller(nats_url, namespace) as own:
        store = await Store.open(own.nc, namespace)
        swap = store.streams.swap

        async def dying_swap(*arguments):
            revision = await swap(*arguments)
            if chance.random() < 0.15:
                raise ConnectionAbortedError
            return revision

        async def count(session, calls):
            state = State(session, tenant=ACME, spent={"2031-01": Usage(total_tokens=calls, cost=calls)})
            await Spend(store.streams, store.names).count(state)

        with monkeypatch.context() as patch:
            patch.setattr(store.streams, "swap", dying_swap)
            for calls in range(1, 9):
                counts = [count(session, chance.randint(1, calls)) for session in "aabbc"]
                await asyncio.gather(*counts, return_exceptions=True)
        await asyncio.gather(*(count(session, 10) for session in "abc"))

        assert (await store.spend.total(ACME, "2031-01")).cost == 30
        await store.close()


async def test_a_total_is_raised_with_no_read_unless_another_process_has_changed_it(nats_url, namespace, monkeypatch):
    async with caller(nats_url, namespace) as api:
        store, reads = await Store.open(api.nc, namespace), []
        last = store.streams.last

        def state(session, calls):
            return State(session, tenant=ACME, spent={"2031-01": Usage(total_tokens=calls, cost=calls)})

        await store.spend.count(state("a", 1))
        monkeypatch.setattr(store.streams, "last", lambda *args: reads.append(args) or last(*args))
        await store.spend.count(state("a", 2))
        assert not reads

        await Spend(store.streams, store.names).count(state("b", 10))
        await store.spend.count(state("a", 3))

        assert (await store.spend.total(ACME, "2031-01")).cost == 13
        await store.close()
