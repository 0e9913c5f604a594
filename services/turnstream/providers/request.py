"""What a model is asked, in no dialect, and its encoding at the cost of the new messages alone."""

from collections.abc import Callable, Iterable, Sequence
from itertools import compress, count
from operator import is_not
from typing import Any

import msgspec

from turnstream.protocol.messages import (
    AssistantMessage,
    Content,
    ImageContent,
    ModelMessage,
    TextContent,
    ThinkingLevel,
    ToolResultMessage,
    Usage,
    UserMessage,
)
from turnstream.protocol.tools import ToolSpec
from turnstream.protocol.wire import JsonObject, encode

_IMAGE_TYPES = frozenset({"image/jpeg", "image/png", "image/gif", "image/webp"})
_REFUSED_AT_TOP = frozenset({"oneOf", "anyOf", "allOf", "enum", "not"})
_FILLER = AssistantMessage(
    content=[TextContent(text="I see.")], api="", model="", agent="", usage=Usage(), stop_reason="stop", timestamp=0
)


class ModelRequest(msgspec.Struct, kw_only=True):
    """What a model is asked. `messages` is already a valid history.

    `memo` is a cache: pass it again with the session's next request. `max_wait_s` is how long the call may wait for a
    rate limit to lift. `on_body` is given the exact bytes of each HTTP request, before they are sent.
    """

    system: str = ""
    messages: Sequence[ModelMessage]
    tools: Sequence[ToolSpec] = ()
    thinking_level: ThinkingLevel = "off"
    max_tokens: int
    memo: dict[Any, Any] = {}
    traceparent: str | None = None
    max_wait_s: float = 300
    on_body: Callable[[bytes], None] | None = None


class _Encoded(msgspec.Struct):
    """Turns as comma-led JSON items, each with the number of messages up to its end."""

    variant: object
    messages: Sequence[ModelMessage] = ()
    turns: list[bytes] = []
    ends: list[int] = []


def encoded_turns(
    request: ModelRequest, items_of: Callable[[Sequence[ModelMessage]], list[JsonObject]], variant: object = None
) -> list[bytes]:
    """Encode each turn (one message, or a batch of tool results), reusing the unchanged prefix of the last request.

    `variant` is whatever else `items_of` depends on. The list belongs to the memo: do not change it.
    """
    known: _Encoded | None = request.memo.get("encoded")
    if known is None or known.variant != variant:
        known = request.memo["encoded"] = _Encoded(variant)
    messages = tuple(request.messages)
    # The first position that differs, found without a Python loop over the whole history.
    same = next(compress(count(), map(is_not, known.messages, messages)), min(len(known.messages), len(messages)))
    while known.ends and (known.ends[-1] > same or _batch_goes_on(messages, known.ends[-1])):
        known.ends.pop()
        known.turns.pop()
    known.messages = messages
    start = known.ends[-1] if known.ends else 0
    for end in range(start + 1, len(messages) + 1):
        if not _batch_goes_on(messages, end):
            known.turns.append(b"".join([b"," + encode(item) for item in items_of(messages[start:end])]))
            known.ends.append(start := end)
    return known.turns


def json_body(fields: JsonObject, name: str, turns: list[bytes]) -> bytes:
    """The object `fields`, with the encoded turns as its last field."""
    return b"".join([encode(fields)[:-1], b',"%s":[' % name.encode(), turns[0][1:], *turns[1:], b"]}"])


def object_schema(tool: ToolSpec) -> JsonObject:
    """Vendors want a plain object at the top. The tool still checks its arguments against the whole schema."""
    kept = {name: value for name, value in tool.schema.items() if name not in _REFUSED_AT_TOP}
    return {"properties": {}} | kept | {"type": "object"}


def sendable(content: Iterable[Content]) -> list[Content]:
    """The content, with a note in place of each image in a format that no vendor reads."""
    return [
        TextContent(text=f"[An image of type {block.mime_type} was left out.]")
        if isinstance(block, ImageContent) and block.mime_type not in _IMAGE_TYPES
        else block
        for block in content
    ]


def alternating(messages: Iterable[ModelMessage]) -> list[ModelMessage]:
    """For chat templates, such as Gemma's and Mistral's, in which the user may speak only after an answer."""
    turns: list[ModelMessage] = []
    for message in messages:
        match turns[-1:], message:
            case [UserMessage() as last], UserMessage():
                turns[-1] = msgspec.structs.replace(last, content=_joined(last.content, message.content))
            case [ToolResultMessage()], UserMessage():
                turns += [_FILLER, message]
            case _:
                turns.append(message)
    return turns


def _joined(first: list[Content], second: list[Content]) -> list[Content]:
    if isinstance(first[-1], TextContent) and isinstance(second[0], TextContent):
        return [*first[:-1], TextContent(text=f"{first[-1].text}\n\n{second[0].text}"), *second[1:]]
    return first + second


def _batch_goes_on(messages: Sequence[ModelMessage], position: int) -> bool:
    return position < len(messages) and messages[position - 1].role == messages[position].role == "toolResult"
