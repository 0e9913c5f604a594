"""One model call, with its deltas on the live subjects."""

from msgspec.structs import asdict, replace

from turnstream.engine.answers import Answer, Failure
from turnstream.engine.fold import run_of
from turnstream.engine.policy import chosen_thinking_level
from turnstream.engine.prompt.request import RequestBuilder, Target
from turnstream.protocol.events import AssistantMessageEvent, MessageUpdate
from turnstream.protocol.replies import PartialAnswer
from turnstream.protocol.wire import encode
from turnstream.providers import Draft, ModelError, ModelRequest, Providers
from turnstream.store.jetstream.names import now_ms
from turnstream.store.work.claims import Hold
from turnstream.telemetry import spans
from turnstream.turns.cast import Cast


async def ask_model(hold: Hold, cast: Cast, providers: Providers) -> Answer:
    """Whatever came of the call, even if it was stopped or failed."""
    log, model, policy = hold.log, cast.model, cast.policy
    state, run = log.state, run_of(log.state)
    assert model and run.answer
    opened, specs = run.answer, [tool.spec for tool in cast.tools.values()]
    offered = [(spec.name, spec.description, spec.schema) for spec in specs]
    preamble = encode([model.base_url, cast.instructions, offered]).decode()
    target = Target(policy.api, policy.model, run.agent, preamble, policy.images, policy.result_limit)
    builder: RequestBuilder | None = log.scratch.get("builder")
    if not builder or builder.target != target:
        builder = log.scratch["builder"] = RequestBuilder(target)
    request = ModelRequest(
        system=cast.instructions,
        messages=builder.build(state.context),
        tools=specs,
        thinking_level=chosen_thinking_level(state, policy),
        max_tokens=model.max_tokens,
        memo=log.scratch.setdefault("memo", {}),
    )

    count = 0

    async def publish(updates: list[AssistantMessageEvent]) -> None:
        nonlocal count
        for update in updates:
            event = MessageUpdate(
                session_id=log.session_id,
                time=now_ms(),
                run_id=run.id,
                after=run.answer_seq,
                index=count,
                assistant_message_event=update,
            )
            log.announce_live(event)
            count += 1

    def partial() -> PartialAnswer:
        fields = asdict(replace(opened, content=draft.content()))
        return PartialAnswer(**fields, after=run.answer_seq, next_index=count, open_arguments=draft.open_arguments)

    draft, failure = Draft(publish), None
    hold.partial = partial
    try:
        await hold.unless_stopped(spans.complete(state, providers, model, request, draft))
    except ModelError as error:
        failure = Failure(error.kind, error.message, error.retry_after_ms)
    content = draft.content()
    return Answer(content, draft.usage, draft.stop_reason, builder.binding_of(content), failure)
