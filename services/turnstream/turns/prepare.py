"""The one step that prepares a model call. It runs outside any decision, may wait, and gives a value."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from turnstream.agents.files.tools import INSTRUCTIONS as WORKSPACE_INSTRUCTIONS
from turnstream.agents.hosting.binding import RunBinding
from turnstream.agents.tools.callers_output import CallersOutput
from turnstream.agents.tools.output import Output
from turnstream.agents.tools.waiting_tools import client_tool
from turnstream.engine.fold import run_of
from turnstream.engine.policy import Policy, chosen_thinking_level
from turnstream.engine.prompt.request import RequestBuilder, Target
from turnstream.engine.prompt.suspects import withheld_from
from turnstream.engine.prompt.tokens import TOOL_FRAME_TOKENS, tokens_in
from turnstream.engine.run import found_tools
from turnstream.engine.run.answers import Answer
from turnstream.engine.run.calls import MAX_CALLS, Check
from turnstream.engine.run.memory import INSTRUCTIONS as MEMORY_INSTRUCTIONS
from turnstream.engine.state import State
from turnstream.protocol.messages import ThinkingLevel, ToolCall
from turnstream.protocol.tools import FINAL_RESULT, RUN_CODE, SEARCH_TOOLS, Tool, ToolSpec
from turnstream.protocol.wire import JsonObject, clip, encode
from turnstream.providers import Model, ModelRequest
from turnstream.secrecy import SECRETS
from turnstream.turns.runtime import AgentSetup, Guest, answering


@dataclass(frozen=True)
class OfferedTools:
    """The tools at one point of a run, and the `deps` that they and their hooks get.

    `by_name` has them all, and a nested call may use any. The model is sent `specs`, and may call one that is on demand
    only if `state` has found it. `outages` say why some servers' tools are missing.
    """

    by_name: Mapping[str, Tool]
    state: State
    output: Output | CallersOutput | None = None
    deps: Any = None
    outages: Sequence[str] = ()
    images: bool = False  # Whether the file tools may show the model pictures.
    memory: str | None = None  # The name of the session's.

    @cached_property
    def specs(self) -> list[ToolSpec]:
        """`final_result` comes first, because a server that takes only so many tools is sent the first ones."""
        specs = [self.output.spec] if self.output else []
        specs += [tool.spec for tool in self.by_name.values() if not tool.spec.on_demand]
        if self.state.searches:
            on_demand = {name: tool.spec for name, tool in self.by_name.items() if tool.spec.on_demand}
            specs += [on_demand[name] for name in found_tools.offered(self.state, on_demand, len(specs))]
        return SECRETS.remove(specs) if SECRETS.may_be_in(encode(specs)) else specs  # A default may be a key.

    async def check_calls(self, answer: Answer) -> Check:
        """The engine cannot wait, so an answer's calls are checked beforehand."""
        faults: dict[bytes, str | None] = {}
        for call in [block for block in answer.content if isinstance(block, ToolCall)][:MAX_CALLS]:
            if faults:
                await asyncio.sleep(0)  # Many quick checks add up.
            faults[encode([call.name, call.arguments])] = self._unfound(call.name) or await self.check(
                call.name, call.arguments
            )
        return lambda name, args: faults.get(encode([name, args]))

    def _unfound(self, name: str) -> str | None:
        """A model that has not been shown a tool can only guess what its arguments mean."""
        if (tool := self.by_name.get(name)) and tool.spec.on_demand and name not in self._found:
            return f"Not run: find {name} with {SEARCH_TOOLS} first, to see how it is called."
        return None

    @cached_property
    def _found(self) -> set[str]:
        return set(found_tools.found(self.state))

    async def check(self, name: str, args: JsonObject) -> str | None:
        """What is wrong with a call, in words for the model."""
        if tool := self.by_name.get(name):
            return await tool.check(args)
        if self.output and name == FINAL_RESULT:
            return None  # The engine checks it, and ends it at once.
        names = clip(", ".join(spec.name for spec in self.specs), 2_000) or "none"
        return " ".join([f"There is no tool named {name[:100]!r}. The tools are: {names}.", *self.outages])


@dataclass(frozen=True)
class PreparedCall:
    """All that goes into one answer. `models` are in the order to ask them, and each is sent messages that suit it."""

    state: State
    policy: Policy
    models: Sequence[Model]
    thinking_level: ThinkingLevel
    instructions: str
    tools: OfferedTools
    records: bool = False

    @cached_property
    def _fixed_part(self) -> str:
        offered = [(spec.name, spec.description, spec.schema) for spec in self.tools.specs]
        return encode([self.instructions, offered]).decode()

    @property
    def fixed_tokens(self) -> int:
        return tokens_in(self._fixed_part) + TOOL_FRAME_TOKENS * len(self.tools.specs)

    def target(self, model: Model) -> Target:
        # Answers in the log hold a digest of this text, so its form must not change.
        preamble = f"[{encode(model.base_url).decode()},{self._fixed_part[1:]}"
        result_limit = self.policy.result_limit_in(model.context_window)
        withheld = withheld_from(self.state, model.api, model.id)
        agent, pdf = run_of(self.state).agent, model.images if model.pdf is None else model.pdf
        return Target(model.api, model.id, agent, preamble, model.images, result_limit, withheld, pdf)

    def request(self, model: Model, builder: RequestBuilder) -> ModelRequest:
        return ModelRequest(
            system=self.instructions,
            messages=builder.build(self.state.context),
            tools=self.tools.specs,
            thinking_level=self.thinking_level,
            max_tokens=model.max_tokens,
            memo=builder.memo,
            max_wait_s=self.policy.max_delay_ms / 1000,
        )


async def prepare(state: State, runtime: AgentSetup, guest: Guest | None, binding: RunBinding) -> PreparedCall:
    """Raises FunctionFailed or Blocked."""
    policy, models = await binding.choose_model(state, answering(guest, state))
    return PreparedCall(
        state=state,
        policy=policy,
        models=models,
        records=runtime.hosted.agent.record_requests,
        thinking_level=chosen_thinking_level(state, policy),
        instructions=await instructions_for(state, runtime, guest, binding),
        tools=await tools_for(state, runtime, guest, binding),
    )


async def instructions_for(state: State, runtime: AgentSetup, guest: Guest | None, binding: RunBinding) -> str:
    """The agent's own, the session's, and the run's: what changes least comes first."""
    visiting = answering(guest, state)
    own = visiting.instructions if visiting else await binding.instructions(state) or runtime.hosted.instructions
    workspace = WORKSPACE_INSTRUCTIONS if runtime.hosted.agent.workspace else ""
    memory = MEMORY_INSTRUCTIONS if await binding.memory_name(state) else ""
    skills = await runtime.hosted.skills.instructions() if runtime.hosted.skills else ""
    return SECRETS.remove(
        "\n\n".join(filter(None, [own, workspace, skills, memory, state.instructions, run_of(state).instructions]))
    )


async def tools_for(state: State, runtime: AgentSetup, guest: Guest | None, binding: RunBinding) -> OfferedTools:
    """Asked before each answer and each batch of calls. The order is stable, since tools begin a request's prefix."""
    if guest and guest.answers(state):
        tools, outages = guest.tools, []
    else:
        toolbox = await binding.toolbox(state, runtime.hosted.toolbox)
        tools, outages = await runtime.own_tools(toolbox), toolbox.outages()
    callers = {tool.name: client_tool(tool) for tool in await binding.client_tools(state) if tool.name not in tools}
    tools = {**tools, **callers} if callers else tools
    output: Output | CallersOutput | None = None if guest and guest.answers(state) else runtime.hosted.output
    # If the run's schema is that of the agent's own type, the type stays, so that its validators run too.
    if (schema := run_of(state).output_schema) is not None and not (output and output.schema == schema):
        output = CallersOutput(schema)
    if output and FINAL_RESULT in tools:
        tools = {name: tool for name, tool in tools.items() if name != FINAL_RESULT}
    if runtime.scripts and not (guest and guest.answers(state)):
        others = {name: tool for name, tool in tools.items() if name != RUN_CODE}
        tools = {**others, RUN_CODE: runtime.scripts.tool(others, has_files=bool(runtime.hosted.agent.workspace))}
    images = runtime.hosted.agent.workspace and binding.models(state, answering(guest, state)).policy.images
    return OfferedTools(
        tools, state, output, await binding.open_deps(state), outages, images, await binding.memory_name(state)
    )
