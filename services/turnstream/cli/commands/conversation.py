"""What `run` and `chat` share: a session, and a worker for its agent."""

from argparse import ArgumentParser, Namespace
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, get_args

from turnstream.cli.hosting.services import api_if_missing, check_may_host, load, require_key, services_if_missing
from turnstream.cli.options import add_common_options, config_path, connected, named_server, session_id
from turnstream.cli.output.terminal import note
from turnstream.client import Client, RunControls, Session
from turnstream.protocol.errors import CommandError, TurnstreamError
from turnstream.protocol.messages import ThinkingLevel
from turnstream.protocol.replies import AgentInfo

if TYPE_CHECKING:
    from turnstream.agents import Config

_WORKERS = ("turns", "compaction", "fanout")

# A worker looks offline for a few seconds after NATS restarts.
_MISSES_BEFORE_TAKEOVER = 3


def add_conversation_options(parser: ArgumentParser, *, json_help: str | None) -> None:
    whose = parser.add_mutually_exclusive_group()
    whose.add_argument("--session", type=session_id, metavar="ID", help="continue this session")
    whose.add_argument("--agent", metavar="NAME", help="start a session with this agent; default: default")
    parser.add_argument("--tenant", metavar="NAME", help="whose the new session is")
    parser.add_argument("--model", metavar="NAME", help="instead of the agent's, such as anthropic/ID or ollama/ID")
    parser.add_argument("--thinking", choices=get_args(ThinkingLevel), metavar="LEVEL", help="one of %(choices)s")
    add_common_options(parser, json_help=json_help)


def run_controls(args: Namespace) -> RunControls:
    return RunControls(model=args.model, thinking_level=args.thinking)


@asynccontextmanager
async def conversation(args: Namespace) -> AsyncIterator[Session]:
    """The session that the options name, or a new one. This process hosts its agent if no other does."""
    async with connected(args) as client, api_if_missing(client, args):
        session = await client.open_session(args.session) if args.session else None
        state = await session.get_state() if session else None
        if state and args.tenant not in (None, state.tenant):
            raise CommandError("invalid_request", "The session is not this tenant's. Leave out --tenant or --session.")
        agent = state.agent if state else args.agent or "default"
        worker = _FallbackWorker(client, args, agent, args.model or (state.model if state else None))
        async with services_if_missing(client, args, _WORKERS, await worker.config_at_start(), worker.config_later):
            yield session or await client.create_session(agent, tenant=args.tenant)


@dataclass
class _FallbackWorker:
    """Decides whether this process hosts the agent. It never does while another one does."""

    client: Client
    args: Namespace
    agent: str
    model: str | None
    misses: int = 0

    async def config_at_start(self) -> "Config | None":
        agents = await self.client.agents()
        if not self._is_online(agents):
            return await self._own_config(agents)
        if self.args.model:  # Checked now, so that a wrong name leaves no empty session behind.
            from turnstream.agents.definition.policy import check_model

            check_model(self.args.model, next(agent for agent in agents if agent.name == self.agent))
        if path := config_path(self.args):
            note(f"A running service hosts the agent {self.agent}, so its configuration counts, and not {path}.")
        return None

    async def config_later(self) -> "Config | None":
        try:
            agents = await self.client.agents()
        except CommandError:
            return None
        self.misses = 0 if self._is_online(agents) else self.misses + 1
        if self.misses != _MISSES_BEFORE_TAKEOVER:
            return None
        try:
            config = await self._own_config(agents)
        except TurnstreamError as error:
            note(f"Waiting for the agent's worker to return. {error}")
            return None
        note(f"The worker of the agent {self.agent} has left, so this command takes over.")
        return config

    def _is_online(self, agents: list[AgentInfo]) -> bool:
        return any(agent.name == self.agent and agent.online for agent in agents)

    async def _own_config(self, agents: list[AgentInfo]) -> "Config":
        """The configuration with only this agent and its sub-agents, so that others are left to their own workers.

        A worker takes the work of all its agent's sessions. So on a shared server, where the agent's own worker may
        only be restarting, this process hosts it only with the same definition.
        """
        from turnstream.agents.definition.policy import info_of
        from turnstream.cli.hosting import built_in

        config = load(self.args)
        online = [agent.name for agent in agents if agent.online]
        ours = {} if online and built_in.is_hosted_by(config) else config.agents
        if self.agent not in ours:
            raise CommandError(
                "unknown_agent",
                f"No worker hosts the agent {self.agent!r}. Give a --config that defines it, "
                f"or use one of: {', '.join(dict.fromkeys([*online, *ours]))}.",
            )
        await check_may_host(self.client, self.args, config)
        known = [agent for agent in agents if agent.name in ours] if named_server(self.args) else []
        different = [agent.name for agent in known if not _is_same(agent, info_of(config, ours[agent.name]))]
        if self.agent in different:
            raise CommandError(
                "unavailable",
                f"The service's agent {self.agent!r} is offline, and is not the one configured here. "
                "Start its worker, or give its --config. To change its definition, run `turnstream serve`.",
            )
        require_key(config, self.model or config.model_name(ours[self.agent]))
        left_to_others = (*online, *different)
        needed = [self.agent]
        for name in needed:  # It grows as it is read.
            needed += [each for each in ours[name].subagents if each in ours and each not in (*needed, *left_to_others)]
        return replace(config, agents={name: ours[name] for name in needed})


def _is_same(registered: AgentInfo, ours: AgentInfo) -> bool:
    if registered.digest:
        return registered.digest == ours.digest
    return (registered.model, registered.tools, registered.hooks) == (ours.model, ours.tools, ours.hooks)
