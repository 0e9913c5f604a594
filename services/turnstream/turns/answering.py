"""One model call, with its deltas on the live subjects."""

from msgspec.structs import asdict, replace

from turnstream.engine.answers import Answer, Failure
from turnstream.engine.fold import run_of
from turnstream.engine.policy import chosen_thinking_level
from turnstream.engine.prompt.request import Target
from turnstream.protocol.events import AssistantMessageEvent, MessageUpdate
from turnstream.protocol.replies import PartialAnswer
from turnstream.protocol.wire import encode
from turnstream.providers import Draft, ModelError, ModelRequest, Providers
from turnstream.store.work.claims import LaneClaim
from turnstream.telemetry import spans
from turnstream.turns.binding import RunBinding


async def ask_model(claim: LaneClaim, binding: RunBinding, providers: Providers) -> Answer:
    """Whatever came of the call, even if it was stopped or failed."""
    log, model, policy = claim.log, binding.model, binding.policy
    state, run = log.state, run_of(log.state)
    assert model and run.answer
    opened, specs = run.answer, [tool.spec for tool in binding.tools.values()]
    offered = [(spec.name, spec.description, spec.schema) for spec in specs]
    preamble = encode([model.base_url, binding.instructions, offered]).decode()
    target = Target(policy.api, policy.model, run.agent, preamble, policy.images, policy.result_limit)
    builder = log.request_cache.builder_for(target)
    request = ModelRequest(
        system=binding.instructions,
        messages=builder.build(state.context),
        tools=specs,
        thinking_level=chosen_thinking_level(state, policy),
        max_tokens=model.max_tokens,
        memo=log.request_cache.encoded,
    )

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

    def partial() -> PartialAnswer:
        fields = asdict(replace(opened, content=draft.content()))
        return PartialAnswer(**fields, after=run.answer_seq, next_index=count, open_arguments=draft.open_arguments)

    draft, failure = Draft(publish), None
    claim.partial = partial
    try:
        await claim.unless_stopped(spans.complete(state, providers, model, request, draft))
    except ModelError as error:
        failure = Failure(error.kind, error.message, error.retry_after_ms)
    content = draft.content()
    return Answer(content, draft.usage, draft.stop_reason, builder.binding_of(content), failure)
