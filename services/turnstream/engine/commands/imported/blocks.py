"""The parts of a message's content, under each name that a vendor or a library gives them."""

import re
from base64 import b64decode
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from turnstream.engine.commands.imported.fields import Unusable, as_text, object_in, objects_in, parts_of, text_in
from turnstream.protocol import messages as msg
from turnstream.protocol.errors import CommandError
from turnstream.protocol.limits import MAX_NAME_CHARS
from turnstream.protocol.wire import JsonObject, clip, parse_object

_DATA_URL = re.compile(r"data:([^;,]*)(?:;[^;,]+)*?;base64,(.*)", re.DOTALL)
_NOT_FETCHED = "Nothing is fetched, so give each image and file in base64"

# Parts that the AI SDK keeps for a page or for its own use, and sends to no model.
_UNSENT = re.compile(r"data-.+|source(-url|-document)?|tool-approval-(request|response)")
# What the vendors' own tools did, in the words of Anthropic, LangChain and OpenAI.
_VENDORS_TOOL = re.compile(
    r"(server|mcp)_tool_use|\w+_tool_result|server_tool_call|(web_search|file_search|code_interpreter|mcp)_call"
    r"|mcp_(list_tools|approval_request|approval_response)|executable_code|code_execution_result|search_result"
)

Block = msg.Content | msg.AnswerPart | msg.File


class Result(NamedTuple):
    call_id: str
    blocks: list["Block | Result"]
    is_error: bool


def blocks_of(content: object) -> list[Block | Result]:
    blocks = map(_block, parts_of(content))
    return [block for block in blocks if not isinstance(block, msg.TextContent) or block.text.strip()]


def _block(part: JsonObject) -> Block | Result:
    match kind := part.get("type"):
        case "text" | "input_text" | "output_text" | "refusal":
            return msg.TextContent(text=text_in(part, "text", "refusal", default=""), citations=_citations(part))
        case "json":
            return msg.TextContent(text=as_text(part.get("json")))
        case "thinking" | "reasoning" | "reasoning_content":
            return msg.ThinkingContent(thinking=_thoughts(part))
        case "redacted_thinking" | "redacted-reasoning":
            return msg.ThinkingContent(thinking="", redacted=True)
        case "tool_use" | "tool_call" | "invalid_tool_call" | "tool-call" | "function_call" | "custom_tool_call":
            return call_of(part)
        case "tool_result" | "tool-result" | "function_call_output" | "custom_tool_call_output":
            return result_of(part)
        case "image" | "image_url" | "input_image" | "image-data" | "media" | "document" | "text-plain":
            return _attachment(part)
        case "file" | "input_file" | "file-data":
            return _attachment(part)
        case str() if _UNSENT.fullmatch(kind):
            return msg.ProviderStep(name=kind[:MAX_NAME_CHARS], data=part)
        case str() if _VENDORS_TOOL.fullmatch(kind):  # As text, any model can read it.
            return msg.TextContent(text=f"[{as_text(_unencrypted(part))}]\n")
    raise Unusable(f"A block of type {kind!r:.60} has no place in a session. Turn it into text, or leave it out")


def call_of(call: JsonObject) -> msg.ToolCall:
    """A model may have written arguments that are no object. They are kept as a session keeps its own such call."""
    call_id = text_in(call, "call_id", "toolCallId", "id")
    inner = next((object_in(call, name) for name in ("function", "custom") if call.get(name) is not None), call)
    name = text_in(inner, "name", "toolName")
    given: object = next(
        (inner[key] for key in ("arguments", "input", "args", "rawInput") if inner.get(key) is not None), {}
    )
    if call.get("type") in ("custom", "custom_tool_call"):  # Such a tool takes free text.
        given = {"input": given}
    try:
        arguments = given if isinstance(given, dict) else {} if given == "null" else parse_object(as_text(given))
    except CommandError:
        return msg.ToolCall(id=call_id, name=name, arguments={}, invalid_arguments=clip(as_text(given), 2_000))
    return msg.ToolCall(id=call_id, name=name, arguments=arguments)


def result_of(result: JsonObject) -> Result:
    call_id = text_in(result, "tool_call_id", "tool_use_id", "call_id", "toolCallId")
    failed = bool(result.get("is_error") or result.get("isError") or result.get("status") == "error")
    value = next((result[key] for key in ("content", "output", "result") if result.get(key) is not None), "")
    match result.get("type"), value:  # The AI SDK says of an output what kind it is.
        case "tool-result", {"type": "content", "value": inner}:
            return Result(call_id, blocks_of(inner), failed)
        case "tool-result", {"type": str(kind), "value": inner}:
            value, failed = as_text(inner), failed or kind.startswith("error")
        case "tool-result", {"type": "execution-denied"}:
            failed = True
    are_blocks = isinstance(value, list) and all(isinstance(one, dict) and "type" in one for one in value)
    return Result(call_id, blocks_of(value if are_blocks and "result" not in result else as_text(value)), failed)


def _thoughts(part: JsonObject) -> str:
    if isinstance(bedrocks := part.get("reasoning_content"), dict):
        return text_in(bedrocks, "text", default="")
    pieces = [text_in(one, "text", default="") for name in ("summary", "content") for one in objects_in(part, name)]
    return "\n\n".join(pieces) or text_in(part, "thinking", "reasoning", "text", default="")


def _citations(part: JsonObject) -> list[msg.Citation] | None:
    return [
        msg.Citation(
            url=text_in(one, "url", default="") or None,
            title=text_in(one, "title", "document_title", "filename", default="") or None,
            text=text_in(one, "cited_text", default="") or None,
        )
        for one in [*objects_in(part, "citations"), *objects_in(part, "annotations")]
    ] or None


def _attachment(part: JsonObject) -> msg.ImageContent | msg.File:
    nested = [part[name] for name in ("extras", "image_url", "file", "source") if isinstance(part.get(name), dict)]
    fields = {key: value for one in (*nested, part) for key, value in one.items() if isinstance(value, str)}
    unnamed = "document" if part["type"] == "document" else "file"
    name = text_in(fields, "filename", "title", "name", default=unnamed)
    if "text" in fields or any(one.get("type") == "text" for one in nested) or part.get("source_type") == "text":
        return replace(msg.File.of("", text_in(fields, "text", "data")), name=name)
    data = text_in(fields, "data", "base64", "file_data", "image", "image_url", "url", default="")
    mime_type = text_in(fields, "media_type", "mediaType", "mime_type", "mimeType", "contentType", default="")
    if found := _DATA_URL.fullmatch(data):
        mime_type, data = found[1] or mime_type, found[2]
    elif not data or ":" in data:
        raise Unusable(_NOT_FETCHED)
    if (mime_type := mime_type or _type_by_content(data)) in msg.IMAGE_TYPES:
        return msg.ImageContent(data=data, mime_type=mime_type)
    return msg.File(data=data, mime_type=mime_type, name=name)


def _type_by_content(data: str) -> str:
    with suppress(ValueError):  # It is not base64, as the check of the file will say.
        content = b64decode(data)
        images = (kind for kind, signature in msg.IMAGE_SIGNATURES.items() if re.match(signature, content))
        return msg.PDF if msg.is_pdf(content) else next(images, "")
    return ""


def _unencrypted(value: object) -> object:
    """Without the long fields that only their vendor can read."""
    if isinstance(value, dict):
        return {key: _unencrypted(one) for key, one in value.items() if one is not None and "encrypted" not in key}
    return list(map(_unencrypted, value)) if isinstance(value, list) else value
