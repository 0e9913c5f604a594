"""Exchanges as AG-UI messages, for a snapshot. They have the ids that the events give them."""

from collections.abc import Iterable, Iterator

from ag_ui import core as ag

from turnstream.gateway.adapters.cursor import block_id
from turnstream.gateway.adapters.exchange import Call, Exchange, Step
from turnstream.gateway.adapters.said import Attachment, Said


def messages_of(exchange: Exchange, steps: Iterable[Step]) -> Iterator[ag.Message]:
    if exchange.spoken:
        yield _user_message(exchange.said)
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
            yield ag.AssistantMessage(
                id=step.id, content=text or None, tool_calls=calls or None, metadata=step.metadata or None
            )
        for call in step.calls:
            if result := call.result:
                content, error = content_of(result.text, result.images), result.text if result.is_error else None
                yield ag.ToolMessage(id=result_id(exchange, call), tool_call_id=call.id, content=content, error=error)


def result_id(exchange: Exchange, call: Call) -> str:
    return f"{exchange.id}-{call.id}-result"


def content_of(text: str, attachments: tuple[Attachment, ...]) -> str | list[ag.ContentPart]:
    if not attachments:
        return text
    parts: list[ag.ContentPart] = [ag.TextPart(text=text)] if text else []
    for one in attachments:
        source, metadata = ag.DataSource(value=one.data, mime_type=one.mime_type), one.name and {"filename": one.name}
        parts.append((ag.ImagePart if one.is_image else ag.DocumentPart)(source=source, metadata=metadata or None))
    return parts


def _user_message(said: Said) -> ag.UserMessage:
    return ag.UserMessage(id=said.id, content=content_of(said.text, said.attachments))
