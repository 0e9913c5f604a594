"""OpenAI's Chat Completions, which Ollama, vLLM, llama.cpp, Gemini and OpenRouter also speak, each in its own way."""

import json
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import msgspec

from turnstream.protocol.messages import (
    AssistantMessage,
    Content,
    File,
    ImageContent,
    ModelMessage,
    TextContent,
    ThinkingContent,
    ToolCall,
    ToolResultMessage,
    UserMessage,
)
from turnstream.protocol.wire import JsonObject, encode, valid_json
from turnstream.providers.blocks import Block
from turnstream.providers.dialects.dialect import Part, StreamReader, note_stop_reason, with_settings
from turnstream.providers.dialects.failures import Failure
from turnstream.providers.dialects.form import Form
from turnstream.providers.dialects.history import FILLER, encoded_turns, json_body, sendable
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

PATH = "/chat/completions"
headers = bearer

# A thinking block's signature says how its reasoning goes back: none, as `reasoning_content`; this one, as
# `reasoning`; any other is the `reasoning_details` themselves.
_AS_REASONING = "reasoning"
# What Gemini documents for a call that it did not sign, such as another model's.
_UNSIGNED_CALL = "skip_thought_signature_validator"


def request_body(model: Model, request: ModelRequest, form: Form) -> bytes:
    fields: JsonObject = {
        "model": model.id,
        "stream": True,
        **form.optional("stream_options", {"include_usage": True}),
        form.max_tokens_field: form.max_tokens(request),
    }
    if request.tools:
        fields["tools"] = [
            {
                "type": "function",
                "function": {"name": tool.name, "description": tool.description, "parameters": object_schema(tool)},
            }
            for tool in request.tools[: form.tool_limit]
        ]
    if effort := form.effort(model, request):
        fields["reasoning_effort"] = effort
    turns = encoded_turns(model, request, form, lambda turn: _items(turn, form))
    if request.system.strip() and not form.system_as_user:
        turns = [b"," + encode({"role": "system", "content": request.system}), *turns]
    return json_body(with_settings(fields, model), "messages", turns)


def _items(turn: Sequence[ModelMessage], form: Form) -> list[JsonObject]:
    items: list[JsonObject] = []
    images: list[Content] = []
    for message in turn:
        match message:
            case UserMessage():
                items.append(_user(sendable(message.content), message.files or ()))
            case AssistantMessage():
                items += _answer(message, form)
            case ToolResultMessage():
                content = sendable(message.content)
                text = "\n".join(block.text for block in content if isinstance(block, TextContent))
                items.append({"role": "tool", "tool_call_id": message.tool_call_id, "content": text or "[See below.]"})
                if form.names_results:
                    items[-1]["name"] = message.tool_name
                # A tool message holds only text, so its images follow the whole batch.
                if found := [block for block in content if isinstance(block, ImageContent)]:
                    images += [TextContent(text=f"[Images from call {message.tool_call_id}:]"), *found]
    if images:
        items += [*(_answer(FILLER, form) if form.alternates else []), _user(images)]
    return items


def _user(content: list[Content], pdfs: Sequence[File] = ()) -> JsonObject:
    if not pdfs and len(content) == 1 and isinstance(content[0], TextContent):
        return {"role": "user", "content": content[0].text}
    parts: list[JsonObject] = [
        {"type": "file", "file": {"filename": pdf_name(pdf), "file_data": data_url(pdf)}} for pdf in pdfs
    ]
    parts += [
        {"type": "text", "text": block.text}
        if isinstance(block, TextContent)
        else {"type": "image_url", "image_url": {"url": data_url(block)}}
        for block in content
    ]
    return {"role": "user", "content": parts}


def _answer(message: AssistantMessage, form: Form) -> list[JsonObject]:
    if not ((calls := message.tool_calls) or message.text):
        return []
    item: JsonObject = {"role": "assistant", "content": message.text or form.blank_content}
    if calls:
        item["tool_calls"] = [_call(call, form, first=call is calls[0]) for call in calls]
    for name, value in _reasoning(message, form).items():
        item |= form.optional(name, value)
    return [item]


def _reasoning(message: AssistantMessage, form: Form) -> JsonObject:
    """Reasoning goes back with its calls, in the field that it came in, unless the server wants it on every answer."""
    thoughts = [block for block in message.content if isinstance(block, ThinkingContent)]
    fields: JsonObject = {}
    for block in thoughts if message.tool_calls else ():
        if details := stored_json(block.thinking_signature, list):
            fields["reasoning_details"] = details
        elif block.thinking:
            name = "reasoning" if block.thinking_signature == _AS_REASONING else "reasoning_content"
            fields[name] = fields.get(name, "") + block.thinking
    if form.blank_reasoning is not None:
        fields["reasoning_content"] = "".join(block.thinking for block in thoughts) or form.blank_reasoning
    return fields


def _call(call: ToolCall, form: Form, *, first: bool) -> JsonObject:
    function = {"name": call.name, "arguments": encode(call.arguments).decode()}
    item: JsonObject = {"id": call.id, "type": "function", "function": function}
    if signature := call.thought_signature or (form.signs_calls and first and _UNSIGNED_CALL):
        item |= form.optional("extra_content", {"google": {"thought_signature": signature}})
    return item


class _Function(Part):
    name: str | None = None
    arguments: Any = None


class _Google(Part):
    thought_signature: str | None = None


class _Extra(Part):
    google: _Google | None = None


class _Call(Part):
    index: int | None = None
    id: str | int | None = None
    function: _Function | None = None
    extra_content: _Extra | None = None


class _ContentPart(Part):
    text: str | None = None
    thinking: "str | list[_ContentPart] | None" = None


class _Delta(Part):
    content: str | list[_ContentPart] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: list[JsonObject] | None = None
    tool_calls: list[_Call] | None = None
    annotations: Any = None
    executed_tools: Any = None


class _Usage(CacheCounts):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_tokens_details: PromptDetails | None = None


class _Choice(Part):
    usage: _Usage | None = None  # Moonshot puts it here.
    delta: _Delta | None = None
    finish_reason: str | None = None
    error: Any = None


class _Groq(Part):
    usage: _Usage | None = None


class _Timings(Part):
    cache_n: int | None = None  # The cached tokens, from builds of llama.cpp that leave them out of the usage.


class _Chunk(Part):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    x_groq: _Groq | None = None
    timings: _Timings | None = None
    system_fingerprint: str | None = None
    citations: Any = None
    search_results: Any = None
    error: Any = None


class ChatCompletionReader(StreamReader[_Chunk]):
    decoder = msgspec.json.Decoder(_Chunk)
    known_events = ()

    def __init__(self, request: ModelRequest, draft: Draft) -> None:
        super().__init__(request, draft)
        self._by_index: dict[int | None, Block] = {}
        self._by_id: dict[tuple[int | None, str], Block] = {}
        self._thinking: Block | None = None
        self._details: list[JsonObject] = []
        self._annotations: list[JsonObject] = []
        self._sources: list[JsonObject] = []

    def read(self, frame: _Chunk) -> None:
        usage = self._count(frame)  # First, since an answer that this frame fails is paid for too.
        if frame.error:
            raise Failure.from_json(frame.error)
        # Perplexity and xAI list the sources beside the choices, whole in each chunk that has them.
        if frame.search_results and (found := _objects(frame.search_results)):
            self._sources = found
        elif frame.citations and isinstance(frame.citations, list) and len(frame.citations) > len(self._sources):
            self._sources = [{"url": url} for url in frame.citations]
        for choice in (frame.choices or ())[:1]:
            if choice.delta:
                self._write(choice.delta)
            if choice.error:
                raise Failure.from_json(choice.error)
            if choice.finish_reason:
                note_stop_reason(self.draft, choice.finish_reason)
                self.whole = True
        if usage and frame.system_fingerprint == "fp_ollama":
            self._refuse_cut_prompt(usage.prompt_tokens or 0)

    def _count(self, frame: _Chunk) -> _Usage | None:
        usage = frame.usage or (frame.x_groq and frame.x_groq.usage) or (frame.choices and frame.choices[0].usage)
        if not (usage and (usage.prompt_tokens or usage.completion_tokens or usage.total_tokens)):
            return None
        beside = CacheCounts(cached_tokens=frame.timings.cache_n) if frame.timings else usage
        self.draft.usage = usage_of(
            usage.prompt_tokens, usage.completion_tokens, usage.total_tokens, usage.prompt_tokens_details, beside
        )
        return usage

    def finish(self) -> None:
        # Some servers name no finish reason, and only end the stream in good order.
        self.whole = self.whole or (self.ended and bool(self.writer.progress))
        if self._thinking and self._details:
            self._thinking.signature = encode(valid_json(_joined(self._details))).decode()
        for block in self.writer.texts[-1:]:
            for one in self._annotations or self._sources:
                self.writer.cite(block, one.get("url"), one.get("title"), one.get("content") or one.get("snippet"))
        super().finish()

    def _write(self, delta: _Delta) -> None:
        details = delta.reasoning_details or []
        # Servers that send more than one of these repeat the same text in each.
        thought = delta.reasoning_content or delta.reasoning or ("".join(map(_detail_text, details)) if details else "")
        if thought or (details and not self._thinking):
            self._thinking = self.writer.current("thinking")
            self._thinking.signature = "" if delta.reasoning_content else _AS_REASONING
            self.writer.write(self._thinking, thought)
        for detail in details:
            self.writer.count("".join(value for value in detail.values() if isinstance(value, str)) or " ")
            self._details.append(detail)
        if isinstance(delta.content, list):
            for part in delta.content:
                pieces = [piece.text for piece in part.thinking] if isinstance(part.thinking, list) else [part.thinking]
                self.writer.add("thinking", "".join(filter(None, pieces)))
                self.writer.add("text", part.text)
        else:
            self.writer.add("text", delta.content or delta.refusal)
        if delta.refusal:
            self.draft.stop_reason = "refused"
        if delta.annotations or delta.executed_tools:
            self._write_sources(delta)
        for call in delta.tool_calls or ():
            self._write_call(call)

    def _write_sources(self, delta: _Delta) -> None:
        if cited := _objects([one.get("url_citation", one) for one in _objects(delta.annotations)]):
            self.writer.count(str(cited))
            self._annotations += cited
        for tool in _objects(delta.executed_tools):  # Groq sends each twice, the second time with its output.
            if "output" in tool:
                self.writer.add_step(str(tool.get("type")), tool)

    def _write_call(self, call: _Call) -> None:
        function = call.function or _Function()
        call_id, name, arguments = str(call.id or ""), function.name or "", function.arguments
        text = arguments or "" if isinstance(arguments, str | None) else json.dumps(arguments)
        block = self._by_id.get((call.index, call_id)) or self._by_index.get(call.index)
        if block is None or _is_another_call(block, call_id, name, text):
            if not (name or text or call_id):
                return
            block = self.writer.begin("toolcall", id=call_id, name=name)
            if call_id:
                self._by_id[call.index, call_id] = self._by_id[None, call_id] = block
        self.writer.identify(block, id=call_id, name=name)
        self._by_index[call.index] = self._by_index[None] = block
        self.writer.write(block, text)
        if call.extra_content and call.extra_content.google and not block.signature:
            self.writer.sign(block, call.extra_content.google.thought_signature)

    def _refuse_cut_prompt(self, prompt_tokens: int) -> None:
        """Ollama drops what does not fit and answers anyway. The only sign is a count far below the estimate."""
        estimate = (len(self.request.system) + sum(len(message.text) for message in self.request.messages)) // 4
        if estimate > 2_048 and 0 < prompt_tokens < estimate // 2:
            raise Failure(f"Ollama read only {prompt_tokens:,} of about {estimate:,} prompt tokens", kind="overflow")


def _objects(value: object) -> list[JsonObject]:
    """Servers give the fields about sources many shapes, and an answer is good without them."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _is_another_call(known: Block, call_id: str, name: str, arguments: str) -> bool:
    """Indexes and ids are both unreliable, but a new call always brings a name."""
    if not (name and known.name):
        return False
    if name != known.name or (call_id and known.id and call_id != known.id):
        return True
    return arguments.lstrip().startswith("{") and known.is_whole_call()


def _detail_text(detail: JsonObject) -> str:
    text = detail.get("text") or detail.get("summary")
    return text if isinstance(text, str) else ""


def _joined(details: list[JsonObject]) -> list[JsonObject]:
    """Make whole the reasoning details whose text was streamed in pieces."""
    whole = []
    for (kind, _), group in groupby(details, lambda detail: (detail.get("type"), detail.get("index"))):
        pieces = list(group)
        if kind in ("reasoning.text", "reasoning.summary"):
            fields = {name: value for piece in pieces for name, value in piece.items() if value not in (None, "")}
            pieces = [fields | {kind.removeprefix("reasoning."): "".join(map(_detail_text, pieces))}]
        whole += pieces
    return whole


stream_reader = ChatCompletionReader
