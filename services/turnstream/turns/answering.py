"""One model call, with its deltas on the live subjects."""

from functools import partial

from msgspec.structs import asdict, replace

from turnstream.engine.fold import run_of
from turnstream.engine.prompt.size import measure
from turnstream.engine.run.answers import Answer
from turnstream.protocol.events import AssistantMessageEvent, MessageUpdate
from turnstream.protocol.replies import PartialAnswer
from turnstream.provider_door import ProviderDoor
from turnstream.providers import Draft, LocalModel, Model, ModelError, ModelRequest
from turnstream.providers.chain.links import ANY_FIT, Fit
from turnstream.providers.request import as_json
from turnstream.scheduling.claims import LaneClaim
from turnstream.secrecy import SECRETS
from turnstream.turns.prepare import PreparedCall
from turnstream.turns.trials import Trials, failure_of


async def ask_model(claim: LaneClaim, call: PreparedCall, door: ProviderDoor) -> Answer:
    """Whatever came of the call, even if it was refused, stopped or failed."""
    cache, draft = claim.log.request_cache, _watched_draft(claim)
    failure = None
    bodies: dict[int, bytes] = {}  # The last that each model was sent.

    async def request_for(model: Model) -> ModelRequest:
        request = call.request(model, cache.builder_for(call.target(model)))
        if call.records:
            request.on_body = partial(bodies.__setitem__, id(model))
            if isinstance(model, LocalModel):  # If it goes on to make an HTTP request, that takes the place of this.
                request.on_body(as_json(request, model.id))
        return request

    try:
        await claim.unless_stopped(
            door.providers.complete_first(call.models, request_for, draft, door.complete, _fit(call))
        )
    except ModelError as error:
        failure = failure_of(error)
    model = draft._answered_by or call.models[0]
    if failure and failure.kind == "rejected":
        # Short trials miss a filter that stops the answer itself, and a limit that counts the output allowance.
        full_length = bool(draft._writer.progress or run_of(call.state).retry_attempt)
        trials = Trials(call, model, door.complete, full_length=full_length)
        failure = await claim.unless_stopped(trials.examined(failure)) or failure
    content = draft.content()
    return Answer(
        content=content,
        provider_steps=draft._writer.steps,
        usage=draft.usage,
        stop_reason=draft.stop_reason,
        binding=cache.binding_of(content),
        failure=failure,
        request=SECRETS.remove(bodies.get(id(model))),  # Before it is hashed.
        given_by=(model.api, model.id),
        fixed_tokens=call.fixed_tokens,
        other_usage=door.usage(besides=draft.usage),
    )


def _fit(call: PreparedCall) -> Fit:
    if len(call.models) == 1:
        return ANY_FIT
    policy, attempt = call.policy, run_of(call.state).retry_attempt + 1

    def is_retried(error: ModelError) -> bool:
        return policy.retry_delay_ms(attempt, error.retry_after_ms, chance=0.5) is not None

    return Fit(policy.context_window, min(measure(call.state, policy).total, policy.context_window), is_retried)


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
