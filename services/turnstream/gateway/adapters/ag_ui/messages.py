"""Exchanges as AG-UI messages, for a snapshot. They have the ids that the events give them."""

from collections.abc import Iterator, Sequence

from ag_ui import core as ag

from turnstream.gateway.adapters.cursor import block_id
from turnstream.gateway.adapters.exchange import Call, Exchange, OutputFile, Step
from turnstream.gateway.adapters.from_user import Attachment, UserInput, present


def messages_of(exchange: Exchange, steps: Sequence[Step]) -> Iterator[ag.Message]:
    if exchange.spoken:
        yield _user_message(exchange.user_input)
    for step in steps:
        if step.steer:
            yield _user_message(step.steer)
        for at, block in enumerate(step.blocks):
            if block.kind == "thinking" and block.text:
                yield ag.ReasoningMessage(id=block_id(step, at), content=block.text)
            elif block.kind == "text" and block.commentary and block.text:
                yield ag.AssistantMessage(id=block_id(step, at), content=block.text)
        calls = [ag.ToolCall(id=c.id, function=ag.FunctionCall(name=c.name, arguments=c.text)) for c in step.calls]
        if (text := step.answer_text) or calls:
            metadata = step.metadata | present(rating=exchange.rating if step is exchange.steps[-1] else None)
            yield ag.AssistantMessage(
                id=step.id, content=text or None, tool_calls=calls or None, metadata=metadata or None
            )
        for call in step.calls:
            if result := call.result:
                content, error = result_content(exchange, call), result.text if result.is_error else None
                yield ag.ToolMessage(id=result_id(exchange, call), tool_call_id=call.id, content=content, error=error)
    if exchange.ending and len(steps) == len(exchange.steps):
        yield from (activity_of(exchange, output) for output in exchange.closing_outputs)


def result_content(exchange: Exchange, call: Call) -> str | list[ag.ContentPart]:
    assert call.result
    return _content_of(call.result.text, (*call.result.images, *exchange.files_of(call)))


def activity_of(exchange: Exchange, output: OutputFile) -> ag.ActivityMessage:
    """For a file that came with no call. The agent's own messages can hold only text."""
    content = _part(output.file).model_dump(by_alias=True, exclude_none=True)
    return ag.ActivityMessage(id=f"{exchange.id}-file-{output.path}", activity_type="file", content=content)


def result_id(exchange: Exchange, call: Call) -> str:
    return f"{exchange.id}-{call.id}-result"


def _content_of(text: str, attachments: tuple[Attachment, ...]) -> str | list[ag.ContentPart]:
    if not attachments:
        return text
    parts: list[ag.ContentPart] = [ag.TextPart(text=text)] if text else []
    return [*parts, *map(_part, attachments)]


def _part(file: Attachment) -> ag.ImagePart | ag.DocumentPart:
    source = (ag.UrlSource if file.link else ag.DataSource)(value=file.link or file.data, mime_type=file.mime_type)
    metadata = {"filename": file.name} if file.name else None
    return (ag.ImagePart if file.is_image else ag.DocumentPart)(source=source, metadata=metadata)


def _user_message(user_input: UserInput) -> ag.UserMessage:
    return ag.UserMessage(id=user_input.id, content=_content_of(user_input.text, user_input.attachments))
