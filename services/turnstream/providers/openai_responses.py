"""OpenAI's Responses API, used without server-side state: every request holds the whole history."""

from collections.abc import Sequence
from typing import Any

import msgspec

from turnstream.protocol.messages import (
    AssistantMessage,
    Content,
    ModelMessage,
    TextContent,
    ThinkingContent,
    ToolResultMessage,
    UserMessage,
)
from turnstream.protocol.wire import JsonObject, encode, valid_json
from turnstream.providers.blocks import Block
from turnstream.providers.dialect import Part, StreamReader, note_stop_reason, with_settings
from turnstream.providers.draft import Draft
from turnstream.providers.failures import Failure
from turnstream.providers.form import Form
from turnstream.providers.history import encoded_turns, json_body, sendable
from turnstream.providers.models import Model
from turnstream.providers.openai_shared import (
    CacheCounts,
    PromptDetails,
    bearer,
    data_url,
    pdf_name,
    stored_json,
    usage_of,
)
from turnstream.providers.request import ModelRequest
from turnstream.providers.tool_schemas import object_schema

PATH = "/responses"
headers = bearer

_MIN_OUTPUT_TOKENS = 16


def request_body(model: Model, request: ModelRequest, form: Form) -> bytes:
    fields: JsonObject = {
        "model": model.id,
        "stream": True,
        "store": False,
        "max_output_tokens": max(form.max_tokens(request), _MIN_OUTPUT_TOKENS),
    }
    if model.reasoning:
        fields |= form.optional("include", ["reasoning.encrypted_content"])
    if effort := form.effort(model, request):
        fields["reasoning"] = {"effort": effort} | ({} if effort == "none" else form.optional("summary", "auto"))
    lead = []
    if request.system.strip() and not form.system_as_user:
        if form.instructions_as_input:
            lead = [b"," + encode({"type": "message", "role": "system", "content": request.system})]
        else:
            fields["instructions"] = request.system
    if request.tools:
        # Strict mode would refuse any schema that has an optional argument.
        fields["tools"] = [
            {
                "type": "function",
                "name": tool.name,
                "description": tool.description,
                "parameters": object_schema(tool),
                **form.optional("strict", False),
            }
            for tool in request.tools[: form.tool_limit]
        ]
    phased = form.phases and "phase" not in form.left_out
    turns = encoded_turns(model, request, form, lambda turn: _items(turn, phased))
    return json_body(with_settings(fields, model), "input", lead + turns)


def _items(turn: Sequence[ModelMessage], phased: bool) -> list[JsonObject]:
    items: list[JsonObject] = []
    for message in turn:
        match message:
            case UserMessage():
                pdfs = [
                    {"type": "input_file", "filename": pdf_name(pdf), "file_data": data_url(pdf)}
                    for pdf in message.files or ()
                ]
                items.append({"type": "message", "role": "user", "content": pdfs + _parts(message.content)})
            case AssistantMessage():
                items += _answer(message, phased)
            case ToolResultMessage():
                parts = _parts(message.content)
                output = "\n".join(part["text"] for part in parts) if all("text" in part for part in parts) else parts
                items.append({"type": "function_call_output", "call_id": message.tool_call_id, "output": output})
    return items


def _parts(content: list[Content]) -> list[JsonObject]:
    return [
        {"type": "input_text", "text": block.text}
        if isinstance(block, TextContent)
        else {"type": "input_image", "image_url": data_url(block), "detail": "auto"}
        for block in sendable(content)
    ]


def _answer(message: AssistantMessage, phased: bool) -> list[JsonObject]:
    """Messages and calls go back without item ids, which would tie each to a reasoning item that may be gone."""
    phase = {"phase": "commentary" if message.tool_calls else "final_answer"} if phased else {}
    items: list[JsonObject] = []
    for block in message.content:
        if isinstance(block, TextContent):
            items.append({"type": "message", "role": "assistant", "content": block.text} | phase)
        elif not isinstance(block, ThinkingContent):
            arguments = encode(block.arguments).decode()
            items.append({"type": "function_call", "call_id": block.id, "name": block.name, "arguments": arguments})
        elif reasoning := stored_json(block.thinking_signature, dict):
            items.append(reasoning | {"type": "reasoning"})
    while items and items[-1]["type"] == "reasoning":  # It is refused without the item that it led to.
        items.pop()
    return items


class _Item(Part):
    type: str | None = None
    id: str | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: Any = None
    encrypted_content: str | None = None
    summary: list[JsonObject] | None = None
    content: list[JsonObject] | None = None


class _Usage(CacheCounts):
    input_tokens: int | None = None
    output_tokens: int | None = None
    total_tokens: int | None = None
    input_tokens_details: PromptDetails | None = None


class _Incomplete(Part):
    reason: str | None = None


class _Response(Part):
    usage: _Usage | None = None
    incomplete_details: _Incomplete | None = None
    error: Any = None


class _Frame(Part):
    type: str | None = None
    delta: str | None = None
    item_id: str | None = None
    output_index: int | None = None
    item: _Item | None = None
    response: _Response | None = None
    error: Any = None
    code: Any = None
    message: Any = None


_TEXT = frozenset({"response.output_text.delta", "response.refusal.delta"})
_THINKING = frozenset({"response.reasoning_summary_text.delta", "response.reasoning_text.delta"})
_ENDS = frozenset({"response.completed", "response.incomplete", "response.failed"})
_ARGUMENTS = "response.function_call_arguments.delta"
_ADDED, _DONE = "response.output_item.added", "response.output_item.done"


class Reader(StreamReader[_Frame]):
    decoder = msgspec.json.Decoder(_Frame)
    known_events = _TEXT | _THINKING | _ENDS | {_ARGUMENTS, _ADDED, _DONE, "error"}

    def __init__(self, request: ModelRequest, draft: Draft) -> None:
        super().__init__(request, draft)
        self._blocks: dict[int | str | None, Block] = {}

    def read(self, frame: _Frame) -> None:
        item = frame.item or _Item()
        # llama.cpp sends no output_index, and names a call by its call id.
        key = frame.item_id or item.id or item.call_id if frame.output_index is None else frame.output_index
        block = self._blocks.get(key)
        if frame.type in _TEXT or frame.type in _THINKING:
            if frame.delta:
                if not block or block.closed:
                    block = self._blocks[key] = self.writer.begin("text" if frame.type in _TEXT else "thinking")
                self.writer.write(block, frame.delta)
        elif frame.type == _ARGUMENTS and block:
            self.writer.write(block, frame.delta)
        elif frame.type == "response.reasoning_summary_part.added" and block and block.parts and not block.closed:
            self.writer.write(block, "\n\n")
        elif frame.type == _ADDED and item.type == "function_call":
            self._blocks[key] = self._begin_call(item)
        elif frame.type == _DONE:
            self._item_done(self._blocks.pop(key, None), item)
        elif frame.type in _ENDS:
            self._end(frame.type, frame.response or _Response())
        elif frame.type == "error" or frame.error:
            raise Failure.from_json(frame.error or {"code": frame.code, "message": frame.message})

    def _begin_call(self, item: _Item) -> Block:
        return self.writer.begin("toolcall", id=item.call_id or "", name=item.name or "")

    def _item_done(self, block: Block | None, item: _Item) -> None:
        """A finished item is whole, so it stands in for deltas that never came."""
        if item.type == "function_call":
            block, text = block or self._begin_call(item), item.arguments if isinstance(item.arguments, str) else ""
        elif item.type == "reasoning":
            block, text = block or self.writer.begin("thinking"), _text_of(item.summary or item.content, "\n\n")
            # With nothing stored, an item that is only an id cannot be sent back.
            if item.id and (item.encrypted_content or item.content):
                kept = {"encrypted_content": item.encrypted_content} if item.encrypted_content else {}
                replay = {"id": item.id, "summary": item.summary or []} | kept
                replay |= {"content": item.content} if item.content else {}
                self.writer.sign(block, encode(valid_json(replay)).decode())
        elif item.type == "message" and ((text := _text_of(item.content, "")) or block):
            block = block or self.writer.begin("text")
        else:
            return
        if not block.parts:
            self.writer.write(block, text)
        self.writer.close(block)

    def _end(self, event: str, response: _Response) -> None:
        if usage := response.usage:
            self.draft.usage = usage_of(
                usage.input_tokens, usage.output_tokens, usage.total_tokens, usage.input_tokens_details, usage
            )
        if event == "response.failed" or response.error:
            raise Failure.from_json(response.error or "the server ended the answer with an error")
        note_stop_reason(self.draft, response.incomplete_details.reason if response.incomplete_details else None)
        # llama.cpp calls an answer completed even when it ran into the limit.
        if event == "response.incomplete" or (usage and (usage.output_tokens or 0) >= self.request.max_tokens):
            self.draft.stop_reason = "length"
        self.whole = self.ended = True


def _text_of(parts: list[JsonObject] | None, separator: str) -> str:
    return separator.join(str(part.get("text") or part.get("refusal") or "") for part in parts or ())
