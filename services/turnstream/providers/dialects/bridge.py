"""The bridge to Pydantic AI's models. Only a program that gives such a model imports this file."""

import base64
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import pydantic_core
from pydantic import TypeAdapter
from pydantic_ai import exceptions as errors
from pydantic_ai import messages as ai
from pydantic_ai.direct import model_request_stream
from pydantic_ai.models import Model as TheirModel
from pydantic_ai.models import ModelRequestParameters, StreamedResponse
from pydantic_ai.native_tools import AbstractNativeTool
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import ToolDefinition

from turnstream.protocol.messages import (
    AnswerPart,
    AssistantMessage,
    Content,
    File,
    ModelMessage,
    ProviderStep,
    TextContent,
    ThinkingContent,
    UserMessage,
    parts_of,
)
from turnstream.protocol.tools import TRACEPARENT_HEADER
from turnstream.protocol.wire import JsonObject, encode
from turnstream.providers.blocks import Block, BlockWriter
from turnstream.providers.credentials import all_headers
from turnstream.providers.dialects.dialect import PAUSED, note_stop_reason
from turnstream.providers.dialects.failures import Failure
from turnstream.providers.dialects.form import Form
from turnstream.providers.dialects.history import sendable, with_sendable_ids
from turnstream.providers.dialects.negotiation import Negotiator
from turnstream.providers.dialects.openai_shared import stored_json
from turnstream.providers.dialects.tool_schemas import object_schema
from turnstream.providers.draft import Draft, token_usage
from turnstream.providers.models import Model
from turnstream.providers.request import ModelRequest
from turnstream.secrecy import SECRETS, Secret

# What Pydantic AI has made of an error, in the codes by which a Failure is judged.
_CODES = {
    errors.ModelContextWindowExceededError: "context_length_exceeded",
    errors.ModelQuotaExceededError: "insufficient_quota",
    errors.ModelAuthenticationError: "invalid_api_key",
    errors.ModelNotFoundError: "model_not_found",
    errors.ModelRateLimitError: "rate_limit_error",
    errors.ModelSchemaTooComplexError: "unsupported_value",
    errors.ModelFeatureUnsupportedError: "unsupported_value",
    errors.ModelRequestRejectedError: "invalid_request_error",
}
# Most of its providers read NAME_API_KEY. These read other variables.
_OTHER_VARIABLES = {
    "google": ["GOOGLE_API_KEY", "GEMINI_API_KEY"],
    "bedrock": ["AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_BEARER_TOKEN_BEDROCK"],
    "azure": ["AZURE_OPENAI_API_KEY"],
    "cohere": ["CO_API_KEY"],
    "huggingface": ["HF_TOKEN"],
}


def settings_of(theirs: TheirModel) -> JsonObject:
    """The settings of a `Model` that follow from a Pydantic AI model."""
    known = {"context_window": theirs.context_window, "max_tokens": (theirs.settings or {}).get("max_tokens")}
    named = {"api": f"pydantic-ai:{theirs.system}", "id": theirs.model_name, "reasoning": True}
    return named | {name: value for name, value in known.items() if value}


def key_variables(theirs: TheirModel) -> list[str]:
    """The environment variables from which the model's provider may have read its credentials."""
    vendor = re.split(r"[\W_]", theirs.system)[0]
    return _OTHER_VARIABLES.get(vendor, [f"{vendor.upper()}_API_KEY"])


class _Shape(NamedTuple):
    """The parts of a form that the bridge can change. The rest of a request's form is Pydantic AI's business."""

    max_tokens: int
    tool_limit: int | None
    rewrites_own_ids: bool
    id_length: int | None

    @classmethod
    def of(cls, model: Model, request: ModelRequest, form: Form) -> "_Shape":
        return cls(form.max_tokens(request), form.tool_limit, form.rewrites_own_ids, form.id_length)


class Bridge:
    """Answers for `model` by calling a Pydantic AI model."""

    def __init__(self, theirs: TheirModel, model: Model, native_tools: Sequence[AbstractNativeTool]) -> None:
        self._theirs, self.model, self._native_tools = theirs, model, native_tools
        self._negotiator = Negotiator(model, _Shape.of, self._attempt)

    async def answer(self, request: ModelRequest, draft: Draft) -> None:
        if isinstance(key := getattr(getattr(self._theirs, "client", None), "api_key", None), str):
            SECRETS.add([Secret(key)], lasting=False)
        try:
            await self._negotiator.call(request, draft)
        except Failure as failure:
            raise failure.as_error(self.model.id) from None

    async def _attempt(self, request: ModelRequest, shape: _Shape, draft: Draft) -> None:
        tools = [
            ToolDefinition(name=tool.name, description=tool.description, parameters_json_schema=object_schema(tool))
            for tool in request.tools[: shape.tool_limit]
        ]
        instructions = [ai.InstructionPart(request.system)] if request.system.strip() else []
        call = model_request_stream(
            self._theirs,
            self._history(request.messages, shape),
            model_settings=self._settings(request),
            model_request_parameters=ModelRequestParameters(
                function_tools=tools, native_tools=list(self._native_tools), instruction_parts=instructions
            ),
        )
        try:
            async with call as stream:
                draft._taken = True
                await _read(stream, draft)
        except (errors.ModelAPIError, errors.UnexpectedModelBehavior, errors.FallbackExceptionGroup) as error:
            raise _failure(error) from None
        if self._closed_early(stream):
            raise Failure("the stream ended before the answer did", kind="transient")

    def _closed_early(self, stream: StreamedResponse) -> bool:
        """Pydantic AI takes any closed Chat Completions stream for whole. A whole one has a finish reason, or usage."""
        checked = self._theirs.profile.get("openai_chat_streaming_requires_finish_reason") is not False
        return checked and not (getattr(stream, "_has_finish_reason", True) or stream.usage.output_tokens)

    def _settings(self, request: ModelRequest) -> ModelSettings:
        model, own = self.model, self._theirs.settings or {}
        headers = own.get("extra_headers", {}) | all_headers(model)
        if request.traceparent:
            headers[TRACEPARENT_HEADER] = request.traceparent
        settings = {
            "max_tokens": request.max_tokens,
            "max_retries": 0,  # The session retries, and counts each attempt in its log.
            "cache": own.get("cache", True),
            "thinking": self._thinking(request),
            "temperature": model.temperature,
            "top_p": model.top_p,
            "extra_body": model.extra_body or None,
            "extra_headers": headers or None,
        }
        unsupported = self._theirs.unsupported_settings
        return cast(ModelSettings, {k: v for k, v in settings.items() if v is not None and k not in unsupported})

    def _thinking(self, request: ModelRequest) -> str | bool | None:
        """None leaves it to the model. `off` is also a session's default, so it gives way to the model's settings."""
        if not self.model.reasoning:
            return None
        if request.thinking_level != "off":
            return request.thinking_level
        is_set = any(re.search("thinking|reasoning|effort", name) for name in self._theirs.settings or ())
        return None if is_set else False

    def _history(self, messages: Sequence[ModelMessage], shape: _Shape) -> list[ai.ModelMessage]:
        history: list[ai.ModelMessage] = []
        caller = None
        for message in messages:
            caller = message if isinstance(message, AssistantMessage) else caller
            if not isinstance(message, UserMessage):
                message = with_sendable_ids(message, caller, self.model, shape.rewrites_own_ids, shape.id_length)
            if isinstance(message, AssistantMessage):
                history.append(self._response(message))
                continue
            part: ai.ModelRequestPart
            if isinstance(message, UserMessage):
                part = ai.UserPromptPart(_content(message.content, message.files or ()))
            else:
                part = ai.ToolReturnPart(
                    message.tool_name,
                    _content(message.content),
                    message.tool_call_id,
                    outcome="failed" if message.is_error else "success",
                )
            # All that the user's side says between two answers is one request there.
            earlier = history.pop().parts if history and isinstance(history[-1], ai.ModelRequest) else ()
            history.append(ai.ModelRequest([*cast(Sequence[ai.ModelRequestPart], earlier), part]))
        if isinstance(last := history[-1], ai.ModelResponse):
            last.state = "suspended"  # Only a paused answer ends a request.
        return history

    def _response(self, answer: AssistantMessage) -> ai.ModelResponse:
        own = (answer.api, answer.model) == (self.model.api, self.model.id)
        return ai.ModelResponse(
            [_part(block) for block in parts_of(answer)],
            model_name=answer.model,
            provider_name=self._theirs.system if own else None,
        )


def _content(content: list[Content], pdfs: Sequence[File] = ()) -> str | list[ai.UserContent]:
    blocks: list[Content | File] = [*pdfs, *sendable(content)]
    parts: list[ai.UserContent] = [
        block.text
        if isinstance(block, TextContent)
        else ai.BinaryContent(base64.b64decode(block.data), media_type=block.mime_type)
        for block in blocks
    ]
    texts = [part for part in parts if isinstance(part, str)]
    return "\n".join(texts) if len(texts) == len(parts) else parts


# A block's signature holds those fields of its part that the provider needs back. A call goes back without its item
# id, which would tie it to reasoning that may have been left out since.
_THINKING_FIELDS = ("id", "signature", "provider_name", "provider_details")
_CALL_FIELDS = ("provider_name", "provider_details")

_Step = ai.NativeToolCallPart | ai.NativeToolReturnPart | ai.CompactionPart
_PARTS = TypeAdapter[ai.ModelResponsePart](ai.ModelResponsePart)


def _signature(part: ai.ModelResponsePart, names: Sequence[str]) -> str:
    fields = {name: value for name in names if (value := getattr(part, name))}
    return pydantic_core.to_json(fields, bytes_mode="base64").decode() if fields.keys() - {"provider_name"} else ""


def _signed(signature: str | None, names: Sequence[str]) -> dict[str, Any]:
    return {name: value for name, value in (stored_json(signature, dict) or {}).items() if name in names}


def _part(block: AnswerPart) -> ai.ModelResponsePart:
    if isinstance(block, ProviderStep):
        return _PARTS.validate_python(block.data)
    if isinstance(block, TextContent):
        return ai.TextPart(block.text, **_signed(block.text_signature, _CALL_FIELDS))
    if isinstance(block, ThinkingContent):
        return ai.ThinkingPart(block.thinking, **_signed(block.thinking_signature, _THINKING_FIELDS))
    return ai.ToolCallPart(block.name, block.arguments, block.id, **_signed(block.thought_signature, _CALL_FIELDS))


async def _read(stream: StreamedResponse, draft: Draft) -> None:
    writer = draft._writer
    blocks: dict[int, Block] = {}
    step_places: dict[int, int] = {}
    try:
        async for event in stream:
            if isinstance(event, ai.PartStartEvent) and isinstance(event.part, _Step):
                step_places.setdefault(event.index, writer.block_count)
            if isinstance(event, ai.PartStartEvent | ai.PartDeltaEvent):
                _write(event, blocks, writer)
                await writer.flush()
    finally:
        used = stream.usage
        draft.usage = token_usage(
            input=used.input_tokens - used.cache_read_tokens - used.cache_write_tokens,
            output=used.output_tokens,
            cache_read=used.cache_read_tokens,
            cache_write=used.cache_write_tokens,
        )
    # Signatures, citations, steps and arguments that come as an object, are whole only now.
    response = stream.get()
    for index, part in enumerate(response.parts):
        if isinstance(part, ai.ThinkingPart) and index in blocks:
            writer.sign(blocks[index], _signature(part, _THINKING_FIELDS))
        elif isinstance(part, ai.ToolCallPart) and (block := blocks.get(index)):
            writer.sign(block, _signature(part, _CALL_FIELDS))
            if not block.parts:
                writer.write(block, part.args_as_json_str())
        elif isinstance(part, ai.TextPart) and index in blocks:
            _finish_text(part, blocks[index], writer)
        elif isinstance(part, _Step):
            _add_step(part, step_places.get(index), writer)
    _note_ending(response, draft)
    await writer.flush()


def _finish_text(part: ai.TextPart, block: Block, writer: BlockWriter) -> None:
    if phase := (part.provider_details or {}).get("phase"):
        block.commentary = phase == "commentary"
    if block.commentary:
        writer.sign(block, encode({"provider_name": part.provider_name, "provider_details": {"phase": phase}}).decode())
    for citation in part.citations or ():
        for source in citation.sources:
            writer.cite(block, getattr(source, "url", None), source.title, "\n".join(source.excerpts))


def _add_step(part: _Step, at: int | None, writer: BlockWriter) -> None:
    data = _PARTS.dump_python(part, mode="json")
    if isinstance(part, ai.NativeToolCallPart):
        writer.add_step(part.tool_name, data, call_id=part.tool_call_id, at=at)
    elif isinstance(part, ai.NativeToolReturnPart):
        writer.add_step(f"{part.tool_name}_result", data, result_of=part.tool_call_id, at=at)
    else:
        writer.add_step("compaction", data, at=at)


def _note_ending(response: ai.ModelResponse, draft: Draft) -> None:
    """Pydantic AI's finish reason leaves out pauses and what it does not know, so the provider's own counts too."""
    details = response.provider_details or {}
    own_reason = str(details.get("finish_reason") or "")
    if own_reason in PAUSED:
        draft.stop_reason = "paused"
    elif details.get("refusal") and own_reason != "refusal":  # OpenAI's field. Anthropic's is a filter's verdict.
        draft._writer.add("text", str(details["refusal"]))
        draft.stop_reason = "refused"
    else:
        note_stop_reason(draft, response.finish_reason or own_reason)
        if response.state != "complete":
            raise Failure("the stream ended before the answer did", kind="transient")


def _write(event: ai.PartStartEvent | ai.PartDeltaEvent, blocks: dict[int, Block], writer: BlockWriter) -> None:
    block = blocks.get(event.index)
    match event.part if isinstance(event, ai.PartStartEvent) else event.delta:
        case (ai.TextPart(content=text) | ai.TextPartDelta(content_delta=text)) as part if text:
            if not block or block.closed:
                commentary = (part.provider_details or {}).get("phase") == "commentary"
                block = blocks[event.index] = writer.begin("text", commentary=commentary)
            writer.write(block, text)
        case ai.ThinkingPart(content=text):
            blocks[event.index] = writer.begin("thinking")
            writer.write(blocks[event.index], text)
        case ai.ThinkingPartDelta(content_delta=thought) if block:
            writer.write(block, thought)
        case ai.ToolCallPart() as call if not block:
            blocks[event.index] = writer.begin("toolcall", id=call.tool_call_id, name=call.tool_name)
            writer.write(blocks[event.index], call.args if isinstance(call.args, str) else None)
        case ai.ToolCallPartDelta(args_delta=str() as arguments) if block:
            writer.write(block, arguments)


def _failure(error: Exception) -> Failure:
    if isinstance(error, ExceptionGroup):  # A FallbackModel tried each of its models.
        return _failure(error.exceptions[-1])
    if isinstance(error, errors.ContentFilterError):
        return Failure(error.message, kind="rejected")
    if not isinstance(error, errors.ModelAPIError) or isinstance(error, errors.UnexpectedModelBehavior):
        return Failure(getattr(error, "message", repr(error)), kind="transient")
    failure = Failure.from_json(error.body) if error.body else Failure(error.message)
    failure.codes += [code for kind, code in _CODES.items() if isinstance(error, kind)]
    if isinstance(error, errors.ModelHTTPError):
        failure.status = error.status_code if error.status_code >= 400 else failure.status
        failure.headers = error.headers or {}
    if error.retry_after is not None:
        failure.retry_delay = f"{error.retry_after:f}"
    return failure
