"""The agent that is hosted when no configuration names one. It is for trying turnstream out, and not for customers."""

import asyncio
from contextlib import suppress
from functools import cache
from typing import NoReturn

from turnstream.agents import Config, load_config
from turnstream.agents.definition.digest import definition_digest
from turnstream.agents.definition.policy import info_of
from turnstream.protocol.errors import CommandError
from turnstream.protocol.replies import AgentInfo
from turnstream.runtime import Services
from turnstream.store import Store

_NAME = "default"
_CHECK_INTERVAL_S = 1


def is_hosted_by(config: Config) -> bool:
    return _NAME in config.agents and definition_digest(config, config.agents[_NAME]) == _own_info().digest


async def refuse_a_deployment(store: Store, *, shared_server: bool) -> None:
    """Raise if the namespace has an agent in whose place, or on a shared server beside which, ours would answer."""
    tables = (store.catalog.agents, store.catalog.retired)
    for agent in [entry.value for table in tables async for entry in table.scan()]:
        is_in_the_way = not _is_as_ours(agent, shared_server) if agent.name == _NAME else shared_server
        if is_in_the_way:
            raise _refusal(store, agent)


async def serve_until_replaced(services: Services, *, shared_server: bool) -> NoReturn:
    """As `until_disconnected`. It also ends when a worker brings a real agent, whose turns ours would share."""
    while True:
        with suppress(TimeoutError):
            await asyncio.wait_for(services.until_disconnected(), _CHECK_INTERVAL_S)
        entry = None
        with suppress(CommandError):  # NATS is away.
            entry = await services.store.catalog.agents.get(_NAME)
        if entry and not _is_as_ours(entry.value, shared_server):
            raise _refusal(services.store, entry.value)


def _is_as_ours(agent: AgentInfo, shared_server: bool) -> bool:
    """On the user's own server, a first program's agent counts too, if it can do nothing that ours cannot."""
    ours = _own_info()
    if shared_server and agent.digest:
        return agent.digest == ours.digest
    return agent.model == ours.model and set(agent.tools) <= set(ours.tools) and not (agent.hooks or agent.shell)


@cache
def _own_info() -> AgentInfo:
    config = load_config(None)
    return info_of(config, config.agents[_NAME])


def _refusal(store: Store, agent: AgentInfo) -> CommandError:
    return CommandError(
        "unavailable",
        f"The namespace {store.names.namespace} has the agent {agent.name!r}, and no configuration here defines an "
        "agent. Start its worker, or give its --config. To try the demo agent, add --namespace demo.",
    )
