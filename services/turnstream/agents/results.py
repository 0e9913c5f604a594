"""Making whatever a tool returns fit to be logged and sent to a model."""

import base64
import re
from typing import Any

import msgspec
import pydantic_core

from turnstream.protocol.limits import MAX_IMAGE_BYTES, MAX_IMAGES, MAX_RESULT_BYTES
from turnstream.protocol.messages import Content, ImageContent, TextContent, ToolResult
from turnstream.protocol.tools import ToolReply
from turnstream.protocol.wire import clip, encode, valid_json, valid_text

_NOTES_BYTES = 1_000  # Room for the reply's own keys, and for notes on what was left out.
_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF....WEBP",
}


def as_reply(value: Any) -> ToolReply:
    """A clean reply: valid text, sound images, plain JSON details, a bounded size. It never raises."""
    try:
        reply = _shaped(value)
        content = _blocks(reply.content)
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
    content = _fitted(content, MAX_RESULT_BYTES - _NOTES_BYTES - len(encode([details, notes]))) + notes
    return ToolReply(content=content, details=details, is_error=bool(reply.is_error))


def error_reply(text: str) -> ToolReply:
    return as_reply(ToolReply(content=text, is_error=True))


def plain_json(value: Any) -> Any:
    """Models, dataclasses, dates and the like as plain JSON. Raises ValueError for what has no such form."""
    try:
        # Text is made valid before the conversion, which refuses a lone surrogate in a key, and again after it.
        converted = pydantic_core.to_jsonable_python(valid_json(value), fallback=msgspec.to_builtins)
        return msgspec.json.decode(encode(valid_json(converted)))
    except Exception as error:  # A user's own serializer may raise anything.
        raise ValueError(f"It has no JSON form ({clip(valid_text(str(error)), 200)}).") from None


def _shaped(value: Any) -> ToolReply:
    match value:
        case ToolReply():
            return value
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


def _blocks(content: object) -> list[Content]:
    blocks: list[Content] = []
    images = 0
    for item in content if isinstance(content, list | tuple) else [content]:
        match item:
            case str(text) | TextContent(text=str(text)):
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
    if not isinstance(image.mime_type, str) or image.mime_type not in _SIGNATURES:
        return f"its type is not one of {', '.join(_SIGNATURES)}"
    try:
        data = base64.b64decode(str.encode(image.data), validate=True)
    except (TypeError, ValueError):
        return "its data is not base64 text"
    if len(data) > MAX_IMAGE_BYTES:
        return f"it has {len(data):,} bytes, and the limit is {MAX_IMAGE_BYTES:,}"
    return None if re.match(_SIGNATURES[image.mime_type], data) else f"its data is not {image.mime_type}"


def _fitted(content: list[Content], room_bytes: int) -> list[Content]:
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
