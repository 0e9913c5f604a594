"""One model call, with its deltas on the live subjects."""

import dataclasses
from functools import partial

from msgspec.structs import asdict, replace

from turnstream.agents.model_choices import within_cap
from turnstream.engine.answers import Answer, Failure
from turnstream.engine.fold import run_of
from turnstream.engine.state import NO_USAGE
from turnstream.protocol.events import AssistantMessageEvent, MessageUpdate
from turnstream.protocol.replies import PartialAnswer
from turnstream.providers import Draft, LocalModel, Model, ModelError, ModelRequest, Providers
from turnstream.providers.request import as_json
from turnstream.store.work.claims import LaneClaim
from turnstream.telemetry import spans
from turnstream.turns.prepare import PreparedCall
from turnstream.turns.runtime import AgentRuntime
from turnstream.turns.trials import Trials, failure_of


async def ask_model(claim: LaneClaim, call: PreparedCall, runtime: AgentRuntime) -> Answer:
    """Whatever came of the call, even if it was refused, stopped or failed."""
    if tenant := await runtime.store.tenants.under_cap(call.state, claim.log.clock()):
        models, refusal = within_cap(call.models, tenant)
        if refusal:
            return Answer(failure=Failure("final", refusal, code="budget_exceeded"))
        call = dataclasses.replace(call, models=models)
    return await _ask(claim, call, runtime.providers)


async def _ask(claim: LaneClaim, call: PreparedCall, providers: Providers) -> Answer:
    cache, draft = claim.log.request_cache, _watched_draft(claim)
    traced = partial(spans.complete, call.state, providers)
    failure, trials = None, None
    bodies: dict[int, bytes] = {}  # The last that each model was sent.

    async def request_for(model: Model) -> ModelRequest:
        request = call.request(model, cache.builder_for(call.target(model)))
        if call.records:
            request.on_body = partial(bodies.__setitem__, id(model))
            if isinstance(model, LocalModel):  # If it goes on to make an HTTP request, that takes the place of this.
                request.on_body(as_json(request, model.id))
        return request

    try:
        await claim.unless_stopped(providers.complete_first(call.models, request_for, draft, traced))
    except ModelError as error:
        failure = failure_of(error)
    model = draft._answered_by or call.models[0]
    if failure and failure.kind == "rejected":
        # Short trials miss a filter that stops the answer itself, and a limit that counts the output allowance.
        full_length = bool(draft._writer.progress or run_of(call.state).retry_attempt)
        trials = Trials(call, model, traced, full_length=full_length)
        failure = await claim.unless_stopped(trials.examined(failure)) or failure
    content = draft.content()
    return Answer(
        content=content,
        provider_steps=draft._writer.steps,
        usage=draft.usage,
        stop_reason=draft.stop_reason,
        binding=cache.binding_of(content),
        failure=failure,
        request=bodies.get(id(model)),
        given_by=(model.api, model.id),
        fixed_tokens=call.fixed_tokens,
        trial_usage=trials.usage if trials else NO_USAGE,
    )


def _watched_draft(claim: LaneClaim) -> Draft:
    """A draft whose deltas go to the live subjects, and which a watcher who joins late can ask for."""
    log, run = claim.log, run_of(claim.log.state)
    assert run.answer
    opened = run.answer
    count = 0

    async def publish(updates: list[AssistantMessageEvent]) -> None:
        nonlocal count
        for update in updates:
            event = MessageUpdate(
                session_id=log.session_id,
                time=log.clock(),
                run_id=run.id,
                after=run.answer_seq,
                index=count,
                assistant_message_event=update,
            )
            log.announce_live(event)
            count += 1

    def so_far() -> PartialAnswer:
        fields = asdict(replace(opened, content=draft.content()))
        return PartialAnswer(
            **fields, after=run.answer_seq, next_index=count, open_arguments=draft._writer.open_arguments
        )

    draft = Draft(publish)
    claim.partial = so_far
    return draft
