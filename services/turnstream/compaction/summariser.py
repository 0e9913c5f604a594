"""One attempt at one summary."""

from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from turnstream.agents import Agent
from turnstream.agents.binding import FunctionFailed, RunBinding
from turnstream.agents.model_choices import ModelChoices, RunModels, within_cap
from turnstream.engine import summaries
from turnstream.engine.policy import Policy
from turnstream.engine.prompt import transcript
from turnstream.engine.state import State
from turnstream.protocol.messages import TextContent, Usage, UserMessage, text_of
from turnstream.providers import Draft, Model, ModelError, ModelRequest, Providers
from turnstream.store.tables.tenants import Tenants
from turnstream.store.work.claims import LaneClaim
from turnstream.telemetry import spans


async def summarise(
    claim: LaneClaim, agent: Agent, choices: ModelChoices, providers: Providers, tenants: Tenants
) -> None:
    state = claim.log.state
    binding = RunBinding(agent, choices)
    try:
        own = await binding.choose_model(state)
    except FunctionFailed as failure:
        own = RunModels(replace(binding.models(state).policy, fault=str(failure)), [])
    await _summarise(claim, own.policy, choices.for_summary(state) or own, providers, tenants)


async def _summarise(
    claim: LaneClaim, policy: Policy, writers: RunModels, providers: Providers, tenants: Tenants
) -> None:
    writer_policy, models = writers
    if not (job := await claim.commit(lambda step: summaries.begin(step, policy))):
        return None
    models, refusal = within_cap(models, await tenants.under_cap(claim.log.state, claim.log.clock()))
    if refusal:
        return await claim.commit(partial(summaries.refuse, error=refusal))
    writer = _Writer(claim.log.state, providers, models, max_wait_s=policy.max_delay_ms / 1000)
    try:
        if not models:
            raise ModelError("final", writer_policy.fault or "")
        first = providers.healthy_first(models)[0]
        plan = transcript.Summarising(
            job.entries, job.instructions, first.context_window, min(first.max_tokens, job.max_tokens)
        )
        await claim.unless_stopped(writer.write(plan))
    except (ModelError, transcript.Unusable) as error:
        message = str(error)
        kind, retry_after_ms = (error.kind, error.retry_after_ms) if isinstance(error, ModelError) else (None, None)
        await claim.commit(lambda step: summaries.fail(step, policy, job, message, writer.usage, kind, retry_after_ms))
    else:
        past = await claim.log.state_at(job.to_seq) if job.to_seq else None
        await claim.commit(lambda step: summaries.succeed(step, policy, job, plan.summary, writer.usage, past))


class _Writer:
    def __init__(self, state: State, providers: Providers, models: Sequence[Model], max_wait_s: float) -> None:
        self._providers, self._models, self._max_wait_s = providers, models, max_wait_s
        self._traced = partial(spans.complete, state, providers)
        self.usage = Usage()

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

        try:
            await self._providers.complete_first(self._models, request_for, draft, self._traced)
        finally:
            self.usage += draft.usage
        plan.take_answer(text_of(draft.content()), draft.stop_reason)
