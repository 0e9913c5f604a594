"""Who answers a run: the hosted agent, or a guest by value on its worker."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from cachetools import TTLCache

from turnstream.agents import Config, HostedAgent, fetch_guest
from turnstream.agents.definition.agent import has_tools_on_demand, mcp_servers
from turnstream.agents.definition.toolbox import RunToolbox
from turnstream.agents.files.tools import file_tools
from turnstream.agents.hosting.model_choices import ModelChoices
from turnstream.agents.tools.search import Indexes, SearchTools
from turnstream.agents.tools.waiting_tools import ASK_USER, ask_user_tool, subagent_tool
from turnstream.engine.state import State
from turnstream.protocol.replies import AgentInfo
from turnstream.protocol.tools import SEARCH_TOOLS, GuestDefinition, Tool
from turnstream.providers import Providers
from turnstream.scheduling.slots import Slots
from turnstream.store import Store


@dataclass(frozen=True, slots=True)
class Guest:
    """An agent that a caller passed by value, as it was fetched from that caller."""

    token: str
    definition: GuestDefinition
    tools: Mapping[str, Tool]

    def answers(self, state: State) -> bool:
        return state.run is not None and state.run.guest_token == self.token


def answering(guest: Guest | None, state: State) -> GuestDefinition | None:
    return guest.definition if guest and guest.answers(state) else None


class Scripts(Protocol):
    def tool(self, tools: Mapping[str, Tool], *, has_files: bool) -> Tool:
        """`run_code`, for scripts that may call these tools."""


Registry = Callable[[str], Awaitable[AgentInfo | None]]
"""Finds an agent that some process hosts, by its name."""


class AgentSetup:
    """What an agent's requests are prepared from. It has no store, so a rehearsal can use it too."""

    def __init__(self, config: Config, hosted: HostedAgent, registry: Registry, scripts: Scripts | None) -> None:
        self.scripts = scripts if hosted.agent.code else None
        self.config, self.hosted, self._registry = config, hosted, registry
        self.choices = ModelChoices(config, hosted.agent)
        self._ask_user = {ASK_USER: ask_user_tool()} if hosted.agent.ask_user else {}
        self._subagent_tools: TTLCache[str, Tool] = TTLCache(len(hosted.agent.subagents), ttl=60)
        self._indexes, self._searches = Indexes(), has_tools_on_demand(hosted.agent)

    async def own_tools(self, toolbox: RunToolbox) -> Mapping[str, Tool]:
        tools, agent = await toolbox.tools(), self.hosted.agent
        if self._searches:  # Also while a server is down, so that the first tools of a request stay the same.
            servers = [server.name for server in mcp_servers(agent) if server.on_demand]
            tools = self._with_search(tools, servers, toolbox.outages())
        if agent.workspace:
            tools = {**tools, **file_tools()}
        if not (agent.ask_user or agent.subagents):
            return tools
        return {**tools, **self._ask_user, **{name: await self._subagent_tool(name) for name in agent.subagents}}

    def _with_search(
        self, tools: Mapping[str, Tool], servers: Sequence[str] = (), outages: Sequence[str] = ()
    ) -> Mapping[str, Tool]:
        index = self._indexes.of([tool.spec for tool in tools.values() if tool.spec.on_demand])
        return {**tools, SEARCH_TOOLS: SearchTools(index, servers, outages)}

    async def _subagent_tool(self, name: str) -> Tool:
        """A sub-agent that another process hosts is described by the registry."""
        if not (tool := self._subagent_tools.get(name)):
            described = self.config.agents.get(name) or await self._registry(name)
            about, takes_files = (described.description, described.workspace) if described else ("", False)
            tool = subagent_tool(name, about or "", takes_files=bool(takes_files) and self.hosted.agent.workspace)
            self._subagent_tools[name] = tool
        return tool


class AgentRuntime(AgentSetup):
    """What all runs of one hosted agent share."""

    def __init__(
        self,
        store: Store,
        config: Config,
        providers: Providers,
        hosted: HostedAgent,
        slots: Slots,
        scripts: Scripts | None = None,
    ) -> None:
        super().__init__(config, hosted, self._registered, scripts)
        self.store, self.providers, self.slots = store, providers, slots

    async def _registered(self, name: str) -> AgentInfo | None:
        entry = await self.store.catalog.agents.get(name)
        return entry.value if entry else None

    async def fetch_guest(self, session_id: str, token: str) -> Guest:
        definition, tools = await fetch_guest(self.store.bus.nc, self.store.names, session_id, token)
        if self.hosted.agent.workspace:
            tools = {**tools, **file_tools()}
        searches = any(spec.on_demand for spec in definition.tools)
        return Guest(token, definition, self._with_search(tools) if searches else tools)
