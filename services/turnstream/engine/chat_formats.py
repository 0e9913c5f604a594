"""Reading a conversation that was kept as OpenAI's or Anthropic's messages.

SDKs dump many fields that are null or of no use here, so unknown fields are ignored. Content is never dropped: what
has no place in a session is refused, with the index of its message.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from turnstream.engine.state import NO_USAGE
from turnstream.engine.validation import validate, validate_files, validate_image
from turnstream.protocol import commands as cmd
from turnstream.protocol import messages as msg
from turnstream.protocol.errors import CommandError
from turnstream.protocol.limits import MAX_IMAGES, MAX_NAME_CHARS
from turnstream.protocol.wire import JsonObject, clip, parse_object

IMPORTED_API = "imported"
"""The `api` of an imported answer. No model has it, so none is sent such an answer's thinking."""

_DATA_URL = re.compile(r"data:([^;,]+)(?:;[^;,]+)*?;base64,(.*)", re.DOTALL)
_NOT_FETCHED = "Nothing is fetched, so give each image and file in base64"

_Block = msg.Content | msg.AssistantContent | msg.File


class _Unusable(Exception):
    pass


class History:
    """`messages` have no time or input id yet. `instructions` are the command's, then those of system messages."""

    def __init__(self, command: cmd.Create) -> None:
        self.messages: list[msg.ModelMessage] = []
        self._agent, self._format = command.agent, command.messages_format or "openai"
        self._system = [command.instructions or ""]
        self._open_calls: list[msg.ToolCall] = []
        for index, message in enumerate(command.messages or ()):
            try:
                self._add(message)
            except (_Unusable, CommandError, msgspec.ValidationError) as error:
                code = error.code if isinstance(error, CommandError) else "invalid_request"
                cause = error.message if isinstance(error, CommandError) else str(error)
                raise CommandError(code, f"`messages[{index}]` cannot be taken. {cause.rstrip('.')}.") from None
        self.instructions = "\n\n".join(dict.fromkeys(text for text in self._system if text.strip()))
        validate(cmd.SetInstructions(instructions=self.instructions))

    def _add(self, message: object) -> None:
        if not isinstance(message, dict):
            raise _Unusable("It must be an object with a `role`")
        parts = _parts(message.get("content"))
        match self._format, message.get("role"):
            case _, "system" | "developer":
                self._system += [block.text for block in _only(self._blocks(parts), msg.TextContent)]
            case _, "assistant":
                self._add_answer(message, self._blocks(parts))
            case "openai", "user":
                self._add_said(self._blocks(parts), _text(message, "name", ""))
            case "openai", "tool":
                self._add_result(_text(message, "tool_call_id"), self._blocks(parts))
            case "openai", "function":
                name = _text(message, "name")
                self._add_result(next((c.id for c in self._open_calls if c.name == name), name), self._blocks(parts))
            case "anthropic", "user":
                results = [part for part in parts if part.get("type") == "tool_result"]
                for result in results:
                    blocks = self._blocks(_parts(result.get("content")))
                    self._add_result(_text(result, "tool_use_id"), blocks, is_error=bool(result.get("is_error")))
                self._add_said(self._blocks([part for part in parts if part.get("type") != "tool_result"]))
            case _, role:
                raise _Unusable(f"Its role, {role!r:.40}, is none of the format {self._format}. Check `messagesFormat`")

    def _add_said(self, blocks: list[_Block], name: str = "") -> None:
        files = [block for block in blocks if isinstance(block, msg.File)]
        validate_files(files)
        content = _only([block for block in blocks if not isinstance(block, msg.File)], msg.Content)
        if content or files:
            actor = name[:MAX_NAME_CHARS] or None
            said = msg.UserMessage(content=content, files=files or None, actor=actor, input_id="", timestamp=0)
            self.messages.append(said)
            self._open_calls = []

    def _add_answer(self, message: JsonObject, blocks: list[_Block]) -> None:
        if message.get("audio"):
            raise _Unusable("It holds audio. Put its transcript in `content`, and leave `audio` out")
        if refusal := _text(message, "refusal", ""):
            blocks.append(msg.TextContent(text=refusal))
        for call in msgspec.convert(message.get("tool_calls") or [], list[JsonObject]):
            blocks.append(_function_call(_text(call, "id"), _object(call, "function")))
        if message.get("function_call"):
            blocks.append(_function_call(f"call_{len(self.messages)}", _object(message, "function_call")))
        if not (content := _only(blocks, msg.AssistantContent)):
            return
        self._open_calls = [block for block in content if isinstance(block, msg.ToolCall)]
        if len({call.id for call in self._open_calls}) < len(self._open_calls):
            raise _Unusable("Two of its tool calls have the same id. Give each its own")
        self.messages.append(
            msg.AssistantMessage(
                content=content,
                api=IMPORTED_API,
                model=_text(message, "model", "unknown")[:MAX_NAME_CHARS],
                agent=self._agent,
                usage=NO_USAGE,
                stop_reason="toolUse" if self._open_calls else "stop",
                timestamp=0,
            )
        )

    def _add_result(self, call_id: str, blocks: list[_Block], *, is_error: bool = False) -> None:
        if not (call := next((call for call in self._open_calls if call.id == call_id), None)):
            raise _Unusable(f"It is the result of {call_id!r:.80}, which is no open call of the answer before it")
        self._open_calls.remove(call)
        texts = [
            msg.TextContent(text=one.text) if isinstance(one, msg.File) and not one.is_pdf else one for one in blocks
        ]
        self.messages.append(
            msg.ToolResultMessage(
                tool_call_id=call.id,
                tool_name=call.name,
                content=_only(texts, msg.Content),
                is_error=is_error,
                timestamp=0,
            )
        )

    def _blocks(self, parts: list[JsonObject]) -> list[_Block]:
        blocks = list(map(_openai_block if self._format == "openai" else _anthropic_block, parts))
        images = [block for block in blocks if isinstance(block, msg.ImageContent)]
        if len(images) > MAX_IMAGES:
            raise CommandError("too_large", f"It has {len(images)} images; the limit is {MAX_IMAGES}. Split it.")
        for image in images:
            validate_image(image)
        return [block for block in blocks if not isinstance(block, msg.TextContent) or block.text.strip()]

    def stamped(self, now_ms: int, new_input_id: Callable[[], str]) -> Iterator[msg.ModelMessage]:
        for message in self.messages:
            said = isinstance(message, msg.UserMessage)
            yield replace(message, timestamp=now_ms, **({"input_id": new_input_id()} if said else {}))


def _openai_block(part: JsonObject) -> _Block:
    match part.get("type"):
        case "text" | "refusal" as kind:
            return msg.TextContent(text=_text(part, kind, ""))
        case "image_url":
            url = (
                part["image_url"]
                if isinstance(part.get("image_url"), str)
                else _text(_object(part, "image_url"), "url")
            )
            mime_type, data = _from_data_url(url)
            return msg.ImageContent(data=data, mime_type=mime_type)
        case "file":
            file = _object(part, "file")
            given = _text(file, "file_data", "")
            mime_type, data = _from_data_url(given) if given[:5] in ("data:", "") else (msg.PDF, given)
            return msg.File(data=data, mime_type=mime_type, name=_text(file, "filename", "file"))
    raise _unknown(part, "openai")


def _anthropic_block(part: JsonObject) -> _Block:
    match part.get("type"):
        case "text":
            return msg.TextContent(text=_text(part, "text", ""))
        case "thinking":
            return msg.ThinkingContent(thinking=_text(part, "thinking", ""))
        case "redacted_thinking":
            return msg.ThinkingContent(thinking="", redacted=True)
        case "tool_use":
            return msg.ToolCall(id=_text(part, "id"), name=_text(part, "name"), arguments=_object(part, "input"))
        case "image" | "document" as kind:
            source, name = _object(part, "source"), _text(part, "title", "document")
            if (kind, source.get("type")) == ("document", "text"):
                return replace(msg.File.of("", _text(source, "data")), name=name)
            if source.get("type") != "base64":
                raise _Unusable(_NOT_FETCHED)
            data, mime_type = _text(source, "data"), _text(source, "media_type")
            if kind == "image":
                return msg.ImageContent(data=data, mime_type=mime_type)
            return msg.File(data=data, mime_type=mime_type, name=name)
    raise _unknown(part, "anthropic")


def _function_call(call_id: str, function: JsonObject) -> msg.ToolCall:
    """A model may have written arguments that are no object. They are kept as a session keeps its own such call."""
    name, given = _text(function, "name"), function.get("arguments")
    if isinstance(given, dict) or given in (None, "null"):
        return msg.ToolCall(id=call_id, name=name, arguments=given if isinstance(given, dict) else {})
    try:
        return msg.ToolCall(id=call_id, name=name, arguments=parse_object(str(given)))
    except CommandError:
        return msg.ToolCall(id=call_id, name=name, arguments={}, invalid_arguments=clip(str(given), 2_000))


def _parts(content: object) -> list[JsonObject]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if content is None or (isinstance(content, list) and all(isinstance(part, dict) for part in content)):
        return content or []
    raise _Unusable("`content` must be text, or a list of blocks")


def _only(blocks: list[_Block], kinds: Any) -> list[Any]:
    if odd := next((block for block in blocks if not isinstance(block, kinds)), None):
        raise _Unusable(f"A {getattr(odd, 'type', 'file')} block has no place there. Move it, or leave it out")
    return blocks


def _text(fields: JsonObject, name: str, default: str | None = None) -> str:
    if not isinstance(value := default if fields.get(name) in (None, "") else fields[name], str):
        raise _Unusable(f"`{name}` must be text")
    return value


def _object(fields: JsonObject, name: str) -> JsonObject:
    if not isinstance(value := fields.get(name), dict):
        raise _Unusable(f"`{name}` must be an object")
    return value


def _from_data_url(url: str) -> tuple[str, str]:
    if not (found := _DATA_URL.fullmatch(url)):
        raise _Unusable(f"{_NOT_FETCHED}, as a `data:` URL")
    return found[1], found[2]


def _unknown(part: JsonObject, format_name: str) -> _Unusable:
    return _Unusable(
        f"A block of type {part.get('type')!r:.60} is not taken in the format {format_name}. "
        "Check `messagesFormat`, or turn the block into text"
    )
