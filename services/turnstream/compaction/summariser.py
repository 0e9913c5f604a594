"""One attempt at one summary."""

from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from turnstream.agents import Agent
from turnstream.agents.hosting.binding import FunctionFailed, RunBinding
from turnstream.agents.hosting.model_choices import ModelChoices, RunModels
from turnstream.agents.hosting.screening import Blocked
from turnstream.engine.policy import Policy
from turnstream.engine.prompt import transcript
from turnstream.engine.run import summaries
from turnstream.history_door import screen_history
from turnstream.protocol.messages import TextContent, Usage, UserMessage, text_of
from turnstream.provider_door import ProviderDoor
from turnstream.providers import Draft, Model, ModelError, ModelRequest, Providers
from turnstream.providers.errors import NotAdmitted
from turnstream.scheduling.claims import LaneClaim
from turnstream.store import Store
from turnstream.store.tables.guards import Guard


async def summarise(claim: LaneClaim, agent: Agent, choices: ModelChoices, providers: Providers, store: Store) -> None:
    state = claim.log.state
    binding, guard = RunBinding(agent, choices), await store.guards.of(state, as_worker=True)
    try:
        instructions = await binding.summary_instructions(state)
        await screen_history(claim, binding, store)
    except (Blocked, FunctionFailed) as failure:
        error = await guard.error(str(failure))
        await claim.commit(partial(summaries.refuse, error=error, usage=Usage(), code="blocked"))
        return
    try:
        own = await binding.choose_model(state)
    except FunctionFailed as failure:
        own = RunModels(replace(binding.models(state).policy, fault=str(failure)), [])
    async with ProviderDoor(claim, own.policy, store, providers) as door:
        await _summarise(claim, own.policy, choices.for_summary(state) or own, door, instructions, guard)


async def _summarise(
    claim: LaneClaim, policy: Policy, writers: RunModels, door: ProviderDoor, instructions: str, guard: Guard
) -> None:
    writer_policy, models = writers
    if not (job := await claim.commit(lambda step: summaries.begin(step, policy))):
        return
    writer = _Writer(door, models, max_wait_s=policy.max_delay_ms / 1000)
    try:
        if not models:
            raise ModelError("final", writer_policy.fault or "")
        first = door.providers.healthy_first(models)[0]
        plan = transcript.Summarising(
            job.entries, instructions, first.context_window, min(first.max_tokens, job.max_tokens)
        )
        await claim.unless_stopped(writer.write(plan))
    except NotAdmitted as refusal:
        await claim.commit(partial(summaries.refuse, error=refusal.message, usage=door.usage()))
    except (ModelError, transcript.Unusable) as error:
        message = await guard.error(str(error))
        kind, retry_after_ms = (error.kind, error.retry_after_ms) if isinstance(error, ModelError) else (None, None)
        await claim.commit(lambda step: summaries.fail(step, policy, job, message, door.usage(), kind, retry_after_ms))
    else:
        past = await claim.log.state_at(job.to_seq) if job.to_seq else None
        await claim.commit(lambda step: summaries.succeed(step, policy, job, plan.summary, door.usage(), past))


class _Writer:
    def __init__(self, door: ProviderDoor, models: Sequence[Model], max_wait_s: float) -> None:
        self._door, self._models, self._max_wait_s = door, models, max_wait_s

    async def write(self, plan: transcript.Summarising) -> None:
        fallbacks = len(self._models) - 1
        while not plan.done:
            try:
                await self._ask(plan)
            except ModelError as error:
                if error._has_fallback and fallbacks:
                    fallbacks -= 1
                elif error.kind != "overflow" or not plan.shrink():
                    raise

    async def _ask(self, plan: transcript.Summarising) -> None:
        message, draft = UserMessage(content=[TextContent(text=plan.prompt())], input_id="", timestamp=0), Draft()

        async def request_for(model: Model) -> ModelRequest:
            max_tokens = min(plan.max_tokens, model.max_tokens)
            return ModelRequest(
                system=transcript.SYSTEM, messages=[message], max_tokens=max_tokens, max_wait_s=self._max_wait_s
            )

        await self._door.providers.complete_first(self._models, request_for, draft, self._door.complete)
        plan.take_answer(text_of(draft.content()), draft.stop_reason)
