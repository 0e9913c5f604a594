"""Typed events, with the answer so far on each message_update."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import cast

from msgspec.structs import replace

from turnstream.client.following.deltas import DeltaCursor, Partials
from turnstream.client.requests import Requester
from turnstream.protocol.errors import CommandError
from turnstream.protocol.events import AnyEvent, AssistantMessageEvent, MessageStart, MessageUpdate, typed_event
from turnstream.protocol.messages import (
    AssistantContent,
    AssistantMessage,
    TextContent,
    ThinkingContent,
    ToolCall,
    UnknownContent,
)
from turnstream.protocol.replies import PartialAnswer
from turnstream.protocol.tolerant import read, read_unknown, with_raw
from turnstream.protocol.wire import JsonObject, parse_object


async def typed_events(
    requester: Requester, session_id: str, source: AsyncGenerator[JsonObject, None]
) -> AsyncGenerator[AnyEvent, None]:
    """After lost deltas, the answer is fetched from the worker. Until that works, updates are held back."""
    cursor, answer = DeltaCursor(Partials(requester, session_id)), _Answer()
    async with aclosing(source):
        async for fields in source:
            event = typed_event(fields)
            if isinstance(event, MessageStart) and isinstance(event.message, AssistantMessage):
                answer = _Answer(event.seq, event.message)
            for admitted in await cursor.admit(fields):
                if not isinstance(event, MessageUpdate):
                    yield event
                elif admitted is fields:
                    answer.apply(event.assistant_message_event)
                    yield with_raw(replace(event, message=answer.message), fields)
                else:
                    partial = read(admitted["message"], PartialAnswer)
                    last_index = partial.next_index - 1
                    for missed in answer.adopt(partial):
                        yield replace(event, assistant_message_event=missed, index=last_index, message=answer.message)


class _Answer:
    """The message that began at the seq `after`, as far as its deltas have come."""

    def __init__(self, after: int = -1, message: AssistantMessage | None = None) -> None:
        self.message = message
        self._after = after
        self._arguments: dict[int, str] = {}

    def apply(self, step: AssistantMessageEvent) -> None:
        """A step that this version does not know leaves its block as it is, until message_end brings it whole."""
        assert self.message is not None
        content, at = list(self.message.content), step.content_index
        if at <= len(content) and (block := self._block_after(content[at] if at < len(content) else None, step)):
            content[at : at + 1] = [block]
            self.message = replace(self.message, content=content)

    def adopt(self, partial: PartialAnswer) -> list[AssistantMessageEvent]:
        """Take the worker's copy. Returns the text that was missed as joined deltas, for readers that print them."""
        known = self.message.content if self.message and self._after == partial.after else []
        missed = []
        for at, block in enumerate(partial.content):
            if delta := _prose(block)[len(_prose(known[at])) if at < len(known) else 0 :]:
                is_text = isinstance(block, TextContent)
                missed.append(
                    AssistantMessageEvent(
                        type="text_delta" if is_text else "thinking_delta", content_index=at, delta=delta
                    )
                )
        self.message = AssistantMessage(**{name: getattr(partial, name) for name in AssistantMessage.__struct_fields__})
        self._after = partial.after
        self._arguments = {} if partial.open_arguments is None else {len(partial.content) - 1: partial.open_arguments}
        return missed

    def _block_after(self, block: AssistantContent | None, step: AssistantMessageEvent) -> AssistantContent | None:
        """The block after this step, or None if the step does not fit it."""
        at, delta = step.content_index, step.delta or ""
        match step.type, block:
            case "text_start", None:
                return TextContent(text="", commentary=step.commentary)
            case "thinking_start", None:
                return ThinkingContent(thinking="")
            case "toolcall_start", None:
                self._arguments[at] = ""
                return ToolCall(id=step.id or "", name=step.tool_name or "", arguments={})
            case "text_delta" | "text_end", TextContent() as text:
                return replace(text, text=text.text + delta)
            case "thinking_delta" | "thinking_end", ThinkingContent() as thinking:
                return replace(thinking, thinking=thinking.thinking + delta)
            case "toolcall_delta", ToolCall() if at in self._arguments:
                self._arguments[at] += delta
                return block
            case "toolcall_end", ToolCall() as call if at in self._arguments:
                written = self._arguments.pop(at)
                try:
                    return replace(call, arguments=parse_object(written))
                except CommandError:
                    return replace(call, invalid_arguments=written)
            case _, None:  # A newer kind of block. It takes its place, so that the blocks after it keep theirs.
                return cast(AssistantContent, read_unknown({"type": step.type.removesuffix("_start")}, UnknownContent))
        return None


def _prose(block: AssistantContent) -> str:
    return (
        block.text if isinstance(block, TextContent) else block.thinking if isinstance(block, ThinkingContent) else ""
    )
