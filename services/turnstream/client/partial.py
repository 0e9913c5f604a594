"""Typed events, with the answer so far on each message_update."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from msgspec.structs import replace

from turnstream.client.requests import Requester
from turnstream.protocol.commands import GetState
from turnstream.protocol.errors import CommandError
from turnstream.protocol.events import AnyEvent, AssistantMessageEvent, MessageStart, MessageUpdate, typed_event
from turnstream.protocol.messages import AssistantContent, AssistantMessage, TextContent, ThinkingContent, ToolCall
from turnstream.protocol.replies import PartialAnswer, SessionState
from turnstream.protocol.wire import JsonObject, parse_object

_RESYNC_PAUSE_S = 1


async def typed_events(
    requester: Requester, session_id: str, source: AsyncGenerator[JsonObject, None]
) -> AsyncGenerator[AnyEvent, None]:
    """After lost deltas, the answer is fetched from the worker. Until that works, updates are held back."""
    answer = _Answer()
    resync_at = 0.0
    async with aclosing(source):
        async for fields in source:
            event = typed_event(fields)
            if isinstance(event, MessageStart) and isinstance(event.message, AssistantMessage):
                answer, resync_at = _Answer(event.seq, event.message), 0.0
            if not isinstance(event, MessageUpdate):
                if event is not None:
                    yield event
                continue
            if answer.lacks_deltas_before(event) and time.monotonic() >= resync_at:
                partial = await _fetch_partial(requester, session_id)
                if partial and partial.after == event.after and partial.next_index >= event.index:
                    for missed in answer.adopt(partial):
                        yield replace(
                            event, assistant_message_event=missed, index=partial.next_index - 1, message=answer.message
                        )
                else:
                    resync_at = time.monotonic() + _RESYNC_PAUSE_S
            if answer.apply(event):
                yield replace(event, message=answer.message)


async def _fetch_partial(requester: Requester, session_id: str) -> PartialAnswer | None:
    try:
        return (await requester.send(GetState(), SessionState, session_id)).partial
    except CommandError as error:
        if error.code != "not_found":  # Deleted, which the log is about to say.
            raise
        return None


class _Answer:
    """The message that began at `after`, with every delta before `next_index`."""

    def __init__(self, after: int = -1, message: AssistantMessage | None = None) -> None:
        self.message = message
        self._after = after
        self._next_index = 0
        self._arguments: dict[int, str] = {}

    def lacks_deltas_before(self, update: MessageUpdate) -> bool:
        return update.after != self._after or update.index > self._next_index

    def apply(self, update: MessageUpdate) -> bool:
        """Add the update, if it is the next one."""
        if self.message is None or (update.after, update.index) != (self._after, self._next_index):
            return False
        step = update.assistant_message_event
        content = list(self.message.content)
        at = step.content_index
        block = self._stepped(content[at] if at < len(content) else None, step)
        if block is None or at > len(content):
            return False
        content[at : at + 1] = [block]
        self.message = replace(self.message, content=content)
        self._next_index += 1
        return True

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
        self._after, self._next_index = partial.after, partial.next_index
        self._arguments = {} if partial.open_arguments is None else {len(partial.content) - 1: partial.open_arguments}
        return missed

    def _stepped(self, block: AssistantContent | None, step: AssistantMessageEvent) -> AssistantContent | None:
        """The block after this step, or None if the step does not fit it."""
        at, delta = step.content_index, step.delta or ""
        match step.type, block:
            case "text_start", None:
                return TextContent(text="")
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
        return None


def _prose(block: AssistantContent) -> str:
    return (
        block.text if isinstance(block, TextContent) else block.thinking if isinstance(block, ThinkingContent) else ""
    )
