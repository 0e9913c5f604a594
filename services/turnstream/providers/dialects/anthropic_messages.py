"""Anthropic's Messages API."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec

from turnstream.protocol.errors import CommandError
from turnstream.protocol.messages import (
    AnswerPart,
    AssistantMessage,
    Content,
    File,
    ImageContent,
    ModelMessage,
    ProviderStep,
    TextContent,
    ThinkingContent,
    ToolCall,
    ToolResultMessage,
    parts_of,
)
from turnstream.protocol.wire import JsonObject, encode, parse_object, valid_json
from turnstream.providers.blocks import Block
from turnstream.providers.dialects.dialect import Part, StreamReader, note_stop_reason, read_part, with_settings
from turnstream.providers.dialects.failures import Failure
from turnstream.providers.dialects.form import Form
from turnstream.providers.dialects.history import encoded_turns, json_body, sendable
from turnstream.providers.dialects.openai_shared import stored_json
from turnstream.providers.dialects.tool_schemas import object_schema
from turnstream.providers.draft import Draft, token_usage
from turnstream.providers.models import Model
from turnstream.providers.request import ModelRequest

PATH = "/v1/messages"

_VERSION = "2026-10-21"
_CACHED = {"cache_control": {"type": "ephemeral"}}
_MAX_TITLE_CHARS = 500
_MIN_BUDGET = 1_024
_BUDGETS = {"minimal": _MIN_BUDGET, "low": 2_048, "medium": 8_192, "high": 16_384, "xhigh": 32_768, "max": 65_536}


def headers(key: str) -> dict[str, str]:
    return {"anthropic-version": _VERSION} | ({"x-api-key": key} if key else {})


def request_body(model: Model, request: ModelRequest, form: Form) -> bytes:
    fields: JsonObject = {"model": model.id, "max_tokens": form.max_tokens(request), "stream": True}
    fields |= _thinking(model, request, form)
    cached = form.optional("cache_control", _CACHED["cache_control"])
    if request.tools:
        fields["tools"] = [
            {"name": tool.name, "description": tool.description, "input_schema": object_schema(tool)}
            for tool in request.tools[: form.tool_limit]
        ]
        fields["tools"][-1] |= cached
    if request.system.strip() and not form.system_as_user:
        fields["system"] = [_text(request.system) | cached]
    has_tools = bool(request.tools)
    turns = encoded_turns(model, request, form, lambda turn: _items(turn, has_tools))
    return json_body(with_settings(fields, model), "messages", _with_cache_marks(turns) if cached else turns)


def _with_cache_marks(turns: list[bytes]) -> list[bytes]:
    """Mark the end of this request, and of the one before: the server looks back only 20 blocks from a mark."""
    marked = list(turns)
    answers = (index for index in range(len(turns) - 1, 0, -1) if turns[index].startswith(b',{"role":"assistant"'))
    for index in {len(turns) - 1, next(answers, len(turns)) - 1}:
        if turns[index].startswith(b',{"role":"user"'):
            marked[index] = b"%s,%s]}" % (turns[index].removesuffix(b"}]}"), encode(_CACHED)[1:])
    return marked


def _thinking(model: Model, request: ModelRequest, form: Form) -> JsonObject:
    # The newest models refuse `disabled`, so off sends nothing.
    if not model.reasoning or request.thinking_level == "off":
        return {}
    if form.thinking_mode == "adaptive":
        fields: JsonObject = {"thinking": {"type": "adaptive"} | form.optional("display", "summarized")}
        if effort := form.effort(model, request):
            fields["output_config"] = {"effort": "low" if effort in ("none", "minimal") else effort}
        return fields
    max_tokens = form.max_tokens(request)
    budget = max(min(_BUDGETS[request.thinking_level], max_tokens * 3 // 4), _MIN_BUDGET)
    if budget >= max_tokens or (request.tools and _in_tool_loop_without_thinking(request.messages)):
        return {}
    return {"thinking": {"type": "enabled", "budget_tokens": budget}}


def _in_tool_loop_without_thinking(messages: Sequence[ModelMessage]) -> bool:
    """`enabled` is refused in a tool loop that did not begin with thinking. Models think only at its start."""
    unthought = False
    for message in reversed(messages):
        if isinstance(message, AssistantMessage) and (content := _replayable(message)):
            if not (message.tool_calls or message.paused):
                break
            if isinstance(content[0], ThinkingContent):
                return False
            unthought = True
    return unthought


def _items(turn: Sequence[ModelMessage], has_tools: bool) -> list[JsonObject]:
    """With no tools on offer, calls and results go as text, since some servers refuse their blocks then."""
    first = turn[0]
    if isinstance(first, AssistantMessage):
        searched = any(step.data.get("type") == "web_search_tool_result" for step in first.provider_steps or ())
        content = [_answer_block(block, has_tools, searched) for block in _replayable(first)]
        return [{"role": "assistant", "content": content}] if content else []
    if isinstance(first, ToolResultMessage):
        results = [message for message in turn if isinstance(message, ToolResultMessage)]
        return [{"role": "user", "content": _results(results) if has_tools else _results_as_text(results)}]
    documents: list[JsonObject] = [
        {"type": "document", "source": _source(pdf), "title": pdf.name[:_MAX_TITLE_CHARS]} for pdf in first.files or ()
    ]
    return [{"role": "user", "content": documents + _blocks(first.content)}]


def _replayable(message: AssistantMessage) -> list[AnswerPart]:
    """Thinking is refused without its signature, or as a message's last block."""
    kept = [block for block in parts_of(message) if not isinstance(block, ThinkingContent) or block.thinking_signature]
    while kept and isinstance(kept[-1], ThinkingContent):
        kept.pop()
    return kept


def _answer_block(block: AnswerPart, has_tools: bool, searched: bool) -> JsonObject:
    """A text's signature is its web citations as they came, which are valid only beside the search that they cite."""
    match block:
        case ProviderStep():
            return block.data
        case TextContent() if searched and (citations := stored_json(block.text_signature, list)):
            return _text(block.text) | {"citations": citations}
        case TextContent():
            return _text(block.text)
        case ToolCall() if has_tools:
            return {"type": "tool_use", "id": block.id, "name": block.name, "input": block.arguments}
        case ToolCall():
            return _text(f"[Called {block.name} with {encode(block.arguments).decode()}]")
        case ThinkingContent(redacted=True):
            return {"type": "redacted_thinking", "data": block.thinking_signature}
        case _:
            return {"type": "thinking", "thinking": block.thinking, "signature": block.thinking_signature}


def _results(results: list[ToolResultMessage]) -> list[JsonObject]:
    blocks, images = [], []
    for result in results:
        content = _blocks(result.content)
        if result.is_error:  # An error result must hold text, and nothing else.
            images += [block for block in content if block["type"] == "image"]
            content = [block for block in content if block["type"] == "text"] or [_text("The tool failed.")]
        blocks.append(
            {"type": "tool_result", "tool_use_id": result.tool_call_id, "content": content, "is_error": result.is_error}
        )
    return blocks + images


def _results_as_text(results: list[ToolResultMessage]) -> list[JsonObject]:
    blocks = []
    for result in results:
        blocks += [_text(f"[{result.tool_name} {'failed' if result.is_error else 'returned'}:]")]
        blocks += _blocks(result.content)
    return blocks


def _blocks(content: list[Content]) -> list[JsonObject]:
    return [
        _text(block.text) if isinstance(block, TextContent) else {"type": "image", "source": _source(block)}
        for block in sendable(content)
    ]


def _source(content: ImageContent | File) -> JsonObject:
    return {"type": "base64", "media_type": content.mime_type, "data": content.data}


def _text(text: str) -> JsonObject:
    return {"type": "text", "text": text}


class _Usage(Part):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None


class _Message(Part):
    usage: _Usage | None = None


class _Piece(Part):
    """A block's start, a block's delta, or the message's delta."""

    type: str | None = None
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    data: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    partial_json: str | None = None
    citation: JsonObject | None = None
    citations: list[JsonObject] | None = None
    content: Any = None
    encrypted_content: str | None = None
    stop_reason: str | None = None


class _Frame(Part):
    type: str | None = None
    index: int | None = None
    delta: _Piece | None = None
    content_block: JsonObject | None = None
    message: _Message | None = None
    usage: _Usage | None = None
    error: Any = None


class MessagesReader(StreamReader[_Frame]):
    decoder = msgspec.json.Decoder(_Frame)
    known_events = frozenset(
        {"message_start", "message_delta", "message_stop", "error"}
        | {"content_block_start", "content_block_delta", "content_block_stop"}
    )

    def __init__(self, request: ModelRequest, draft: Draft) -> None:
        super().__init__(request, draft)
        self._blocks: dict[int | None, Block] = {}
        self._given_input: dict[int | None, str] = {}
        self._citations: dict[int | None, list[JsonObject]] = {}
        self._steps: dict[int | None, tuple[JsonObject, list[_Piece]]] = {}  # The server's own blocks, with deltas.

    def read(self, frame: _Frame) -> None:
        match frame.type:
            case "content_block_delta" if frame.delta and frame.index in self._steps:
                self.writer.count(frame.delta.partial_json or " ")
                self._steps[frame.index][1].append(frame.delta)
            case "content_block_stop" if frame.index in self._steps:
                self._add_step(*self._steps.pop(frame.index))
            case "content_block_delta" if frame.delta:
                self._write(frame.index, frame.delta)
            case "content_block_start" if frame.content_block:
                self._start(frame.index, frame.content_block)
            case "content_block_stop" if block := self._blocks.pop(frame.index, None):
                if (given := self._given_input.pop(frame.index, None)) and not block.parts:
                    self.writer.write(block, given)
                self._cite(block, self._citations.pop(frame.index, []))
                self.writer.close(block)
            case "message_start" if frame.message:
                self._count(frame.message.usage)
            case "message_delta":
                self._count(frame.usage)
                note_stop_reason(self.draft, frame.delta.stop_reason if frame.delta else None)
            case "message_stop":
                self.whole = self.ended = True
            case _ if frame.error:
                raise Failure.from_json(frame.error)

    def _add_step(self, block: JsonObject, deltas: list[_Piece]) -> None:
        if written := "".join(delta.partial_json or "" for delta in deltas):
            with suppress(CommandError):  # A call that was cut off gets no result, and so is never sent back.
                block["input"] = parse_object(written)
        for delta in deltas:
            if delta.type == "compaction_delta":
                whole = {"content": delta.content, "encrypted_content": delta.encrypted_content}
                block |= {name: value for name, value in whole.items() if value}
        kind = str(block.get("type"))
        call_id = block.get("id") if kind.endswith("_tool_use") else None
        self.writer.add_step(str(block.get("name") or kind), block, call_id=call_id, result_of=block.get("tool_use_id"))

    def _cite(self, block: Block, citations: list[JsonObject]) -> None:
        for one in citations:
            title = one.get("title") or one.get("document_title")
            self.writer.cite(block, one.get("url") or one.get("source"), title, one.get("cited_text"))
        if of_the_web := [one for one in citations if "encrypted_index" in one]:
            self.writer.sign(block, encode(valid_json(of_the_web)).decode())

    def _start(self, index: int | None, fields: JsonObject) -> None:
        if fields.get("type") not in ("text", "thinking", "redacted_thinking", "tool_use"):
            self._steps[index] = fields, []
            return
        piece = read_part(fields, _Piece)
        if piece.type == "tool_use":
            self._blocks[index] = self.writer.begin("toolcall", id=piece.id or "", name=piece.name or "")
            if piece.input:  # Some servers put all the arguments here, and send no deltas.
                self._given_input[index] = json.dumps(piece.input)
        elif piece.type in ("thinking", "redacted_thinking"):
            block = self._blocks[index] = self.writer.begin("thinking")
            block.redacted = piece.type == "redacted_thinking"
            self.writer.sign(block, piece.data)
        if piece.type in ("text", "thinking"):
            self._write(index, piece)

    def _write(self, index: int | None, piece: _Piece) -> None:
        block = self._blocks.get(index)
        if cited := [piece.citation] if piece.citation else piece.citations:
            self.writer.count(str(cited))
            self._citations.setdefault(index, []).extend(cited)
        if piece.text:
            # Begun at its first text, so that an empty block leaves no trace.
            block = self._blocks[index] = block if block and not block.closed else self.writer.begin("text")
            self.writer.write(block, piece.text)
        elif block:
            self.writer.write(block, piece.thinking or piece.partial_json)
            self.writer.sign(block, piece.signature)

    def _count(self, usage: _Usage | None) -> None:
        if usage:
            known = self.draft.usage
            self.draft.usage = token_usage(
                input=usage.input_tokens or known.input,
                output=usage.output_tokens or known.output,
                cache_read=usage.cache_read_input_tokens or known.cache_read,
                cache_write=usage.cache_creation_input_tokens or known.cache_write,
            )


stream_reader = MessagesReader
