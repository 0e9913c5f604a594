"""Who answers a run: the hosted agent, or a guest by value on its worker."""

from collections.abc import Mapping

from cachetools import LRUCache

from turnstream.agents import Config, HookContext, HostedAgent, fetch_guest
from turnstream.agents.policy import policy_of
from turnstream.engine.policy import Policy, chosen_model
from turnstream.engine.state import State
from turnstream.protocol.tools import GuestDefinition, Tool
from turnstream.protocol.wire import JsonObject
from turnstream.providers import Model, Providers
from turnstream.store import Store


class AgentRuntime:
    """What all runs of one hosted agent share."""

    def __init__(self, store: Store, config: Config, providers: Providers, hosted: HostedAgent) -> None:
        self.store, self.config, self.providers, self.hosted = store, config, providers, hosted
        self.default_model = config.model_name(hosted.agent)
        self._policies: LRUCache[str, tuple[Policy, Model | None]] = LRUCache(64)

    def policy(self, model_name: str) -> tuple[Policy, Model | None]:
        if not (found := self._policies.get(model_name)):
            found = self._policies[model_name] = policy_of(self.config, self.hosted.agent, model_name)
        return found


class RunBinding:
    """The instructions, tools and model that go with the policy last asked for."""

    def __init__(self, runtime: AgentRuntime) -> None:
        self.runtime = runtime
        self._own_tools: Mapping[str, Tool] = {}
        self._guests: dict[str | None, tuple[GuestDefinition, Mapping[str, Tool]]] = {}
        self.policy, self.model = runtime.policy(runtime.default_model)

    async def refresh_tools(self) -> None:
        self._own_tools = await self.runtime.hosted.tools()

    async def fetch_guest(self, session_id: str, token: str) -> None:
        store = self.runtime.store
        self._guests = {token: await fetch_guest(store.bus.nc, store.names, session_id, token)}

    def policy_for(self, state: State) -> Policy:
        runtime, token = self.runtime, state.run.guest_token if state.run else None
        if guest := self._guests.get(token):
            name = chosen_model(state, runtime.default_model, guest[0].model)
            self.policy, self.model = policy_of(runtime.config, runtime.hosted.agent, name, guest[0], token)
        else:
            self.policy, self.model = runtime.policy(chosen_model(state, runtime.default_model))
        return self.policy

    @property
    def instructions(self) -> str:
        guest = self._guests.get(self.policy.guest_token)
        return guest[0].instructions if guest else self.runtime.hosted.instructions

    @property
    def tools(self) -> Mapping[str, Tool]:
        guest = self._guests.get(self.policy.guest_token)
        return guest[1] if guest else self._own_tools

    def check(self, name: str, args: JsonObject) -> str | None:
        if tool := self.tools.get(name):
            return tool.check(args)
        return f"There is no tool named {name[:100]!r}. The tools are: {', '.join(self.tools) or 'none'}."


def hook_context(state: State) -> HookContext:
    run = state.run
    return HookContext(
        state.session_id, run.id if run else None, run.agent if run else state.agent, state.metadata or {}
    )
