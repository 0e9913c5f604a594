"""One durable consumer for each hosted agent."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from turnstream.agents import Config, host
from turnstream.agents.policy import info_of
from turnstream.protocol.errors import CommandError
from turnstream.providers import Providers
from turnstream.store import Store
from turnstream.store.work.claims import LaneClaim
from turnstream.store.work.consumer import Consumer
from turnstream.store.work.queues import Item
from turnstream.telemetry import spans
from turnstream.turns.driver import Driver
from turnstream.turns.runtime import AgentRuntime
from turnstream.turns.shell import run_shell
from turnstream.turns.slash import serve_slash_commands

_RESTORE_CHECK_S = 1.0


@asynccontextmanager
async def serve_turns(store: Store, config: Config, providers: Providers) -> AsyncIterator[None]:
    async with AsyncExitStack() as stack:
        consumers: list[Consumer] = []
        try:
            for agent in config.agents.values():
                hosted = await stack.enter_async_context(host(agent, store.bus.nc, store.names))
                await stack.enter_async_context(serve_slash_commands(store, hosted))
                await store.catalog.agents.keep(agent.name, info_of(config, agent))
                consumer = _consumer(AgentRuntime(store, config, providers, hosted))
                await consumer.start()
                consumers.append(consumer)
            stack.callback(asyncio.create_task(_register_after_restores(store, config)).cancel)
            yield
        finally:
            await asyncio.gather(*(consumer.stop(config.workers.drain_s) for consumer in consumers))


async def _register_after_restores(store: Store, config: Config) -> None:
    """A restored registry may lack an agent that this process hosts, or have its older settings."""
    continuity = store.bus.continuity
    epoch = continuity.epoch
    while True:
        await asyncio.sleep(_RESTORE_CHECK_S)
        if (now := continuity.epoch) != epoch:
            with suppress(CommandError):  # The store is not back yet.
                for agent in config.agents.values():
                    await store.catalog.agents.keep(agent.name, info_of(config, agent))
                epoch = now


def _consumer(runtime: AgentRuntime) -> Consumer:
    store, agent = runtime.store, runtime.hosted.agent

    async def perform(claim: LaneClaim) -> None:
        if claim.lane == "shell":
            await run_shell(claim, agent, runtime.config.secret_variables)
        else:
            with spans.invoking_agent(claim.log.state):
                await Driver(claim, runtime).drive()

    async def handle(item: Item) -> float | None:
        return await store.claims.work_on(item, agent.name, perform)

    return Consumer(store.streams, store.names, "turns", agent.name, handle, runtime.config.workers.max_runs)
