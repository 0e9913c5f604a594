"""Who answers a run: the hosted agent, or a guest by value on its worker."""

from collections.abc import Mapping
from dataclasses import dataclass

from turnstream.agents import Config, HookContext, HostedAgent, fetch_guest
from turnstream.agents.policy import ModelChoices, RunModels
from turnstream.engine.state import State
from turnstream.protocol.tools import GuestDefinition, Tool
from turnstream.providers import Providers
from turnstream.store import Store


@dataclass(frozen=True, slots=True)
class Guest:
    """An agent that a caller passed by value, as it was fetched from that caller."""

    token: str
    definition: GuestDefinition
    tools: Mapping[str, Tool]

    def answers(self, state: State) -> bool:
        return state.run is not None and state.run.guest_token == self.token


class AgentRuntime:
    """What all runs of one hosted agent share."""

    def __init__(self, store: Store, config: Config, providers: Providers, hosted: HostedAgent) -> None:
        self.store, self.config, self.providers, self.hosted = store, config, providers, hosted
        self._choices = ModelChoices(config, hosted.agent)

    def models_for(self, state: State, guest: Guest | None) -> RunModels:
        """It neither waits nor changes anything, so the engine may ask in the middle of a decision."""
        if guest and guest.answers(state):
            return self._choices.for_run(state, guest.definition)
        return self._choices.for_run(state)

    async def fetch_guest(self, session_id: str, token: str) -> Guest:
        return Guest(token, *await fetch_guest(self.store.bus.nc, self.store.names, session_id, token))


def hook_context(state: State) -> HookContext:
    run = state.run
    return HookContext(
        state.session_id, run.id if run else None, run.agent if run else state.agent, state.metadata or {}
    )
