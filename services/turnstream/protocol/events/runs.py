"""The events of a run: its turns, messages, tool calls and retries."""

from typing import Annotated, ClassVar, Literal

from turnstream.protocol.events.base import LiveEvent, LoggedEvent, Outcome
from turnstream.protocol.formats import since
from turnstream.protocol.messages import (
    AssistantMessage,
    Message,
    ToolResult,
    ToolResultMessage,
)
from turnstream.protocol.wire import JsonObject, Wire

UpdateType = Literal[
    "text_start",
    "text_delta",
    "text_end",
    "thinking_start",
    "thinking_delta",
    "thinking_end",
    "toolcall_start",
    "toolcall_delta",
    "toolcall_end",
]


class AssistantMessageEvent(Wire, frozen=True, kw_only=True):
    """One step of a streamed answer. `toolcall_start` has the call's `id` and `toolName`.

    `text_start` has `commentary` if the block is known to be that.
    """

    type: UpdateType
    content_index: int
    delta: str | None = None
    id: str | None = None
    tool_name: str | None = None
    commentary: bool = False


class AgentStart(LoggedEvent, frozen=True, kw_only=True, tag="agent_start"):
    """The loop started."""


class AgentEnd(LoggedEvent, frozen=True, kw_only=True, tag="agent_end"):
    """The loop ended, having added these messages."""

    messages: list[Message]
    will_retry: bool


class AgentSettled(LoggedEvent, frozen=True, kw_only=True, tag="agent_settled"):
    """The run is over."""

    aborted: bool
    outcome: Outcome


class TurnStart(LoggedEvent, frozen=True, kw_only=True, tag="turn_start"):
    """A turn began: one model answer and its tool calls."""


class TurnEnd(LoggedEvent, frozen=True, kw_only=True, tag="turn_end"):
    """A turn ended."""

    message: AssistantMessage
    tool_results: list[ToolResultMessage]


class MessageStart(LoggedEvent, frozen=True, kw_only=True, tag="message_start"):
    """A message began."""

    message: Message


class MessageUpdate(LiveEvent, frozen=True, kw_only=True, tag="message_update"):
    """A delta of the answer whose `message_start` has the seq `after`. `index` counts from 0.

    Only the Python client fills in `message`, the answer so far.
    """

    assistant_message_event: AssistantMessageEvent
    index: int
    message: AssistantMessage | None = None


class MessageEnd(LoggedEvent, frozen=True, kw_only=True, tag="message_end"):
    """A message is final."""

    message: Message


class ToolExecutionStart(LoggedEvent, frozen=True, kw_only=True, tag="tool_execution_start"):
    """A tool call was taken up."""

    tool_call_id: str
    tool_name: str
    args: JsonObject
    parent_tool_call_id: str | None = None


class ToolExecutionUpdate(LiveEvent, frozen=True, kw_only=True, tag="tool_execution_update"):
    """A tool reported progress."""

    tool_call_id: str
    tool_name: str
    args: JsonObject
    partial_result: ToolResult
    parent_tool_call_id: str | None = None


class ToolExecutionEnd(LoggedEvent, frozen=True, kw_only=True, tag="tool_execution_end"):
    """A tool call has its result, and never runs again. `args` are those that it ran with, if not the model's."""

    tool_call_id: str
    tool_name: str
    result: ToolResult
    is_error: bool
    duration_ms: int | None = None
    parent_tool_call_id: str | None = None
    args: Annotated[JsonObject | None, since(1)] = None


class AutoRetryStart(LoggedEvent, frozen=True, kw_only=True, tag="auto_retry_start"):
    """A failed model call will be tried again after a delay."""

    attempt: int
    max_attempts: int
    delay_ms: int
    error_message: str


class AutoRetryEnd(LoggedEvent, frozen=True, kw_only=True, tag="auto_retry_end"):
    """The retries are over."""

    success: bool
    attempt: int
    final_error: str | None = None


class OutputRefused(LoggedEvent, frozen=True, kw_only=True, tag="output_refused"):
    """The answer's output, given by this call or else as text, is not valid. With `willRetry` the model is told why."""

    since_format: ClassVar[int] = 2

    error_message: str
    will_retry: bool
    tool_call_id: str | None = None


class RunResumed(LoggedEvent, frozen=True, kw_only=True, tag="run_resumed"):
    """Another worker took the run over."""


class RunSuspended(LoggedEvent, frozen=True, kw_only=True, tag="run_suspended"):
    """The caller that served this guest is gone. The run waits for `resume_pending` or `abort`."""

    agent: str


class RunRetried(LoggedEvent, frozen=True, kw_only=True, tag="run_retried"):
    """A new run takes up these inputs from where the failed one stopped."""

    since_format: ClassVar[int] = 2

    failed_run_id: str
    input_ids: list[str]
