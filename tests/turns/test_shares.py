"""A tenant whose work takes long leaves some of a worker to the others."""

import asyncio
import threading

from tests.support.desk import desk
from tests.support.stack import caller, replica
from tests.support.waiting import until
from tests.turns.test_max_runs import Floor
from turnstream import Agent, Compaction, Workers
from turnstream.agents.calling import threads
from turnstream.pools import Pool
from turnstream.testing import Call, Hold, ScriptedModel

__all__ = ["desk"]


async def test_a_tenants_long_runs_leave_a_slot_for_a_tenant_that_comes_later(nats_url, namespace):
    floor = Floor("noisy", "quiet")
    services = replica(nats_url, namespace, *floor.agents, workers=Workers(max_runs=11, drain_s=0))
    async with services, caller(nats_url, namespace) as api:
        for _ in range(12):
            await api.call(await api.create(agent="noisy", tenant="noisy"), "prompt", message="go")
        await floor.until_started(10)

        await api.call(await api.create(agent="quiet", tenant="quiet"), "prompt", message="go")

        await floor.until_started(11)
        assert floor.started == ["noisy"] * 10 + ["quiet"]


async def test_a_tenant_whose_sync_tools_hang_leaves_threads_for_another(desk, monkeypatch):
    monkeypatch.setattr(threads, "_threads", Pool("threads", 2))
    released, entered = threading.Event(), []

    def work(hang: bool) -> str:
        """Work."""
        entered.append(hang)
        return "worked" if not hang or released.wait(30) else "gave up"

    def answer(request):
        last = request.messages[-1]
        return Call("work", hang=last.text == "hang") if last.role == "user" else last.text

    await desk.serve(Agent(name="default", model=ScriptedModel(then=answer), tools=[work]))
    first, second, other = [await desk.session(tenant=name) for name in ("noisy", "noisy", "quiet")]
    await first.prompt(message="hang")
    await until(lambda: entered)

    assert "Too many sync functions" in (await second.run("hang"))["text"]
    assert (await other.run("go"))["text"] == "worked"
    released.set()


async def test_a_tenants_slow_summaries_let_anothers_pass(nats_url, namespace):
    summariser = ScriptedModel([hold := Hold(), "Slow."], then="Quick.")
    compaction = Compaction(model=summariser, keep_recent_tokens=1)
    agent = Agent(name="default", model=ScriptedModel(then="Done. " * 50), compaction=compaction)
    services = replica(nats_url, namespace, agent, workers=Workers(max_summaries=2, drain_s=0))
    async with services, caller(nats_url, namespace) as api:
        first, second, other = sessions = [await api.create(tenant=name) for name in ("noisy", "noisy", "quiet")]
        for session in sessions * 2:
            await api.call(session, "prompt", message="go", wait=True)
        await api.call(first, "compact")
        await hold.reached()
        stepped_aside = asyncio.create_task(api.call(second, "compact", wait=True))

        await api.call(other, "compact", wait=True)

        assert len(summariser.requests) == 2
        hold.release()
        await stepped_aside
