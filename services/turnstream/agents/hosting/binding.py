"""What an agent's functions give for one run. It lives on the worker alone, so a takeover works it out again."""

import logging
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any
from uuid import UUID

from msgspec import structs

from turnstream.agents.calling.containment import CallFailed, guarded
from turnstream.agents.calling.context import ContextFunction, SessionContext, evaluate
from turnstream.agents.calling.deps import deps_for_run, with_deps
from turnstream.agents.calling.threads import RunInThread
from turnstream.agents.definition.agent import Agent, instructions_of, is_function
from turnstream.agents.definition.hooks import HookContext, HookRunner
from turnstream.agents.definition.toolbox import RunToolbox, Toolbox
from turnstream.agents.definition.versions import checked_version
from turnstream.agents.hosting.model_choices import ModelChoices, RunModels
from turnstream.agents.hosting.screening import Screen
from turnstream.agents.mcp.server import Headers, McpServer, checked_headers
from turnstream.engine.state import State
from turnstream.protocol.commands import ClientTool
from turnstream.protocol.errors import TurnstreamError
from turnstream.protocol.limits import MAX_NAME_CHARS
from turnstream.protocol.tools import GuestDefinition, GuestGone
from turnstream.protocol.wire import clip, valid_text
from turnstream.providers import Model

log = logging.getLogger(__name__)


class FunctionFailed(TurnstreamError):
    """One of an agent's functions raised, hung, or gave something that cannot be used."""


class RunBinding:
    """The deps, model, memory and MCP servers' headers hold for a run, until its session's metadata changes."""

    def __init__(self, agent: Agent, choices: ModelChoices) -> None:
        self._agent, self._choices = agent, choices
        self._bound_for: tuple[str | None, object] | None = None
        self._failure: FunctionFailed | None = None
        self._model: str | Model | None = None
        self._version: str | None = None
        self.deps: Any = None
        self._hooks = HookRunner.of(agent.hooks)
        self._screened_tools: tuple[object, tuple[ClientTool, ...]] = (None, ())
        self._toolbox: tuple[object, RunToolbox] | None = None
        self._memory: tuple[object, str | None] | None = None

    def models(self, state: State, guest: GuestDefinition | None = None) -> RunModels:
        """It neither waits nor changes anything, so the engine may ask in the middle of a decision."""
        current = self._bound_for == _occasion(state)
        policy, models = self._choices.for_run(state, guest, self._model if current else None)
        if callable(self._agent.version) and not guest:
            version = self._version if current else None
            policy = structs.replace(policy, agent_version=version, awaits_choice=policy.awaits_choice or not version)
        return RunModels(policy, models)

    async def open_deps(self, state: State, run_id: str | None = None) -> Any:
        """What to give to `with_deps`. `run_id` is that of a run which has ended, for its last hook."""
        if (occasion := _occasion(state, run_id)) != self._bound_for:
            self._bound_for = self._failure = self._model = self._version = self.deps = None
            if function := self._agent.deps:
                ctx = replace(SessionContext._of(state), run_id=occasion[0])
                try:
                    self.deps = await self._checked("deps", state, lambda: deps_for_run(function, ctx))
                except FunctionFailed as failure:
                    self._failure = failure
            self._bound_for = occasion
        if self._failure:
            raise self._failure
        return self.deps

    async def version(self, state: State) -> str | None:
        if not callable(function := self._agent.version):
            return self._choices.version
        await self.open_deps(state)
        self._version = self._version or await self._call("version", function, state, checked_version)
        return self._version

    async def choose_model(self, state: State, guest: GuestDefinition | None = None) -> RunModels:
        if not guest:
            await self.version(state)
        if self.models(state, guest).policy.awaits_choice and is_function(function := self._agent.model):
            self._model = await self._call("model", function, state, self._choices.usable)
        return self.models(state, guest)

    async def instructions(self, state: State) -> str | None:
        """None if they are not a function. It is called for each answer, so it can tell of what tools have done."""
        if not callable(function := self._agent.instructions):
            return None
        return instructions_of(self._agent, await self._call("instructions", function, state, _as_text))

    async def memory_name(self, state: State) -> str | None:
        """Whose memory the session has. None if the agent keeps none, or nothing says whose. Raises FunctionFailed."""
        if callable(choice := self._agent.memory):
            if not self._memory or self._memory[0] != _occasion(state):
                self._memory = _occasion(state), await self._call("memory", choice, state, _as_memory_name)
            return self._memory[1]
        try:
            return _as_memory_name((state.metadata or {}).get(choice)) if choice else None
        except TypeError as error:
            raise FunctionFailed(f"The session's metadata {choice!r} cannot name its memory. {error}") from None

    async def toolbox(self, state: State, shared: Toolbox) -> RunToolbox:
        """Its `tools` raises FunctionFailed."""
        if not self._toolbox or self._toolbox[0] != _occasion(state):
            await self.open_deps(state)  # Once, before several servers' functions want them at the same time.
            self._toolbox = _occasion(state), shared.for_run(lambda server: partial(self._headers, server, state))
        return self._toolbox[1]

    async def _headers(self, server: McpServer, state: State) -> Headers | None:
        assert callable(server.headers)
        headers: Headers | None = await self._call(f"mcp.{server.name}.headers", server.headers, state, _as_headers)
        return headers

    async def screen(self, state: State) -> Screen:
        return Screen(self._hooks, HookContext._of(state, await self.open_deps(state)), state.updated_at)

    @property
    def screens_inputs(self) -> bool:
        return "user_prompt_submit" in self._hooks.names

    async def client_tools(self, state: State) -> tuple[ClientTool, ...]:
        """The caller's tools, as the hooks leave them. Raises Blocked."""
        offered = state.run.client_tools if state.run and self._agent.client_tools else ()
        if not (offered and self.screens_inputs):
            return offered
        if self._screened_tools[0] != (asked := (_occasion(state), offered)):
            screen = await self.screen(state)
            self._screened_tools = asked, await screen.json(offered, tuple[ClientTool, ...], "tools")
        return self._screened_tools[1]

    async def summary_instructions(self, state: State) -> str:
        """What the caller of `compact` asked for, as the hooks leave it. Raises Blocked."""
        text = state.summary.instructions if state.summary else ""
        if not (text and self.screens_inputs):
            return text
        return await (await self.screen(state)).text(text, "compaction")

    async def _call(self, name: str, function: ContextFunction, state: State, read: Callable[[Any], Any]) -> Any:
        ctx = SessionContext._of(state, await self.open_deps(state))
        if name != "version":
            ctx = replace(ctx, version=await self.version(state))

        async def work(deps: Any, run: RunInThread) -> Any:
            return read(await evaluate(function, replace(ctx, deps=deps), run))

        return await self._checked(name, state, lambda: with_deps(ctx.deps, work))

    async def _checked(self, name: str, state: State, work: Callable[[], Awaitable[Any]]) -> Any:
        label = f"The {name} function of the agent {self._agent.name}"
        try:
            return await guarded(work, label, self._agent.function_timeout_s)
        except (CallFailed, GuestGone) as failure:
            message = f"{label} failed: {clip(str(failure), 2_000)}"
            log.warning("%s", message, exc_info=failure.__cause__, extra={"session_id": state.session_id})
            raise FunctionFailed(message) from None


def _occasion(state: State, run_id: str | None = None) -> tuple[str | None, object]:
    return run_id or (state.run.id if state.run else None), state.metadata


def _as_headers(value: object) -> Headers | None:
    return None if value is None else checked_headers(value)


def _as_memory_name(value: object) -> str | None:
    """The id 42 and the text "42" are one user, since a token and `open_memory` can give only text."""
    if value is None or value == "":
        return None
    if isinstance(value, bool) or not isinstance(value, str | int | UUID) or len(str(value)) > MAX_NAME_CHARS:
        raise TypeError(f"Give text of up to {MAX_NAME_CHARS} characters, or a whole number.")
    return valid_text(str(value))


def _as_text(value: object) -> str:
    if not isinstance(value, str | None):
        raise TypeError(f"Return text, not a {type(value).__name__}.")
    return value or ""
