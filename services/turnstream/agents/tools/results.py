"""Making whatever a tool returns fit to be logged and sent to a model."""

import base64
import re
from collections.abc import Iterator
from typing import Any

import msgspec
import pydantic_core

from turnstream.agents.calling.containment import call_is_over, describe
from turnstream.engine.state import ValueForm
from turnstream.protocol.limits import (
    MAX_DELAY_S,
    MAX_IMAGE_BYTES,
    MAX_IMAGES,
    MAX_NESTING,
    MAX_RESULT_BYTES,
    MAX_WAIT_DATA_BYTES,
)
from turnstream.protocol.messages import IMAGE_SIGNATURES, Content, ImageContent, TextContent, ToolResult
from turnstream.protocol.tools import Defer, ToolReply
from turnstream.protocol.wire import clip, encode, valid_json, valid_text

MAX_VALUE_CHARS = 4 * MAX_RESULT_BYTES
MAX_VALUE_ITEMS = 4_000_000
"""A result above `MAX_RESULT_BYTES` is cut. A value above either of these is refused, since it may have no end."""

_NOTES_BYTES = 1_000  # Room for the reply's own keys, and for notes on what was left out.


def as_reply(value: Any) -> ToolReply:
    """A clean reply: valid text, sound images, plain JSON details, a bounded size. It never raises."""
    try:
        reply = _in_reply_form(value)
        if reply.defer:
            return ToolReply(content="", defer=_valid_defer(reply.defer))
        content = _valid_blocks(reply.content)
    except ValueError as error:
        return error_reply(f"The tool ran, but its result cannot be used: {error}")
    notes: list[Content] = []
    try:
        details = plain_json(reply.details)
        if len(encode(details)) > MAX_RESULT_BYTES // 2:
            raise ValueError(f"They are larger than {MAX_RESULT_BYTES // 2:,} bytes.")
    except ValueError as error:
        details = None
        notes.append(TextContent(text=f"\n[The result's details were left out: {error}]"))
    content = _cut_to_fit(content, MAX_RESULT_BYTES - _NOTES_BYTES - len(encode([details, notes]))) + notes
    return ToolReply(content=content, details=details, is_error=bool(reply.is_error))


def form_of(value: Any, reply: ToolReply) -> ValueForm | None:
    """Where `as_reply` has put a value that a function returned."""
    if isinstance(value, ToolReply | ToolResult | Defer):
        return None
    if isinstance(value, str):
        return "text"
    return "json" if isinstance(value, int | float | None) or reply.text.startswith(("[", "{")) else "text"


def error_reply(text: str) -> ToolReply:
    return as_reply(ToolReply(content=text, is_error=True))


def plain_json(value: Any) -> Any:
    """Models, dataclasses, dates and the like as plain JSON. Raises ValueError for what has no such form."""
    try:
        # Text is made valid before the conversion, which refuses a lone surrogate in a key, and again after it.
        converted = pydantic_core.to_jsonable_python(_Collector().collect(value), fallback=msgspec.to_builtins)
        return msgspec.json.decode(encode(valid_json(converted)))
    except _TooLarge:
        raise
    except Exception as error:  # A user's own serializer or generator may raise anything.
        raise ValueError(f"It has no JSON form ({clip(describe(error), 200)}).") from None


class _TooLarge(ValueError):
    def __init__(self) -> None:
        super().__init__(f"It has more than {MAX_VALUE_CHARS:,} characters or {MAX_VALUE_ITEMS:,} items. Return less.")


class _Collector:
    """Copies a value with its text made valid and its iterators read out, and stops at the limits."""

    def __init__(self) -> None:
        self._chars = self._items = 0

    def collect(self, value: Any, depth: int = 0) -> Any:
        self._items += 1
        self._chars += len(value) if isinstance(value, str | bytes) else 0
        if self._items > MAX_VALUE_ITEMS or self._chars > MAX_VALUE_CHARS:
            raise _TooLarge
        if isinstance(value, str):
            return valid_text(value)
        if isinstance(value, int | float | None) or not isinstance(value, dict | list | tuple | Iterator):
            return value
        if depth >= MAX_NESTING:
            raise ValueError(f"It nests deeper than {MAX_NESTING} levels")
        if isinstance(value, dict):
            return {self.collect(str(key)): self.collect(item, depth + 1) for key, item in value.items()}
        items = _while_wanted(value) if isinstance(value, Iterator) else value
        return [self.collect(item, depth + 1) for item in items]


def _while_wanted(items: Iterator[Any]) -> Iterator[Any]:
    """A thread cannot be stopped from outside, so it has to notice that its call has timed out or was aborted."""
    for item in items:
        if call_is_over():
            raise ValueError("The call is over")
        yield item


def _in_reply_form(value: Any) -> ToolReply:
    match value:
        case ToolReply():
            return value
        case Defer():
            return ToolReply(content="", defer=value)
        case ToolResult():
            return ToolReply(content=value.content, details=value.details)
        case None:
            return ToolReply(content="")
        case str():
            return ToolReply(content=value)
        case TextContent() | ImageContent():
            return ToolReply(content=[value])
        case list() | tuple() if any(isinstance(item, TextContent | ImageContent) for item in value):
            return ToolReply(content=list(value))
    data = plain_json(value)
    return ToolReply(content=data if isinstance(data, str) else encode(data).decode())


def _valid_defer(defer: Defer) -> Defer:
    timeout_s, data = defer.timeout_s, plain_json(defer.data)
    if timeout_s is not None and not (isinstance(timeout_s, int | float) and 0 < timeout_s <= MAX_DELAY_S):
        raise ValueError("A wait's timeout must be a positive number of seconds, up to ten years.")
    if len(encode(data)) > MAX_WAIT_DATA_BYTES:
        raise ValueError(f"A wait's data may have {MAX_WAIT_DATA_BYTES:,} bytes.")
    return Defer(timeout_s=timeout_s, data=data)


def _valid_blocks(content: object) -> list[Content]:
    blocks: list[Content] = []
    images = chars = 0
    for item in content if isinstance(content, list | tuple) else [content]:
        match item:
            case str(text) | TextContent(text=str(text)):
                if (chars := chars + len(text)) > MAX_VALUE_CHARS:
                    raise _TooLarge
                blocks.append(TextContent(text=valid_text(str.__str__(text))))
            case ImageContent():
                images += 1
                fault = _image_fault(item) if images <= MAX_IMAGES else f"a result may hold {MAX_IMAGES}"
                blocks.append(TextContent(text=f"[An image was left out: {fault}.]") if fault else item)
            case _:
                raise ValueError(f"Content must be text or images, not this {type(item).__name__}.")
    return blocks


def _image_fault(image: ImageContent) -> str | None:
    """Why a provider would refuse the image, in this request and in every later one."""
    if not isinstance(image.mime_type, str) or image.mime_type not in IMAGE_SIGNATURES:
        return f"its type is not one of {', '.join(IMAGE_SIGNATURES)}"
    try:
        data = base64.b64decode(str.encode(image.data), validate=True)
    except (TypeError, ValueError):
        return "its data is not base64 text"
    if len(data) > MAX_IMAGE_BYTES:
        return f"it has {len(data):,} bytes, and the limit is {MAX_IMAGE_BYTES:,}"
    return None if re.match(IMAGE_SIGNATURES[image.mime_type], data) else f"its data is not {image.mime_type}"


def _cut_to_fit(content: list[Content], room_bytes: int) -> list[Content]:
    kept: list[Content] = []
    for position, block in enumerate(content):
        size_bytes = len(encode(block)) + 1
        if size_bytes > room_bytes:
            if isinstance(block, TextContent):
                kept.append(TextContent(text=_clipped(block.text, room_bytes)))
            if left_out := len(content) - position - isinstance(block, TextContent):
                kept.append(TextContent(text=f"\n[The result is too large: {left_out:,} more parts were left out.]"))
            break
        kept.append(block)
        room_bytes -= size_bytes
    return kept


def _clipped(text: str, room_bytes: int) -> str:
    limit_chars, clipped = len(text), text
    while limit_chars and (size_bytes := len(encode(clipped))) > room_bytes:
        limit_chars = limit_chars * room_bytes // size_bytes * 99 // 100
        clipped = clip(text, limit_chars)
    return clipped
