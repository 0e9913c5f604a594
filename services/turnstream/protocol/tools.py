"""How a tool is described to a model, and called across the bus."""

import re
from abc import ABC, abstractmethod
from typing import Any

import msgspec

from turnstream.protocol.errors import TurnstreamError
from turnstream.protocol.limits import HEADER_ROOM_BYTES
from turnstream.protocol.messages import Content, TextContent, ThinkingLevel, ToolResult, text_of
from turnstream.protocol.wire import JsonObject, Wire, split

CALLBACK_HEADER = "Turnstream-Callback"
"""On a tool request: the prefix of the call's `.progress`, `.call`, `.entry` and `.chunk` subjects."""

CANCEL_HEADER = "Turnstream-Cancel"
"""On a tool request: the subject that gets a message if the caller stops waiting."""

DEADLINE_HEADER = "Turnstream-Deadline"
"""On a tool request: when the caller stops waiting, in Unix ms."""

MORE_HEADER = "Turnstream-More"
"""On the answer to a callback: the subject to ask for its next chunk."""

TRACEPARENT_HEADER = "traceparent"
TRACEPARENT = re.compile(r"00-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")


def chunks(body: bytes, max_payload: int) -> list[bytes]:
    """Split a body into messages small enough that hundreds in flight do not overrun a connection."""
    return split(body, min(max(max_payload - HEADER_ROOM_BYTES, max_payload // 2), 128 * 1024))


class GuestGone(TurnstreamError):
    """The caller that passed a guest by value no longer answers."""


class ToolSpec(Wire, frozen=True, kw_only=True):
    """A tool as the model and the worker know it. `schema` is the JSON Schema of its arguments."""

    name: str
    description: str
    schema: JsonObject
    timeout_s: float = 300
    approval: bool = False
    approval_timeout_s: float | None = None
    at_most_once: bool = False


class ToolRequest(Wire, frozen=True, kw_only=True):
    """What a remote tool is sent. `metadata` is the session's."""

    session_id: str
    run_id: str
    tool_call_id: str
    args: JsonObject
    idempotency_key: str
    metadata: JsonObject


class ToolReply(Wire, frozen=True, kw_only=True):
    """The outcome of a call. The model reads `content`; `details` is for programs."""

    content: str | list[Content]
    details: Any = None
    is_error: bool = False

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else text_of(self.content)

    @property
    def result(self) -> ToolResult:
        content: list[Content] = [TextContent(text=self.content)] if isinstance(self.content, str) else self.content
        return ToolResult(content=content, details=self.details)


class NestedCall(Wire, frozen=True, kw_only=True):
    """What a remote tool sends to its callback's `.call`."""

    name: str
    args: JsonObject = msgspec.field(default_factory=dict)


class ToolEntry(Wire, frozen=True, kw_only=True):
    """What a remote tool sends to its callback's `.entry`."""

    custom_type: str
    data: Any = None


class GuestDefinition(Wire, frozen=True, kw_only=True):
    """What a caller answers on its guest's subject. It is never logged."""

    name: str
    instructions: str
    tools: list[ToolSpec]
    model: str | None = None
    thinking_level: ThinkingLevel | None = None


class ToolContext(ABC):
    """The call that a tool is running for. `metadata` is the session's.

    `idempotency_key` stays the same when a call runs again after a crash: pass it on to whatever must act once.
    """

    def __init__(self, request: ToolRequest, traceparent: str | None = None) -> None:
        self.session_id = request.session_id
        self.run_id = request.run_id
        self.tool_call_id = request.tool_call_id
        self.idempotency_key = request.idempotency_key
        self.metadata = request.metadata
        self.traceparent = traceparent

    @abstractmethod
    async def progress(self, update: str | ToolResult) -> None:
        """Show subscribers a partial result. It is not logged, and the model does not see it."""

    @abstractmethod
    async def call(self, name: str, /, **args: Any) -> ToolReply:
        """Call another of the agent's tools. A failure is a reply with `is_error` set."""

    @abstractmethod
    async def append_entry(self, custom_type: str, data: Any) -> None:
        """Log a record of your own in the session."""


class Tool(ABC):
    """Something that a model can call."""

    spec: ToolSpec

    @abstractmethod
    def check(self, args: JsonObject) -> str | None:
        """What is wrong with the arguments, in words for the model, or None."""

    @abstractmethod
    async def invoke(self, args: JsonObject, ctx: ToolContext) -> ToolReply:
        """Check the arguments and run. Every failure is a reply, but for cancellation and `GuestGone`."""
