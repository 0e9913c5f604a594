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
from turnstream.turns.binding import AgentRuntime, RunBinding, hook_context


class Driver:
    def __init__(self, claim: LaneClaim, runtime: AgentRuntime) -> None:
        self._claim, self._runtime, self._binding = claim, runtime, RunBinding(runtime)

    async def drive(self) -> None:
        await self._binding.refresh_tools()
        action = await self._advance()
        while action:
            action = await self._act(action)

    async def _advance(self, take_in: Callable[[Step], None] | None = None) -> Action | None:
        """One commit: a result, and all that follows from it."""

        def decide(step: Step) -> Action | None:
            if take_in:
                take_in(step)
            return loop.advance(step, self._claim.agent, self._binding.policy_for)

        return await self._claim.commit(decide)

    async def _act(self, action: Action) -> Action | None:
        claim, binding, hooks = self._claim, self._binding, self._runtime.hosted.hooks
        match action:
            case loop.CallModel():
                await binding.refresh_tools()
                answer, policy = await ask_model(claim, binding, self._runtime.providers), binding.policy
                return await self._advance(lambda step: answers.finish(step, policy, answer, binding.check))
            case loop.RunTools():
                return await run_batch(claim, binding, hooks, self._advance)
            case loop.Screen(message=message):
                verdict = await claim.unless_stopped(hooks.user_prompt_submit(hook_context(claim.log.state), message))
                if screened := verdict.reason or "Blocked." if isinstance(verdict, Block) else verdict:
                    return await self._advance(lambda step: inputs.screened(step, message.input_id, screened))
            case loop.Notify(hook=due):
                context = replace(hook_context(claim.log.state), run_id=due.run_id, agent=due.agent)
                await hooks.notify(due.hook, context, due.outcome)
            case loop.FetchGuest(token=token):
                try:
                    await claim.unless_stopped(binding.fetch_guest(claim.log.session_id, token))
                except GuestGone:
                    return await self._advance(loop.suspend)
        return await self._advance()
