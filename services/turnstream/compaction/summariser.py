"""One attempt at one summary."""

from turnstream.agents import Agent, Config
from turnstream.agents.policy import policy_of
from turnstream.engine import summaries
from turnstream.engine.policy import chosen_model
from turnstream.engine.prompt import transcript
from turnstream.engine.state import State
from turnstream.protocol.messages import TextContent, Usage, UserMessage, text_of
from turnstream.providers import Draft, Model, ModelError, ModelRequest, Providers
from turnstream.store.work.claims import LaneClaim
from turnstream.telemetry import spans


async def summarise(claim: LaneClaim, config: Config, agent: Agent, providers: Providers) -> None:
    session_model = chosen_model(claim.log.state, config.model_name(agent))
    policy, _ = policy_of(config, agent, session_model)
    writer_policy, model = policy_of(config, agent, config.summary_model_name(agent) or session_model)
    if not (job := await claim.commit(lambda step: summaries.begin(step, policy))):
        return
    writer = _Writer(claim.log.state, providers)
    try:
        if not model:
            raise ModelError("final", writer_policy.fault or "")
        plan = transcript.Summarising(
            job.entries, job.instructions, model.context_window, min(model.max_tokens, policy.summary_limit)
        )
        await claim.unless_stopped(writer.write(model, plan))
    except (ModelError, transcript.Unusable) as error:
        message = str(error)
        kind, retry_after_ms = (error.kind, error.retry_after_ms) if isinstance(error, ModelError) else (None, None)
        await claim.commit(lambda step: summaries.fail(step, policy, job, message, writer.usage, kind, retry_after_ms))
    else:
        past = await claim.log.state_at(job.to_seq) if job.to_seq else None
        await claim.commit(lambda step: summaries.succeed(step, policy, job, plan.summary, writer.usage, past))


class _Writer:
    def __init__(self, state: State, providers: Providers) -> None:
        self._state, self._providers = state, providers
        self.usage = Usage()

    async def write(self, model: Model, plan: transcript.Summarising) -> None:
        while not plan.done:
            try:
                await self._ask(model, plan)
            except ModelError as error:
                if error.kind != "overflow" or not plan.shrink():
                    raise

    async def _ask(self, model: Model, plan: transcript.Summarising) -> None:
        message = UserMessage(content=[TextContent(text=plan.prompt())], input_id="", timestamp=0)
        request, draft = ModelRequest(system=transcript.SYSTEM, messages=[message], max_tokens=plan.max_tokens), Draft()
        try:
            await spans.complete(self._state, self._providers, model, request, draft)
        finally:
            self.usage += draft.usage
        plan.took(text_of(draft.content()), draft.stop_reason)
