"""Does what the engine asks for, and hands back the result, until the engine has nothing more to ask."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from turnstream.agents import Block, GuestGone, HookContext
from turnstream.agents.hosting.binding import FunctionFailed, RunBinding
from turnstream.agents.hosting.screening import Blocked
from turnstream.agents.tools.callers_output import reader_for
from turnstream.engine import loop
from turnstream.engine.commands import lifecycle
from turnstream.engine.fold import run_of
from turnstream.engine.loop import Action
from turnstream.engine.policy import GUARDS
from turnstream.engine.run import answers, inputs
from turnstream.engine.run.answers import Answer
from turnstream.engine.step import Step
from turnstream.history_door import screen_history
from turnstream.protocol.errors import CommandError
from turnstream.protocol.messages import ToolCall, UserMessage
from turnstream.provider_door import ProviderDoor
from turnstream.scheduling.claims import LaneClaim
from turnstream.store.tables.guards import Guard
from turnstream.turns import checking
from turnstream.turns.answering import ask_model
from turnstream.turns.batch import run_batch
from turnstream.turns.memory import news_of_memory
from turnstream.turns.prepare import PreparedCall, prepare, tools_for
from turnstream.turns.runtime import AgentRuntime, Guest, answering


class Driver:
    def __init__(self, claim: LaneClaim, runtime: AgentRuntime) -> None:
        self._claim, self._runtime = claim, runtime
        self._guest: Guest | None = None
        self._binding = RunBinding(runtime.hosted.agent, runtime.choices)

    async def drive(self) -> None:
        action = await self._advance()
        while action:
            try:
                action = await self._act(action)
            except FunctionFailed as failure:
                error = await (await self._guard()).error(str(failure))
                action = await self._advance(partial(loop.fail_run, error=error))
            except Blocked as blocked:
                error = await (await self._guard()).error(str(blocked))
                action = await self._advance(partial(loop.fail_run, error=error, code="blocked"))

    async def _advance(self, take_in: Callable[[Step], None] | None = None) -> Action | None:
        """One commit: a result, and all that follows from it."""

        def decide(step: Step) -> Action | None:
            if GUARDS & self._runtime.hosted.hooks.names:  # No command has marked a session that a timer wakes.
                lifecycle.mark_guarded(step)
            if take_in:
                take_in(step)
            return loop.advance(
                step, self._claim.agent, lambda state: self._binding.models(state, answering(self._guest, state)).policy
            )

        return await self._claim.commit(decide)

    async def _act(self, action: Action) -> Action | None:
        claim, runtime, hooks = self._claim, self._runtime, self._runtime.hosted.hooks
        state, binding = claim.log.state, self._binding
        match action:
            case loop.ChooseModel():
                await claim.unless_stopped(binding.choose_model(state, answering(self._guest, state)))
            case loop.CallModel():
                await screen_history(claim, binding, runtime.store)
                if runtime.hosted.agent.memory:
                    await self._show_memory()
                if call := await claim.unless_stopped(prepare(claim.log.state, runtime, self._guest, binding)):
                    return await self._answer(call)
            case loop.RunTools():
                if tools := await claim.unless_stopped(tools_for(state, runtime, self._guest, binding)):
                    return await run_batch(claim, runtime, tools, self._advance)
            case loop.Screen(message=message):
                verdict = await claim.unless_stopped(self._screen(action))
                if screened := verdict.reason or "Blocked." if isinstance(verdict, Block) else verdict:
                    return await self._advance(lambda step: inputs.screened(step, message, screened))
            case loop.Notify(hook=due):
                with suppress(FunctionFailed):  # The hook may be the one that reports failed runs, so it fires anyway.
                    await binding.open_deps(state, due.run_id)
                context = replace(HookContext._of(state, binding.deps), run_id=due.run_id, agent=due.agent)
                await hooks.notify(due.hook, context, due.outcome)
            case loop.FetchGuest(token=token):
                try:
                    self._guest = await claim.unless_stopped(runtime.fetch_guest(claim.log.session_id, token))
                except GuestGone:
                    return await self._advance(loop.suspend)
        return await self._advance()

    async def _show_memory(self) -> None:
        claim, binding, state = self._claim, self._binding, self._claim.log.state
        limit = binding.models(state, answering(self._guest, state)).policy.result_limit
        if news := await claim.unless_stopped(news_of_memory(self._runtime.store, state, binding, limit)):
            await claim.commit(news)

    async def _answer(self, call: PreparedCall) -> Action | None:
        claim, runtime = self._claim, self._runtime
        guard = await self._guard()
        async with ProviderDoor(claim, call.policy, runtime.store, runtime.providers) as door:
            answer = await ask_model(claim, call, door, watched=not guard.agents_with("post_answer"))
            if guard:
                answer = await self._checked(answer, call, guard)
            tools, has_calls = call.tools, any(isinstance(block, ToolCall) for block in answer.content)
            checked = await claim.unless_stopped(tools.check_calls(answer)) if has_calls else None
            check = checked or (lambda *_: None)  # There are no calls, or the run has been stopped.
            reader = await claim.unless_stopped(reader_for(tools.output, answer)) if tools.output else None
            return await self._advance(lambda step: answers.finish(step, call.policy, answer, check, reader))

    async def _screen(self, action: loop.Screen) -> UserMessage | Block:
        screen = await self._binding.screen(self._claim.log.state)
        verdict, guard = await screen.input(action.message, action.call), await self._guard()
        if isinstance(verdict, Block):
            return Block(await guard.error(verdict.reason))
        try:  # A hook may have added something that it looked up.
            return await guard.value(verdict, "input", besides=action.message)
        except CommandError:
            return Block("What the user_prompt_submit hook gave did not pass the before_log hook.")

    async def _checked(self, answer: Answer, call: PreparedCall, guard: Guard) -> Answer:
        state = self._claim.log.state
        ctx, opened = HookContext._of(state, call.tools.deps), run_of(state).answer
        assert opened
        passed = await self._claim.unless_stopped(checking.checked(answer, opened, guard, self._runtime.hosted, ctx))
        return passed or checking.unchecked(answer, guard)

    async def _guard(self) -> Guard:
        return await self._runtime.store.guards.of(self._claim.log.state, as_worker=True)
