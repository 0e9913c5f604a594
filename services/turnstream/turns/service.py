"""One durable consumer for each hosted agent, and fair turns for the sessions that have a tenant."""

import asyncio
import importlib.util
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial

from turnstream.agents import Agent, Config, HookRunner, host
from turnstream.agents.definition.policy import info_of
from turnstream.bus.streams import StoreFull
from turnstream.chores import chore
from turnstream.engine.policy import GUARDS
from turnstream.pools import Holder, on_behalf_of
from turnstream.protocol.errors import CommandError, ConfigError
from turnstream.providers import Providers
from turnstream.scheduling.claims import Claims, LaneClaim
from turnstream.scheduling.consumer import Consumer, Handler
from turnstream.scheduling.fair_turns import FairTurns
from turnstream.scheduling.shares import Shares
from turnstream.scheduling.slots import Slots
from turnstream.store import Store
from turnstream.store.tables.queues import Item
from turnstream.telemetry import spans
from turnstream.turns.agent_requests import serve_agent_requests
from turnstream.turns.driver import Driver
from turnstream.turns.guard_service import check_no_older_process, serve_guards
from turnstream.turns.runtime import AgentRuntime, Scripts
from turnstream.turns.shell import run_shell

logger = logging.getLogger(__name__)

_RESTORE_CHECK_S = 1.0
_NEVER_REGISTERED = -1


@asynccontextmanager
async def serve_turns(
    store: Store, claims: Claims, shares: Shares, config: Config, providers: Providers
) -> AsyncIterator[None]:
    async with AsyncExitStack() as stack:
        consumers: list[Consumer | FairTurns] = []
        handlers: dict[str, Handler] = {}
        slots, epoch = Slots(config.workers.max_runs), store.bus.continuity.epoch
        if guarded := [name for name, agent in config.agents.items() if GUARDS & HookRunner.of(agent.hooks).names]:
            await check_no_older_process(store, guarded)
        scripts = await open_scripts(config, stack)
        try:
            for agent in config.agents.values():
                hosted = await stack.enter_async_context(host(agent, store.bus.nc, store.names))
                await stack.enter_async_context(serve_agent_requests(store, hosted))
                await stack.enter_async_context(serve_guards(store, hosted))
                try:
                    await _register(store, config, agent)
                except StoreFull as full:  # The process must start, so that sessions can be read and deleted.
                    logger.warning("The agent %s will be registered later. %s", agent.name, full)
                    epoch = _NEVER_REGISTERED
                runtime = AgentRuntime(store, config, providers, hosted, slots, scripts)
                handlers[agent.name] = _handler(runtime, claims)
                consumer = Consumer(store.streams, store.names, "turns", agent.name, handlers[agent.name], slots)
                await consumer.start()
                consumers.append(consumer)
            await (fair_turns := FairTurns(store, claims, shares, handlers, slots)).start()
            consumers.append(fair_turns)
            await stack.enter_async_context(chore(partial(_keep_registered, store, config, epoch)))
            yield
        finally:
            await asyncio.gather(*(consumer.stop(config.workers.drain_s) for consumer in consumers))


async def _register(store: Store, config: Config, agent: Agent) -> None:
    await store.catalog.agents.keep(agent.name, info_of(config, agent))
    store.guards.announce()


async def open_scripts(config: Config, stack: AsyncExitStack) -> Scripts | None:
    if not (name := next((agent.name for agent in config.agents.values() if agent.code), None)):
        return None
    if importlib.util.find_spec("pydantic_monty") is None:
        raise ConfigError(f"The agent {name!r} has `code`, which needs a sandbox. Install turnstream[code].")
    from turnstream.turns.code.tool import open_sandbox

    return await stack.enter_async_context(open_sandbox())


async def _keep_registered(store: Store, config: Config, epoch: int) -> None:
    """A registry that was restored, or full, may lack an agent that this process hosts, or have its older settings."""
    continuity = store.bus.continuity
    while True:
        await asyncio.sleep(_RESTORE_CHECK_S)
        if (now := continuity.epoch) != epoch:
            with suppress(CommandError):  # The store is not back yet, or is still full.
                for agent in config.agents.values():
                    await _register(store, config, agent)
                epoch = now


def _handler(runtime: AgentRuntime, claims: Claims) -> Handler:
    store, agent = runtime.store, runtime.hosted.agent

    async def perform(claim: LaneClaim) -> None:
        if claim.lane == "shell":
            guard = await store.guards.of(claim.log.state, as_worker=True)
            await run_shell(claim, agent, runtime.config.secret_variables, guard)
        else:
            state = claim.log.state
            with spans.invoking_agent(state), on_behalf_of(Holder.of(state.tenant, "session", state.session_id)):
                await Driver(claim, runtime).drive()
            await store.spend.count(claim.log.state)  # Now, so that the tenant's cap holds for the next run.

    async def handle(item: Item) -> float | None:
        return await claims.work_on(item, agent.name, perform)

    return handle
