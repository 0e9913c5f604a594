"""An agent as its worker holds it."""

import contextlib
import copy
from collections.abc import AsyncIterator, Mapping
from typing import Any

from nats.aio.client import Client as Nats

from turnstream.agents.definition.agent import Agent, instructions_of, output_of, toolbox_of
from turnstream.agents.definition.capabilities import Capability, CommandContext, SlashCommand, as_command
from turnstream.agents.definition.hooks import HookRunner
from turnstream.agents.definition.toolbox import Toolbox
from turnstream.agents.files.skills import Skills
from turnstream.protocol.errors import CommandError
from turnstream.protocol.replies import SlashCommandInfo
from turnstream.protocol.subjects import Subjects
from turnstream.protocol.tools import Tool
from turnstream.protocol.wire import JsonObject


class HostedAgent:
    def __init__(self, agent: Agent, toolbox: Toolbox) -> None:
        self.agent = agent
        self.instructions = instructions_of(agent)
        self.output = output_of(agent)
        self.hooks = HookRunner.of(agent.hooks)
        self.toolbox = toolbox
        self.skills = Skills(agent.skills) if agent.skills else None
        self._commands: dict[str, SlashCommand[..., Any]] = {}
        for capability in agent.capabilities:
            if isinstance(capability, Capability):
                for command in map(as_command, capability.commands):
                    self._commands.setdefault(command.info.name, command)

    async def tools(self) -> Mapping[str, Tool]:
        """The tools that all sessions have, in a stable order. The first call may wait for MCP servers to start."""
        return await self.toolbox.tools()

    def tools_left_out(self) -> dict[str, str]:
        return self.toolbox.left_out()

    def commands(self) -> list[SlashCommandInfo]:
        return [command.info for command in self._commands.values()]

    async def execute_command(
        self, name: str, args: str, session_id: str, metadata: JsonObject, tenant: str | None = None
    ) -> Any:
        command = self._commands.get(name.removeprefix("/"))
        if command is None:
            known = ", ".join(f"/{known}" for known in self._commands) or "none"
            raise CommandError(
                "unknown_command", f"The agent {self.agent.name} has no command {name!r}. It has: {known}."
            )
        return await command.execute(args, CommandContext(session_id, copy.deepcopy(metadata), tenant))


@contextlib.asynccontextmanager
async def host(agent: Agent, nc: Nats, subjects: Subjects) -> AsyncIterator[HostedAgent]:
    """Connect an agent's remote tools and MCP servers for the length of the block."""
    async with toolbox_of(agent, nc, subjects) as toolbox:
        yield HostedAgent(agent, toolbox)
