"""What each dialect's file provides, and the part of reading a stream that they share."""

import json
from abc import ABC, abstractmethod
from collections.abc import Container
from typing import Any, Generic, Protocol, TypeVar

import msgspec

from turnstream.protocol.errors import CommandError
from turnstream.protocol.wire import JsonObject, check_value_count
from turnstream.providers.dialects.failures import MAX_ERROR_BODY_BYTES, Failure
from turnstream.providers.dialects.form import Form
from turnstream.providers.draft import Draft
from turnstream.providers.errors import ModelError
from turnstream.providers.models import Model
from turnstream.providers.request import ModelRequest

FrameT = TypeVar("FrameT")

# Stop reasons, of any dialect, since gateways pass on their upstream's. Any other fails the answer.
_WHOLE = frozenset(
    {"stop", "end_turn", "stop_sequence", "tool_use", "tool_call", "tool_calls", "function_call"}
    | {"eos", "eos_token", "end", "complete", "completed", "normal"}
)
_CUT_OFF = frozenset({"length", "max_tokens", "max_output_tokens", "max_messages", "model_length", "token_limit"})
PAUSED = frozenset({"pause_turn", "compaction"})
_BROKEN_OFF = frozenset(
    {"error", "abort", "aborted", "cancelled", "network_error", "insufficient_system_resource", "steered"}
    | {"server_timeout", "timeout", "time_limit", "reasoning_deadline_exceeded"}
)
_MALFORMED = ("malformed_", "schema_enforcement_failed", "unexpected_tool_call")
_REFUSED = ("refusal", "content_filter", "guardrail", "safety", "sensitive", "recitation", "blocklist", "prohibited")


class Part(msgspec.Struct, gc=False):
    """A part of a frame. Servers leave out, or send as null, any field at all."""


class StreamReader(ABC, Generic[FrameT]):
    """Writes one response's frames into a draft. Raises Failure for one that reports an error."""

    decoder: msgspec.json.Decoder[FrameT]
    known_events: Container[str]

    def __init__(self, request: ModelRequest, draft: Draft) -> None:
        self.request = request
        self.draft, self.writer = draft, draft._writer
        self.whole = False  # The server has said that the answer is complete.
        self.ended = False  # It has also said that nothing follows, not even usage.

    @abstractmethod
    def read(self, frame: FrameT) -> None: ...

    def finish(self) -> None:
        if not self.whole:
            raise Failure("the stream ended before the answer did", kind="transient")
        self.draft._finish()

    def feed(self, event: bytes, data: bytes) -> None:
        if data == b"[DONE]":
            self.ended = True
        elif event == b"error":
            raise Failure.from_body(data[:MAX_ERROR_BODY_BYTES])
        elif b"{" in data and (frame := self._decode(event, data)) is not None:  # Anything else is a keep-alive.
            self.read(frame)

    def _decode(self, event: bytes, data: bytes) -> FrameT | None:
        try:
            check_value_count(data)
        except CommandError:
            raise Failure("a frame of the stream holds too many values", kind="final") from None
        try:
            return self.decoder.decode(data)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            name = event.decode(errors="replace")
        try:
            # The standard parser takes half a surrogate pair, which a later frame may complete.
            fields = json.loads(data.decode(errors="replace"))
            name = str(fields.get("type", name)) if isinstance(fields, dict) else name
            frame: FrameT = msgspec.convert(fields, self.decoder.type, strict=False)
        except (ValueError, msgspec.ValidationError, RecursionError) as error:
            if name not in ("", "message") and name not in self.known_events:
                return None
            # Skipping it would leave a hole in the answer.
            raise _unreadable(error) from None
        return frame


def read_part(fields: JsonObject, kind: type[FrameT]) -> FrameT:
    try:
        return msgspec.convert(fields, kind, strict=False)
    except msgspec.ValidationError as error:
        raise _unreadable(error) from None


def _unreadable(error: Exception) -> Failure:
    return Failure(f"a frame of the stream cannot be read ({error})", kind="transient")


def note_stop_reason(draft: Draft, reason: str | None) -> None:
    """Raises Failure for a reason which means that the answer cannot be used."""
    reason = (reason or "stop").lower()
    if reason in _CUT_OFF:
        draft.stop_reason = "length"
    elif reason in PAUSED:
        draft.stop_reason = "paused"
    elif reason in _BROKEN_OFF:
        raise Failure(f"the server broke off the answer ({reason})", kind="transient")
    elif any(word in reason for word in _MALFORMED):
        raise Failure(
            f"the model wrote a call or an output that its server could not read ({reason})", kind="transient"
        )
    elif reason == "model_context_window_exceeded":
        raise Failure("the context window filled up during the answer", kind="overflow")
    elif reason.startswith(_REFUSED):
        raise Failure(f"the model or a content filter refused the answer ({reason})", kind="rejected")
    elif reason not in _WHOLE:
        # The model is not failing, so other sessions' calls must not turn to a fallback.
        problem = f"The answer stopped for a reason that turnstream does not know ({reason[:80]!r})"
        raise ModelError("final", f"{problem}, so it may not be whole. Ask again.", unavailable=False)


def stalled(timeout_s: float) -> Failure:
    return Failure(f"the answer made no progress for {timeout_s:g} s (the model's stall_timeout_s)", kind="transient")


def with_settings(fields: JsonObject, model: Model) -> JsonObject:
    """A request's fields, with the model's sampling settings and its `extra_body`."""
    sampling = {"temperature": model.temperature, "top_p": model.top_p}
    return _merged(fields | {name: value for name, value in sampling.items() if value is not None}, model.extra_body)


def _merged(ours: JsonObject, extra: JsonObject) -> JsonObject:
    """Objects are merged and lists are joined, so that a server's own tool does not displace the agent's."""
    merged = ours | extra
    for name in ours.keys() & extra.keys():
        if isinstance(ours[name], dict) and isinstance(extra[name], dict):
            merged[name] = _merged(ours[name], extra[name])
        elif isinstance(ours[name], list) and isinstance(extra[name], list):
            merged[name] = ours[name] + [item for item in extra[name] if item not in ours[name]]
    return merged


class Dialect(Protocol):
    """What the module of each dialect has."""

    PATH: str

    def stream_reader(self, request: ModelRequest, draft: Draft) -> StreamReader[Any]: ...

    def headers(self, key: str) -> dict[str, str]: ...

    def request_body(self, model: Model, request: ModelRequest, form: Form) -> bytes: ...
