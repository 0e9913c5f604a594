"""One model call, with its deltas on the live subjects, and the trials that follow a refusal."""

from functools import partial

from msgspec.structs import asdict, replace

from turnstream.engine.fold import run_of
from turnstream.engine.prompt.request import RequestBuilder
from turnstream.engine.prompt.size import measure
from turnstream.engine.run import trials
from turnstream.engine.run.answers import Answer, Failure
from turnstream.protocol.events import AssistantMessageEvent, MessageUpdate
from turnstream.protocol.messages import ModelFailure
from turnstream.protocol.replies import PartialAnswer
from turnstream.provider_door import ProviderDoor
from turnstream.providers import Draft, LocalModel, Model, ModelError, ModelRequest
from turnstream.providers.chain.links import ANY_FIT, Fit
from turnstream.providers.errors import NotAdmitted
from turnstream.providers.request import as_json
from turnstream.scheduling.claims import LaneClaim
from turnstream.secrecy import SECRETS
from turnstream.turns.prepare import PreparedCall


async def ask_model(claim: LaneClaim, call: PreparedCall, door: ProviderDoor, *, watched: bool) -> Answer:
    """Whatever came of the call, even if it was refused, stopped or failed. Only a `watched` answer has deltas."""
    cache, draft = claim.log.request_cache, _watched_draft(claim) if watched else Draft()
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
        failure = _failure_of(error)
    model = draft._answered_by or call.models[0]
    if failure and failure.kind == "rejected":
        examined = _after_trials(failure, call, model, door, had_begun=bool(draft._writer.progress))
        failure = await claim.unless_stopped(examined) or failure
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
        passed_over=[
            ModelFailure(model=one.id, error_message=error) for one, error in draft._errors if one is not model
        ],
        fixed_tokens=call.fixed_tokens,
        other_usage=door.usage(besides=draft.usage),
    )


def _failure_of(error: ModelError) -> Failure:
    if isinstance(error, NotAdmitted):
        return Failure(error.kind, error.message, code="budget_exceeded")
    return Failure(error.kind, error.message, error.retry_after_ms, ask_again=error._has_fallback)


async def _after_trials(
    refusal: Failure, call: PreparedCall, model: Model, door: ProviderDoor, *, had_begun: bool
) -> Failure:
    """Send the trials that the engine asks for. If one fails in any other way, that failure stands instead."""
    target, search = call.target(model), trials.examine(call.state, refusal, model.api, model.id)
    max_tokens = trials.answer_limit(call.state, call.thinking_level, model.max_tokens, had_begun=had_begun)
    try:
        trial = next(search)
        while True:
            request = call.request(model, RequestBuilder(replace(target, withheld=target.withheld | trial.left_out)))
            request.max_tokens, request._guess_form = max_tokens, trial.guess_form
            try:
                await door.complete(model, request, Draft())
            except ModelError as error:
                if error.kind != "rejected":
                    return _failure_of(error)
                trial = search.send(False)
            else:
                trial = search.send(True)
    except StopIteration as end:
        examined: Failure = end.value
        return examined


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
        for update in () if claim.cautions else updates:  # The model may be repeating what has just been redacted.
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
