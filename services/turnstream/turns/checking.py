"""What came of a model call, as the guards let it be logged."""

from contextlib import suppress

from msgspec.structs import replace

from turnstream.agents import Block, HookContext, HostedAgent
from turnstream.engine.run import checked_answers
from turnstream.engine.run.answers import Answer
from turnstream.protocol.errors import CommandError
from turnstream.protocol.messages import AssistantMessage, TextContent
from turnstream.store.tables.guards import Guard


async def checked(
    answer: Answer, opened: AssistantMessage, guard: Guard, hosted: HostedAgent, ctx: HookContext
) -> Answer:
    """`opened` is the answer's message as it was announced, and `hosted` the agent whose worker this is."""
    if guard.before_log:
        answer = await _outside_texts(answer, guard)
    if not (agents := guard.agents_with("post_answer")):
        return answer
    if answer.failure or not (answer.content or answer.provider_steps):
        return checked_answers.unpublished(answer)
    api, model = answer.given_by or (opened.api, opened.model)
    reason = answer.stop_reason
    message = replace(
        opened,
        api=api,
        model=model,
        content=list(answer.content),
        provider_steps=list(answer.provider_steps) or None,
        usage=answer.usage,
        stop_reason="stop" if reason == "paused" or reason == "refused" else reason,
    )
    for agent in agents:
        is_own = agent == hosted.agent.name and "post_answer" in hosted.hooks.names
        for passage in checked_answers.passages(message):
            shown = checked_answers.shown(message, passage)
            try:
                verdict = await (hosted.hooks.post_answer(ctx, shown) if is_own else guard.post_answer(agent, shown))
                if isinstance(verdict, str):
                    message = checked_answers.reworded(message, passage, verdict)
            except (CommandError, ValueError) as error:
                verdict = Block(str(error))
            if isinstance(verdict, Block):
                return checked_answers.blocked(answer, await guard.error(verdict.reason), shown.text)
    return replace(answer, content=message.content, provider_steps=message.provider_steps or ())


def unchecked(answer: Answer, guard: Guard) -> Answer:
    """What may be logged of an answer whose run was stopped before the guards had passed it."""
    answer = _without_sources(replace(answer, request=None, passed_over=())) if guard.before_log else answer
    return checked_answers.unpublished(answer) if guard.agents_with("post_answer") else answer


async def _outside_texts(answer: Answer, guard: Guard) -> Answer:
    """A provider's error, what its own tools have found, and the request, which has the instructions of a function."""
    if failure := answer.failure:
        answer = replace(answer, failure=replace(failure, message=await guard.error(failure.message)))
    passed_over = [replace(one, error_message=await guard.error(one.error_message)) for one in answer.passed_over]
    answer = replace(answer, passed_over=passed_over)
    if request := answer.request:
        answer = replace(answer, request=None)
        with suppress(CommandError):
            answer = replace(answer, request=(await guard.value(request.decode(errors="replace"), "request")).encode())
    found = [answer.provider_steps, [block.citations for block in answer.content if isinstance(block, TextContent)]]
    with suppress(CommandError):
        if await guard.value(found, "result") == found:
            return answer
    return _without_sources(answer)  # The provider would not take them back with a change.


def _without_sources(answer: Answer) -> Answer:
    content = [
        replace(block, citations=None, text_signature=None) if isinstance(block, TextContent) else block
        for block in answer.content
    ]
    return replace(answer, content=content, provider_steps=())
