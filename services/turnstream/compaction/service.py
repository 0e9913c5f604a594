"""One durable consumer for each hosted agent, since the agent says which model writes its summaries."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from turnstream.agents import Agent, Config
from turnstream.agents.hosting.model_choices import ModelChoices
from turnstream.compaction.summariser import summarise
from turnstream.pools import Exhausted, Holder, Pool, on_behalf_of
from turnstream.providers import Providers
from turnstream.scheduling.claims import Claims
from turnstream.scheduling.consumer import Consumer
from turnstream.store import Store
from turnstream.store.tables.queues import Item

STEP_ASIDE_S = 2.0
"""How long the item of a tenant that has its share goes back to the queue, so that those behind it can pass."""


@asynccontextmanager
async def serve_compaction(store: Store, claims: Claims, config: Config, providers: Providers) -> AsyncIterator[None]:
    def consumer_for(agent: Agent) -> Consumer:
        choices, slots = ModelChoices(config, agent), Pool("summaries", config.workers.max_summaries)

        async def handle(item: Item) -> float | None:
            with on_behalf_of(Holder.of((await store.logs.cached(item.session_id)).state.tenant)):
                try:
                    place = slots.take()
                except Exhausted:
                    return STEP_ASIDE_S
                with place:
                    return await claims.work_on(
                        item, agent.name, lambda claim: summarise(claim, agent, choices, providers, store)
                    )

        return Consumer(store.streams, store.names, "compaction", agent.name, handle, config.workers.max_summaries)

    consumers: list[Consumer] = []
    try:
        for consumer in map(consumer_for, config.agents.values()):
            await consumer.start()
            consumers.append(consumer)
        yield
    finally:
        await asyncio.gather(*(consumer.stop(config.workers.drain_s) for consumer in consumers))
