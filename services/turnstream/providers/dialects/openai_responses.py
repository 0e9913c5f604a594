"""OpenAI's Responses API, used without server-side state: every request holds the whole history."""

from collections.abc import Sequence
from typing import Any

import msgspec

from turnstream.protocol.messages import (
    AssistantMessage,
    Content,
    ModelMessage,
    ProviderStep,
    TextContent,
    ThinkingContent,
    ToolResultMessage,
    UserMessage,
    parts_of,
)
from turnstream.protocol.wire import JsonObject, encode, valid_json
from turnstream.providers.blocks import Block, Kind
from turnstream.providers.dialects.dialect import Part, StreamReader, note_stop_reason, read_part, with_settings
from turnstream.providers.dialects.failures import Failure
from turnstream.providers.dialects.form import Form
from turnstream.providers.dialects.history import encoded_turns, json_body, sendable
from turnstream.providers.dialects.openai_shared import (
    CacheCounts,
    PromptDetails,
    bearer,
    data_url,
    pdf_name,
    stored_json,
    usage_of,
)
from turnstream.providers.dialects.tool_schemas import object_schema
from turnstream.providers.draft import Draft
from turnstream.providers.models import Model
from turnstream.providers.request import ModelRequest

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
    turns = encoded_turns(model, request, form, lambda turn: _items(turn, form))
    return json_body(with_settings(fields, model), "input", lead + turns)


def _items(turn: Sequence[ModelMessage], form: Form) -> list[JsonObject]:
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
                items += _answer(message, form)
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


def _answer(message: AssistantMessage, form: Form) -> list[JsonObject]:
    """Messages and calls go back without item ids, which would tie each to a reasoning item that may be gone."""
    # The server's own items keep their ids, so they cannot go back once the reasoning that led to them is left out.
    lost_reasoning = message.binding and not any(isinstance(block, ThinkingContent) for block in message.content)
    phased = form.phases or any(isinstance(block, TextContent) and block.commentary for block in message.content)
    items: list[JsonObject] = []
    for block in parts_of(message):
        if isinstance(block, ProviderStep):
            items += [] if lost_reasoning else [block.data]
        elif isinstance(block, TextContent):
            is_final = not (block.commentary or message.tool_calls)
            phase = form.optional("phase", "final_answer" if is_final else "commentary") if phased else {}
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
    phase: str | None = None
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
    item: JsonObject | None = None
    annotation: JsonObject | None = None
    response: _Response | None = None
    error: Any = None
    code: Any = None
    message: Any = None


_REFUSAL, _ANNOTATION = "response.refusal.delta", "response.output_text.annotation.added"
_TEXT = frozenset({"response.output_text.delta", _REFUSAL})
_THINKING = frozenset({"response.reasoning_summary_text.delta", "response.reasoning_text.delta"})
_ENDS = frozenset({"response.completed", "response.incomplete", "response.failed"})
_ARGUMENTS = "response.function_call_arguments.delta"
_OUR_ITEMS = ("message", "reasoning", "function_call")
_ADDED, _DONE = "response.output_item.added", "response.output_item.done"


class ResponsesReader(StreamReader[_Frame]):
    decoder = msgspec.json.Decoder(_Frame)
    known_events = _TEXT | _THINKING | _ENDS | {_ARGUMENTS, _ADDED, _DONE, "error"}

    def __init__(self, request: ModelRequest, draft: Draft) -> None:
        super().__init__(request, draft)
        self._blocks: dict[int | str | None, Block] = {}
        self._phases: dict[int | str | None, str | None] = {}

    def read(self, frame: _Frame) -> None:
        # The server's own items may have any shape.
        item = read_part(frame.item, _Item) if frame.item and frame.item.get("type") in _OUR_ITEMS else _Item()
        # llama.cpp sends no output_index, and names a call by its call id.
        key = frame.item_id or item.id or item.call_id if frame.output_index is None else frame.output_index
        block = self._blocks.get(key)
        if frame.type in _TEXT or frame.type in _THINKING:
            if frame.delta:
                if not block or block.closed:
                    kind: Kind = "text" if frame.type in _TEXT else "thinking"
                    block = self._blocks[key] = self.writer.begin(
                        kind, commentary=self._phases.get(key) == "commentary"
                    )
                self.writer.write(block, frame.delta)
                if frame.type == _REFUSAL:
                    self.draft.stop_reason = "refused"
        elif frame.type == _ANNOTATION and block and frame.annotation:
            self._cite(block, frame.annotation)
        elif frame.type == _ARGUMENTS and block:
            self.writer.write(block, frame.delta)
        elif frame.type == "response.reasoning_summary_part.added" and block and block.parts and not block.closed:
            self.writer.write(block, "\n\n")
        elif frame.type == _ADDED and item.type == "function_call":
            self._blocks[key] = self._begin_call(item)
        elif frame.type == _ADDED:
            self._phases[key] = item.phase
        elif frame.type == _DONE and frame.item and item.type not in _OUR_ITEMS:
            self._add_step(frame.item)
        elif frame.type == _DONE:
            self._item_done(self._blocks.pop(key, None), item)
        elif frame.type in _ENDS:
            self._end(frame.type, frame.response or _Response())
        elif frame.type == "error" or frame.error:
            raise Failure.from_json(frame.error or {"code": frame.code, "message": frame.message})

    def _add_step(self, item: JsonObject) -> None:
        """Most items hold a call and its result. The others come in pairs, or wait for a reply that never comes."""
        kind = str(item.get("type"))
        pair = item.get("id") if kind == "mcp_approval_request" else item.get("call_id")
        call_id, result_of = (None, pair) if kind.endswith("_output") else (pair, None)
        self.writer.add_step(kind.removesuffix("_call"), item, call_id=call_id, result_of=result_of)

    def _cite(self, block: Block, annotation: JsonObject) -> None:
        self.writer.cite(block, annotation.get("url"), annotation.get("title") or annotation.get("filename"))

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
            block = block or self.writer.begin("text", commentary=item.phase == "commentary")
            block.commentary = item.phase == "commentary" if item.phase else block.commentary
            for part in item.content or ():
                if part.get("refusal"):
                    self.draft.stop_reason = "refused"
                for annotation in part.get("annotations") or ():
                    if isinstance(annotation, dict):
                        self._cite(block, annotation)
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


stream_reader = ResponsesReader
