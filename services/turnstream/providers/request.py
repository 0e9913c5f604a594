"""What a model is asked, in no dialect, and its encoding at the cost of the new messages alone."""

from collections.abc import Callable, Iterable, Sequence
from itertools import compress, count
from operator import is_not
from typing import Any

import msgspec

from turnstream.protocol.messages import Content, ImageContent, ModelMessage, TextContent, ThinkingLevel
from turnstream.protocol.tools import ToolSpec
from turnstream.protocol.wire import JsonObject, encode

_IMAGE_TYPES = frozenset({"image/jpeg", "image/png", "image/gif", "image/webp"})
_REFUSED_AT_TOP = frozenset({"oneOf", "anyOf", "allOf", "enum", "not"})


class ModelRequest(msgspec.Struct, kw_only=True):
    """`messages` is already a valid history. Pass `memo` again with the session's next request."""

    system: str = ""
    messages: Sequence[ModelMessage]
    tools: Sequence[ToolSpec] = ()
    thinking_level: ThinkingLevel = "off"
    max_tokens: int
    memo: dict[Any, Any] = {}
    traceparent: str | None = None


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


def _batch_goes_on(messages: Sequence[ModelMessage], position: int) -> bool:
    return position < len(messages) and messages[position - 1].role == messages[position].role == "toolResult"
