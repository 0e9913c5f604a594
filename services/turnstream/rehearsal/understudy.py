"""The new agent, in the place of the old one in one session."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from msgspec import UNSET
from nats.aio.client import Client as Nats

from turnstream.agents import Agent, Config, host
from turnstream.agents.hosting.binding import RunBinding
from turnstream.agents.tools.callers_output import reader_for
from turnstream.engine.fold import run_of
from turnstream.engine.prompt.request import RequestCache
from turnstream.engine.run.answers import Answer, why_incomplete
from turnstream.engine.run.outputs import Reading
from turnstream.engine.state import Call as OpenCall
from turnstream.engine.state import State, wait_id_of
from turnstream.engine.waiting import approvals
from turnstream.protocol.errors import TurnstreamError
from turnstream.protocol.messages import ToolCall, Usage, text_of
from turnstream.protocol.subjects import DEFAULT_NAMESPACE, Subjects
from turnstream.protocol.tools import FINAL_RESULT
from turnstream.rehearsal.calling import Calls
from turnstream.rehearsal.logs import Skipped
from turnstream.rehearsal.report import Call, Decision, OpenWait
from turnstream.secrecy import SECRETS
from turnstream.turns.prepare import OfferedTools, PreparedCall, prepare
from turnstream.turns.runtime import AgentSetup, Registry, Scripts


@asynccontextmanager
async def set_up(
    config: Config, agent: Agent, registry: Registry, scripts: Scripts | None
) -> AsyncIterator[AgentSetup]:
    """Remote tools get a connection that is never opened, so nothing can reach them."""
    async with host(agent, Nats(), Subjects(DEFAULT_NAMESPACE)) as hosted:
        yield AgentSetup(config, hosted, registry, scripts)


class Understudy:
    """Give it a session's moments in order. Each request then builds on the last, here and in the provider's cache."""

    def __init__(self, setup: AgentSetup, calls: Calls) -> None:
        self._setup, self._calls, self._cache = setup, calls, RequestCache()
        self._binding = RunBinding(setup.hosted.agent.model_copy(update={"hooks": ()}), setup.choices)

    async def prepare(self, state: State, old: Decision) -> PreparedCall:
        """For an answer. Raises Skipped."""
        run, hosted = run_of(state), self._setup.hosted
        if run.guest_token:
            raise Skipped("A guest that was passed by value gave the answer, and its definition is not in the log.")
        if run.client_tools and hosted.agent.client_tools and "user_prompt_submit" in hosted.hooks.names:
            raise Skipped("The caller's tools have to pass `user_prompt_submit`, and a rehearsal runs no hook.")
        call = await self._prepare(state)
        # A user may never have signed in to a server of their own, so its absence counts only if its tools were used.
        if any(one.name not in call.tools.by_name for one in old.calls) and call.tools.outages:
            raise Skipped(" ".join(call.tools.outages))
        if outages := hosted.toolbox.outages():
            raise Skipped(" ".join(outages))
        return call

    async def _prepare(self, state: State) -> PreparedCall:
        state = state.copy()
        run_of(state).answer = None  # Or else a run would stay with its old model, if that is now a fallback.
        try:
            call = await prepare(state, self._setup, None, self._binding)
        except TurnstreamError as error:
            raise Skipped(str(error)) from None
        if call.policy.fault:
            raise Skipped(call.policy.fault)
        return call

    async def answer(self, call: PreparedCall) -> tuple[Decision, Usage]:
        """Raises Skipped."""
        model = call.models[0]
        request = call.request(model, self._cache.builder_for(call.target(model)))
        draft = await self._calls.ask(model, request, call.policy)
        answer = Answer(content=SECRETS.remove(draft.content()), stop_reason=draft.stop_reason)
        return await _decision(answer, call), draft.usage

    async def check_waits(self, state: State) -> tuple[list[OpenWait], list[OpenWait]]:
        """The open waits that it could not finish, and those that it would finish in another way."""
        try:
            tools = (await self._prepare(state)).tools
        except Skipped as obstacle:
            return [open_wait(state, call, str(obstacle)) for call in waiting_calls(state)], []
        broken, affected = [], []
        for call in waiting_calls(state):
            if reason := await _why_broken(state, call, tools):
                broken.append(open_wait(state, call, reason))
            elif reason := _how_affected(call, tools):
                affected.append(open_wait(state, call, reason))
        return broken, affected


def waiting_calls(state: State) -> list[OpenCall]:
    run = state.run
    return [call for call in run.calls.values() if call.wait] if run and not (run.guest_token or run.abort) else []


def open_wait(state: State, call: OpenCall, reason: str) -> OpenWait:
    assert call.wait
    return OpenWait(
        session_id=state.session_id, seq=call.wait.seq, wait_id=wait_id_of(call.wait), tool=call.name, reason=reason
    )


async def _why_broken(state: State, call: OpenCall, tools: OfferedTools) -> str | None:
    """An approved call has yet to run, and the callers of a nested one run again. Any other wait needs no tool."""
    if call.awaits_approval and (fault := await tools.check(call.name, call.args)):
        return fault
    while call.parent:
        call = run_of(state).calls[call.parent]
        if fault := await tools.check(call.name, call.args):
            return f"Its caller {call.name} could not go on. {fault}"
    return None


def _how_affected(call: OpenCall, tools: OfferedTools) -> str | None:
    if not (tool := tools.by_name.get(call.name)):
        return "The tool is gone. The wait can still be ended, and the model then reads its result."
    if call.awaits_approval and approvals.has_changed(call, call.args, tool.spec):
        return "The tool has changed, so the approver would be asked again."
    return None


async def _decision(answer: Answer, call: PreparedCall) -> Decision:
    """The answer, checked as a worker would check it."""
    tools, text = call.tools, text_of(answer.content)
    made = [block for block in answer.content if isinstance(block, ToolCall)]
    check = await tools.check_calls(answer)

    def problem_of(one: ToolCall) -> str | None:
        return "Its arguments are not valid JSON." if one.invalid_arguments else check(one.name, one.arguments)

    reader = await reader_for(tools.output, answer) if tools.output and answer.stop_reason != "paused" else None
    readings: list[Reading] = []
    if reader:
        readings = [reader.from_arguments(one.arguments) for one in made if one.name == FINAL_RESULT]
        readings = readings if made else [reader.from_text(text)]
        made = [one for one in made if one.name != FINAL_RESULT]
    reading = min(readings, key=lambda reading: bool(reading.problem), default=Reading(UNSET))
    return Decision(
        calls=[Call(name=one.name, arguments=one.arguments, problem=problem_of(one)) for one in made],
        text=text,
        output=UNSET if reading.problem else reading.output,
        problem=reading.problem,
        incomplete=why_incomplete(answer) if reader or not call.policy.allows_incomplete else None,
    )
