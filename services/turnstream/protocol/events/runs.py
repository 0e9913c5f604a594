"""The events of a run: its turns, messages, tool calls and retries. Those of a shell command come last."""

from typing import Annotated, ClassVar, Literal

from turnstream.protocol.events.base import LiveEvent, LoggedEvent, Outcome
from turnstream.protocol.formats import since
from turnstream.protocol.messages import AssistantMessage, BashExecutionMessage, Message, ToolResult, ToolResultMessage
from turnstream.protocol.views import (
    View,
    a_message,
    a_result,
    an_error,
    each,
    only,
    result_or_failure,
    shown,
    shown_by,
    shown_in_log,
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


@shown()
class AgentStart(LoggedEvent, frozen=True, kw_only=True, tag="agent_start"):
    """The loop started."""


@shown("willRetry", messages=each(a_message))
class AgentEnd(LoggedEvent, frozen=True, kw_only=True, tag="agent_end"):
    """The loop ended, having added these messages."""

    messages: list[Message]
    will_retry: bool


@shown("aborted outcome")
class AgentSettled(LoggedEvent, frozen=True, kw_only=True, tag="agent_settled"):
    """The run is over."""

    aborted: bool
    outcome: Outcome


@shown()
class TurnStart(LoggedEvent, frozen=True, kw_only=True, tag="turn_start"):
    """A turn began: one model answer and its tool calls."""


@shown(message=a_message, toolResults=each(a_message))
class TurnEnd(LoggedEvent, frozen=True, kw_only=True, tag="turn_end"):
    """A turn ended."""

    message: AssistantMessage
    tool_results: list[ToolResultMessage]


@shown(message=a_message)
class MessageStart(LoggedEvent, frozen=True, kw_only=True, tag="message_start"):
    """A message began."""

    message: Message


_CHAT_UPDATES = {"text_start", "text_delta", "text_end", "toolcall_start", "toolcall_end"}
_LOG_UPDATES = _CHAT_UPDATES | {"thinking_start", "thinking_delta", "thinking_end", "toolcall_delta"}


def _update(update: JsonObject, view: View) -> JsonObject | None:
    is_shown = update["type"] in (_CHAT_UPDATES if view.kind == "chat" else _LOG_UPDATES)
    return only("type contentIndex delta id toolName commentary")(update, view) if is_shown else None


@shown("index", assistantMessageEvent=_update)
class MessageUpdate(LiveEvent, frozen=True, kw_only=True, tag="message_update"):
    """A delta of the answer whose `message_start` has the seq `after`. `index` counts from 0.

    Only the Python client fills in `message`, the answer so far.
    """

    assistant_message_event: AssistantMessageEvent
    index: int
    message: AssistantMessage | None = None


@shown(message=a_message)
class MessageEnd(LoggedEvent, frozen=True, kw_only=True, tag="message_end"):
    """A message is final."""

    message: Message


@shown("toolCallId toolName parentToolCallId", log="args")
class ToolExecutionStart(LoggedEvent, frozen=True, kw_only=True, tag="tool_execution_start"):
    """A tool call was taken up."""

    tool_call_id: str
    tool_name: str
    args: JsonObject
    parent_tool_call_id: str | None = None


@shown_in_log("toolCallId toolName args parentToolCallId", partialResult=a_result)
class ToolExecutionUpdate(LiveEvent, frozen=True, kw_only=True, tag="tool_execution_update"):
    """A tool reported progress."""

    tool_call_id: str
    tool_name: str
    args: JsonObject
    partial_result: ToolResult
    parent_tool_call_id: str | None = None


def _tool_end(event: JsonObject, view: View) -> JsonObject:
    part = only("toolCallId toolName parentToolCallId isError", log="durationMs args")(event, view)
    return (
        part if view.kind == "chat" else part | {"result": result_or_failure(event["result"], event["isError"], view)}
    )


@shown_by(_tool_end)
class ToolExecutionEnd(LoggedEvent, frozen=True, kw_only=True, tag="tool_execution_end"):
    """A tool call has its result, and never runs again. `args` are those that it ran with, if not the model's."""

    tool_call_id: str
    tool_name: str
    result: ToolResult
    is_error: bool
    duration_ms: int | None = None
    parent_tool_call_id: str | None = None
    args: Annotated[JsonObject | None, since(1)] = None


@shown("attempt maxAttempts delayMs", errorMessage=an_error)
class AutoRetryStart(LoggedEvent, frozen=True, kw_only=True, tag="auto_retry_start"):
    """A failed model call will be tried again after a delay."""

    attempt: int
    max_attempts: int
    delay_ms: int
    error_message: str


@shown("success attempt", finalError=an_error)
class AutoRetryEnd(LoggedEvent, frozen=True, kw_only=True, tag="auto_retry_end"):
    """The retries are over."""

    success: bool
    attempt: int
    final_error: str | None = None


@shown_in_log("willRetry toolCallId", errorMessage=an_error)
class OutputRefused(LoggedEvent, frozen=True, kw_only=True, tag="output_refused"):
    """The answer's output, given by this call or else as text, is not valid. With `willRetry` the model is told why."""

    since_format: ClassVar[int] = 2

    error_message: str
    will_retry: bool
    tool_call_id: str | None = None


@shown_in_log()
class RunResumed(LoggedEvent, frozen=True, kw_only=True, tag="run_resumed"):
    """Another worker took the run over."""


@shown_in_log("agent")
class RunSuspended(LoggedEvent, frozen=True, kw_only=True, tag="run_suspended"):
    """The caller that served this guest is gone. The run waits for `resume_pending` or `abort`."""

    agent: str


@shown("failedRunId inputIds")
class RunRetried(LoggedEvent, frozen=True, kw_only=True, tag="run_retried"):
    """A new run takes up these inputs from where the failed one stopped."""

    since_format: ClassVar[int] = 2

    failed_run_id: str
    input_ids: list[str]


@shown_in_log("delta id")
class BashExecutionUpdate(LiveEvent, frozen=True, kw_only=True, tag="bash_execution_update"):
    """Output of a shell command. `id` is the caller's."""

    delta: str
    id: str | None = None


@shown_in_log("command id excludeFromContext")
class BashStarted(LoggedEvent, frozen=True, kw_only=True, tag="bash_started"):
    """A shell command was accepted."""

    command: str
    id: str | None = None
    exclude_from_context: bool = False


@shown_in_log("id", message=a_message)
class BashFinished(LoggedEvent, frozen=True, kw_only=True, tag="bash_finished"):
    """A shell command ended."""

    message: BashExecutionMessage
    id: str | None = None


@shown_in_log(message=a_message)
class MessageAdded(LoggedEvent, frozen=True, kw_only=True, tag="message_added"):
    """A shell command's output joined the conversation: at once, or when the run in progress ended."""

    message: BashExecutionMessage


AnyRunEvent = (
    AgentStart
    | AgentEnd
    | AgentSettled
    | TurnStart
    | TurnEnd
    | MessageStart
    | MessageEnd
    | ToolExecutionStart
    | ToolExecutionEnd
    | AutoRetryStart
    | AutoRetryEnd
    | OutputRefused
    | RunResumed
    | RunSuspended
    | RunRetried
    | BashStarted
    | BashFinished
    | MessageAdded
)
AnyLiveEvent = MessageUpdate | ToolExecutionUpdate | BashExecutionUpdate
