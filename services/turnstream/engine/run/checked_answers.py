"""An answer that waits for `post_answer`: what the hook is shown, and what becomes of the answer."""

from difflib import SequenceMatcher
from string import punctuation
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from turnstream.engine.run.answers import Answer, Failure
from turnstream.protocol.messages import (
    AnswerPart,
    AssistantMessage,
    TextContent,
    ThinkingContent,
    ToolCall,
    parts_of,
    with_parts,
)
from turnstream.protocol.tools import FINAL_RESULT
from turnstream.protocol.wire import JsonObject, encode

_TELLING_CHARS = 8
"""A shorter passage may stand in the model's thinking by chance."""


class Passage(NamedTuple):
    """What the hook judges at one time: the answer's words, its commentary, or the typed output of this call."""

    commentary: bool = False
    call: ToolCall | None = None

    def holds(self, part: AnswerPart) -> bool:
        return isinstance(part, TextContent) and not self.call and part.commentary == self.commentary


def passages(message: AssistantMessage) -> list[Passage]:
    """A message's `text` leaves out commentary and typed output, so each of them gets a turn as the text."""
    kinds = dict.fromkeys(block.commentary for block in message.content if isinstance(block, TextContent))
    outputs = [Passage(call=call) for call in message.tool_calls if call.name == FINAL_RESULT]
    return [*map(Passage, kinds), *outputs] or [Passage()]


def shown(message: AssistantMessage, passage: Passage) -> AssistantMessage:
    parts = [part for part in parts_of(message) if passage.holds(part) or not isinstance(part, TextContent)]
    if call := passage.call:
        parts.append(TextContent(text=call.invalid_arguments or encode(call.arguments).decode()))
    return with_parts(message, parts)


def reworded(message: AssistantMessage, passage: Passage, text: str) -> AssistantMessage:
    """Raises ValueError if the text cannot stand for typed output.

    Thinking cannot be changed without breaking its signature. So it stays, unless it repeats what was taken out.
    """
    before, parts = shown(message, passage).text, parts_of(message)
    if text == before or (passage.call and before in text):  # Words around JSON have no place in it.
        return message
    if call := passage.call:
        try:
            output = msgspec.json.decode(text, type=JsonObject)
        except msgspec.DecodeError:
            raise ValueError("The post_answer hook left the output as JSON that cannot be used.") from None
        parts[parts.index(call)] = replace(call, arguments=output, invalid_arguments=None)
    else:
        first_call = next((at for at, part in enumerate(parts) if isinstance(part, ToolCall)), len(parts))
        at = next((at for at, part in enumerate(parts) if passage.holds(part)), first_call)
        # The citations go with the old text: they quote its sources, and their signature is for its words.
        new = [TextContent(text=text, commentary=passage.commentary)] if text else []
        parts[at:] = [*new, *(part for part in parts[at:] if not passage.holds(part))]
    thoughts = [part.thinking for part in parts if isinstance(part, ThinkingContent)]
    if any(thoughts) and any(removed in thought for removed in _removed(before, text) for thought in thoughts):
        parts = [part for part in parts if not isinstance(part, ThinkingContent)]
    return with_parts(message, parts)


def unpublished(answer: Answer) -> Answer:
    """Only what the call has cost, for an answer that did not pass, or was never whole."""
    return replace(answer, content=(), provider_steps=(), binding=None)


def blocked(answer: Answer, reason: str, text: str) -> Answer:
    """The reason is logged, and a judge may have quoted the `text` in it."""
    if len(text := text.strip()) >= _TELLING_CHARS:
        reason = reason.replace(text, "[the answer]")
    return replace(unpublished(answer), failure=Failure("final", reason or "Blocked.", code="blocked"))


def _removed(before: str, after: str) -> list[str]:
    old, new = (text.replace('"', ' " ').split() for text in (before, after))
    changes = SequenceMatcher(None, old, new).get_opcodes()
    found = [" ".join(old[start:end]).strip(punctuation + " ") for tag, start, end, _, _ in changes if tag != "equal"]
    return [passage for passage in found if len(passage) >= _TELLING_CHARS and passage not in after]
