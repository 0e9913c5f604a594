"""`workers.max_runs` holds for a process, over all its agents."""

import asyncio

from tests.support.stack import caller, replica
from tests.support.waiting import until
from turnstream import Agent
from turnstream.agents import Workers
from turnstream.testing import Call, ScriptedModel


class Floor:
    """Agents whose runs each stay in a tool until the test lets one go."""

    def __init__(self, *names):
        self.started, self.running, self.most_at_once, self.exits = [], 0, 0, asyncio.Semaphore(0)
        self.agents = [self._agent(name) for name in names]

    def _agent(self, name):
        async def work() -> str:
            """Work."""
            self.started.append(name)
            self.running += 1
            self.most_at_once = max(self.most_at_once, self.running)
            await self.exits.acquire()
            self.running -= 1
            return "worked"

        model = ScriptedModel(then=lambda request: Call("work") if request.messages[-1].role == "user" else "Done.")
        return Agent(name=name, model=model, tools=[work])

    async def until_started(self, count):
        await until(lambda: len(self.started) >= count, what=f"{count} runs to start")


async def prompt(api, agent, count):
    for _ in range(count):
        await api.call(await api.create(agent=agent), "prompt", message="go")


async def test_agents_share_the_slots_and_take_turns_when_there_are_too_few(nats_url, namespace):
    floor = Floor("busy", "other", "idle")
    services = replica(nats_url, namespace, *floor.agents, workers=Workers(max_runs=3, drain_s=0))
    async with services, caller(nats_url, namespace) as api:
        await prompt(api, "busy", 12)
        await floor.until_started(3)  # One agent may use every slot while the others have no work.
        await prompt(api, "other", 3)

        for count in range(4, 16):
            floor.exits.release()
            await floor.until_started(count)

    assert floor.most_at_once == 3
    assert floor.started[:11].count("other") == 3


async def test_an_item_that_finds_no_slot_goes_to_a_process_that_has_one(nats_url, namespace):
    full, spare = Floor("busy", "other"), Floor("other")
    workers = Workers(max_runs=1, drain_s=0)
    async with replica(nats_url, namespace, *full.agents, workers=workers), caller(nats_url, namespace) as api:
        await prompt(api, "busy", 1)
        await full.until_started(1)
        await prompt(api, "other", 1)

        async with replica(nats_url, namespace, *spare.agents, only=["turns"], workers=workers):
            await spare.until_started(1)

    assert (full.started, spare.started) == (["busy"], ["other"])
