"""Does what the engine asks for, and hands back the result, until the engine has nothing more to ask."""

from collections.abc import Callable
from dataclasses import replace

from turnstream.agents import Block, GuestGone
from turnstream.engine import answers, inputs, loop
from turnstream.engine.loop import Action
from turnstream.engine.step import Step
from turnstream.store.work.claims import LaneClaim
from turnstream.turns.answering import ask_model
from turnstream.turns.batch import run_batch
from turnstream.turns.prepare import prepare, tools_for
from turnstream.turns.runtime import AgentRuntime, Guest, hook_context


class Driver:
    def __init__(self, claim: LaneClaim, runtime: AgentRuntime) -> None:
        self._claim, self._runtime = claim, runtime
        self._guest: Guest | None = None

    async def drive(self) -> None:
        action = await self._advance()
        while action:
            action = await self._act(action)

    async def _advance(self, take_in: Callable[[Step], None] | None = None) -> Action | None:
        """One commit: a result, and all that follows from it."""

        def decide(step: Step) -> Action | None:
            if take_in:
                take_in(step)
            return loop.advance(
                step, self._claim.agent, lambda state: self._runtime.models_for(state, self._guest).policy
            )

        return await self._claim.commit(decide)

    async def _act(self, action: Action) -> Action | None:
        claim, runtime, hooks = self._claim, self._runtime, self._runtime.hosted.hooks
        match action:
            case loop.CallModel():
                if call := await claim.unless_stopped(prepare(claim.log.state, runtime, self._guest)):
                    answer = await ask_model(claim, call, runtime.providers)
                    return await self._advance(
                        lambda step: answers.finish(step, call.policy, answer, call.tools.check, call.tools.output)
                    )
            case loop.RunTools():
                if tools := await claim.unless_stopped(tools_for(claim.log.state, runtime, self._guest)):
                    return await run_batch(claim, runtime, tools, self._advance)
            case loop.Screen(message=message):
                verdict = await claim.unless_stopped(hooks.user_prompt_submit(hook_context(claim.log.state), message))
                if screened := verdict.reason or "Blocked." if isinstance(verdict, Block) else verdict:
                    return await self._advance(lambda step: inputs.screened(step, message, screened))
            case loop.Notify(hook=due):
                context = replace(hook_context(claim.log.state), run_id=due.run_id, agent=due.agent)
                await hooks.notify(due.hook, context, due.outcome)
            case loop.FetchGuest(token=token):
                try:
                    self._guest = await claim.unless_stopped(runtime.fetch_guest(claim.log.session_id, token))
                except GuestGone:
                    return await self._advance(loop.suspend)
        return await self._advance()
