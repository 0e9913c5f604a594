"""How a tool is described to a model, and called across the bus."""

import re
from abc import ABC, abstractmethod
from typing import Any, Generic, Unpack

import msgspec
from typing_extensions import TypeVar

from turnstream.protocol.commands import Schedule, TimerOptions, Unschedule
from turnstream.protocol.errors import CommandError, TurnstreamError
from turnstream.protocol.events import WaitKind
from turnstream.protocol.files import Files, no_workspace
from turnstream.protocol.limits import HEADER_ROOM_BYTES
from turnstream.protocol.messages import Content, TextContent, ThinkingLevel, ToolResult, text_of
from turnstream.protocol.wire import JsonObject, Wire, split

DepsT = TypeVar("DepsT", default=Any)

CALLBACK_HEADER = "Turnstream-Callback"
"""On a tool request: the prefix of the call's `.progress`, `.call`, `.entry` and other subjects."""

CANCEL_HEADER = "Turnstream-Cancel"
"""On a tool request: the subject that gets a message if the caller stops waiting."""

DEADLINE_HEADER = "Turnstream-Deadline"
"""On a tool request: when the caller stops waiting, in Unix ms."""

MORE_HEADER = "Turnstream-More"
"""On the answer to a callback: the subject to ask for its next chunk."""

FINAL_RESULT = "final_result"
"""The tool through which a model gives typed output."""

SEARCH_TOOLS = "search_tools"
"""The tool through which a model finds those that are `on_demand`."""

RUN_CODE = "run_code"
"""The tool that runs a model's scripts."""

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
    on_demand: bool = False


class ToolRequest(Wire, frozen=True, kw_only=True):
    """What a remote tool is sent. `metadata` and `tenant` are the session's, and `waitId` is for `resolve`."""

    session_id: str
    run_id: str
    tool_call_id: str
    args: JsonObject
    idempotency_key: str
    metadata: JsonObject
    wait_id: str = ""
    tenant: str | None = None


class Defer(Wire, frozen=True, kw_only=True):
    """What a tool returns to leave its call open until `resolve` gives the result. `data` is logged with the wait."""

    timeout_s: float | None = None
    data: Any = None


class DeferredReply(Wire, frozen=True, kw_only=True):
    """A remote tool's `Defer`. It has no `content`, so that an older worker cannot take it for a result."""

    defer: Defer


class ToolReply(Wire, frozen=True, kw_only=True):
    """The outcome of a call. The model reads `content`; `details` is for programs."""

    content: str | list[Content]
    details: Any = None
    is_error: bool = False
    defer: Defer | None = None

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


class ToolContext(ABC, Generic[DepsT]):
    """The call that a tool is running for. `metadata` and `tenant` are the session's.

    `idempotency_key` stays the same when a call runs again after a crash: pass it on to whatever must act once.
    So does `wait_id`: a tool that returns `Defer` passes it on to whatever will send `resolve`.
    `deps` is what the agent's function of that name gave. A remote tool has None.
    """

    deps: DepsT = None  # type: ignore[assignment]

    def __init__(self, request: ToolRequest, traceparent: str | None = None) -> None:
        self.session_id = request.session_id
        self.run_id = request.run_id
        self.tool_call_id = request.tool_call_id
        self.idempotency_key = request.idempotency_key
        self.wait_id = request.wait_id
        self.metadata = request.metadata
        self.tenant = request.tenant
        self.traceparent = traceparent

    @property
    def files(self) -> Files:
        """The session's files. Changes are logged with the call's result, if it succeeds; a remote tool's, at once."""
        raise no_workspace()

    @abstractmethod
    async def progress(self, update: str | ToolResult) -> None:
        """Show subscribers a partial result. It is not logged, and the model does not see it."""

    @abstractmethod
    async def call(self, name: str, /, **args: Any) -> ToolReply:
        """Call another of the agent's tools. A failure is a reply with `is_error` set."""

    @abstractmethod
    async def append_entry(self, custom_type: str, data: Any) -> None:
        """Log a record of your own in the session."""

    async def schedule(self, timer_id: str, message: str, **options: Unpack[TimerOptions]) -> int:
        """Set a timer in the session, and return when it is due, in Unix ms."""
        return int((await self._send_command(Schedule(timer_id=timer_id, message=message, **options)))["dueAt"])

    async def unschedule(self, timer_id: str) -> None:
        await self._send_command(Unschedule(timer_id=timer_id))

    async def _send_command(self, command: Schedule | Unschedule) -> JsonObject:
        raise CommandError("unavailable", "This context has no session behind it, so it has no timers.")


class Tool(ABC):
    """Something that a model can call."""

    spec: ToolSpec
    wait_kind: WaitKind = "result"
    """What a call waits for, if it defers."""
    durable: bool = False
    """Whether its own calls may wait, so that it is stopped and later run again."""
    returns: JsonObject | None = None
    """The JSON Schema of its value, if that is known."""

    @abstractmethod
    async def check(self, args: JsonObject) -> str | None:
        """What is wrong with the arguments, in words for the model, or None."""

    @abstractmethod
    async def invoke(self, args: JsonObject, ctx: ToolContext) -> ToolReply:
        """Check the arguments and run. Every failure is a reply, but for cancellation and `GuestGone`."""
