"""Every event. The first 23 are the event protocol of the pi coding agent; the rest are turnstream's own."""

from typing import Annotated, Any, ClassVar, Literal, cast, get_args

import msgspec

from turnstream.protocol.formats import since
from turnstream.protocol.messages import (
    AssistantMessage,
    BashExecutionMessage,
    Message,
    ModelMessage,
    ThinkingLevel,
    ToolResult,
    ToolResultMessage,
    Usage,
    UserMessage,
)
from turnstream.protocol.tolerant import read, read_unknown
from turnstream.protocol.wire import JsonObject, Wire

Outcome = Literal["completed", "aborted", "failed", "cleared"]
FailureCode = Literal["model_error", "context_overflow", "turn_limit", "budget_exceeded", "blocked", "workers_lost"]
CompactionReason = Literal["manual", "threshold", "overflow"]
SummarySource = Literal["compaction", "branchSummary"]
WithheldKind = Literal["messages", "images", "thinking", "files"]
Queue = Literal["steer", "followUp"]
Decision = Literal["approved", "denied", "expired", "aborted"]
WaitKind = Literal["result", "client", "question", "agent"]
Unanswered = Literal["expired", "aborted"]
CancelReason = Literal["unscheduled", "input", "closed"]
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


class SessionPoint(Wire, frozen=True, kw_only=True):
    """An immutable prefix of a session's log."""

    session_id: str
    seq: int


class SpawnedBy(Wire, frozen=True, kw_only=True):
    """The call that made a sub-agent's session."""

    session_id: str
    tool_call_id: str


class AssistantMessageEvent(Wire, frozen=True, kw_only=True):
    """One step of a streamed answer. `toolcall_start` has the call's `id` and `toolName`."""

    type: UpdateType
    content_index: int
    delta: str | None = None
    id: str | None = None
    tool_name: str | None = None


class CompactionResult(Wire, frozen=True, kw_only=True):
    summary: str
    tokens_before: int
    first_kept_seq: int
    usage: Usage


class CustomEntry(Wire, frozen=True, kw_only=True, tag_field="type", tag="custom"):
    custom_type: str
    data: Any = None


class Event(Wire, frozen=True, kw_only=True, tag_field="type"):
    """What all events share. The defaults stand only until an event is stamped for its log."""

    session_id: str = ""
    time: int = 0
    run_id: str | None = None

    @property
    def type(self) -> str:
        return str(self.__struct_config__.tag)


class LoggedEvent(Event, frozen=True, kw_only=True):
    seq: int = 0

    @property
    def idempotency_key(self) -> str:
        """The same for each copy of this event. After a restore a seq can come again, but not with the same time."""
        return f"{self.session_id}:{self.seq}:{self.time}"


class LiveEvent(Event, frozen=True, kw_only=True):
    after: int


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


class QueueUpdate(LoggedEvent, frozen=True, kw_only=True, tag="queue_update"):
    """Both queues, complete, and their inputs' ids in that order."""

    steering: list[str]
    follow_up: list[str]
    input_ids: list[str]


class CompactionStart(LoggedEvent, frozen=True, kw_only=True, tag="compaction_start"):
    """The session went to the compaction service."""

    reason: CompactionReason


class CompactionEnd(LoggedEvent, frozen=True, kw_only=True, tag="compaction_end"):
    """A compaction ended. With `willRetry`, the interrupted turn is tried again."""

    reason: CompactionReason
    aborted: bool
    will_retry: bool
    result: CompactionResult | None = None
    error_message: str | None = None


class EntryAppended(LoggedEvent, frozen=True, kw_only=True, tag="entry_appended"):
    """An extension's own record, which the model never sees."""

    entry: CustomEntry


class SessionInfoChanged(LoggedEvent, frozen=True, kw_only=True, tag="session_info_changed"):
    """The name was set, or, if absent, cleared."""

    name: str | None = None


class ThinkingLevelChanged(LoggedEvent, frozen=True, kw_only=True, tag="thinking_level_changed"):
    """The session's thinking level changed."""

    level: ThinkingLevel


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


class SummarizationRetryScheduled(LoggedEvent, frozen=True, kw_only=True, tag="summarization_retry_scheduled"):
    """A failed summary will be tried again after a delay."""

    attempt: int
    max_attempts: int
    delay_ms: int
    error_message: str


class SummarizationRetryAttemptStart(LoggedEvent, frozen=True, kw_only=True, tag="summarization_retry_attempt_start"):
    """A summary's retry began."""

    source: SummarySource
    reason: CompactionReason | None = None


class SummarizationRetryFinished(LoggedEvent, frozen=True, kw_only=True, tag="summarization_retry_finished"):
    """A summary's retries are over, whatever their outcome."""


class BashExecutionUpdate(LiveEvent, frozen=True, kw_only=True, tag="bash_execution_update"):
    """Output of a shell command. `id` is the caller's."""

    delta: str
    id: str | None = None


class InputAccepted(LoggedEvent, frozen=True, kw_only=True, tag="input_accepted"):
    """An input is in the log. Without `queue` it is the prompt of a new run."""

    message: UserMessage
    queue: Queue | None = None
    output_schema: Annotated[JsonObject | None, since(2)] = None
    instructions: Annotated[str | None, since(2)] = None


class InputEdited(LoggedEvent, frozen=True, kw_only=True, tag="input_edited"):
    """A queued input is now this message, which has the same `inputId`. `actor` is who changed it."""

    since_format: ClassVar[int] = 2

    message: UserMessage
    actor: str | None = None


class InputFinished(LoggedEvent, frozen=True, kw_only=True, tag="input_finished"):
    """The final answer to these inputs, or why there is none. `key`, `metadata` and `tenant` are the session's."""

    input_ids: list[str]
    outcome: Outcome
    usage: Usage
    text: str | None = None
    error_message: str | None = None
    error_code: FailureCode | None = None
    key: str | None = None
    metadata: JsonObject | None = None
    tenant: Annotated[str | None, since(1)] = None
    output: Annotated[Any, since(2)] = None


class OutputRefused(LoggedEvent, frozen=True, kw_only=True, tag="output_refused"):
    """The answer's output, given by this call or else as text, is not valid. With `willRetry` the model is told why."""

    since_format: ClassVar[int] = 2

    error_message: str
    will_retry: bool
    tool_call_id: str | None = None


class SessionCreated(LoggedEvent, frozen=True, kw_only=True, tag="session_created"):
    """The first event of every log."""

    agent: str
    name: str | None = None
    key: str | None = None
    metadata: JsonObject | None = None
    spawned_by: Annotated[SpawnedBy | None, since(2)] = None
    tenant: Annotated[str | None, since(2)] = None
    instructions: Annotated[str | None, since(2)] = None


class SessionClosed(LoggedEvent, frozen=True, kw_only=True, tag="session_closed"):
    """The session takes no more runs."""


class SessionForked(LoggedEvent, frozen=True, kw_only=True, tag="session_forked"):
    """The first event of a fork's own. Those before it are the parent's, unchanged."""

    parent: SessionPoint


class SessionImported(LoggedEvent, frozen=True, kw_only=True, tag="session_imported"):
    """The events before this one came from an exported file."""

    source: SessionPoint


class SessionRewound(LoggedEvent, frozen=True, kw_only=True, tag="session_rewound"):
    """The conversation went back to what it was at `toSeq`."""

    to_seq: int
    summary: str | None = None
    usage: Usage | None = None


class MessageImported(LoggedEvent, frozen=True, kw_only=True, tag="message_imported"):
    """A message of the history that the session was created with."""

    since_format: ClassVar[int] = 2

    message: ModelMessage


class RewindStarted(LoggedEvent, frozen=True, kw_only=True, tag="rewind_started"):
    """A rewind waits for the summary of the branch that it leaves."""

    to_seq: int


class RewindFailed(LoggedEvent, frozen=True, kw_only=True, tag="rewind_failed"):
    """A rewind's summary failed or was aborted, so the conversation stays as it is."""

    to_seq: int
    aborted: bool
    error_message: str


class SessionDeleted(LoggedEvent, frozen=True, kw_only=True, tag="session_deleted"):
    """All that remains of a session: its last seq and hash before this event."""

    head: int
    hash: str


class ModelChanged(LoggedEvent, frozen=True, kw_only=True, tag="model_changed"):
    """The session's model was set, or, if absent, went back to the agent's."""

    model: str | None = None


class InstructionsChanged(LoggedEvent, frozen=True, kw_only=True, tag="instructions_changed"):
    """The session's own instructions were set, or, if absent, cleared."""

    since_format: ClassVar[int] = 2

    instructions: str | None = None


class MetadataChanged(LoggedEvent, frozen=True, kw_only=True, tag="metadata_changed"):
    """The session's metadata, whole, as it is from here on."""

    since_format: ClassVar[int] = 2

    metadata: JsonObject


class AgentChanged(LoggedEvent, frozen=True, kw_only=True, tag="agent_changed"):
    """The session belongs to this agent from here on."""

    since_format: ClassVar[int] = 2

    agent: str


class ContextWithheld(LoggedEvent, frozen=True, kw_only=True, tag="context_withheld"):
    """This model refuses the messages with these seqs, or this part of them, and is no longer sent them."""

    since_format: ClassVar[int] = 2  # An older worker would send them again, and then cut the history by guesswork.

    seqs: list[int]
    what: WithheldKind
    error_message: str
    api: str
    model: str


class WithheldRestored(LoggedEvent, frozen=True, kw_only=True, tag="withheld_restored"):
    """Every model is again sent all that was withheld from it."""

    since_format: ClassVar[int] = 2


class RunResumed(LoggedEvent, frozen=True, kw_only=True, tag="run_resumed"):
    """Another worker took the run over."""


class RunSuspended(LoggedEvent, frozen=True, kw_only=True, tag="run_suspended"):
    """The caller that served this guest is gone. The run waits for `resume_pending` or `abort`."""

    agent: str


class ApprovalRequested(LoggedEvent, frozen=True, kw_only=True, tag="approval_requested"):
    """A tool call waits for `approve`. With `childId` the call is that sub-agent's, under this `toolCallId`."""

    approval_id: str
    tool_call_id: str
    tool_name: str
    args: JsonObject
    reason: str | None = None
    expires_at: int | None = None
    child_id: Annotated[str | None, since(2)] = None


class ApprovalResolved(LoggedEvent, frozen=True, kw_only=True, tag="approval_resolved"):
    """An approval was answered, expired, or ended with its run. `args` are the approver's, if they differ."""

    approval_id: str
    decision: Decision
    actor: str | None = None
    reason: str | None = None
    args: Annotated[JsonObject | None, since(2)] = None
    child_id: Annotated[str | None, since(2)] = None


class WaitStarted(LoggedEvent, frozen=True, kw_only=True, tag="wait_started"):
    """A tool call stays open until something outside ends it. `childId` is the sub-agent that works, or that asks."""

    since_format: ClassVar[int] = 2

    wait_id: str
    kind: WaitKind
    tool_call_id: str
    tool_name: str
    args: JsonObject
    data: Any = None
    expires_at: int | None = None
    child_id: str | None = None


class WaitEnded(LoggedEvent, frozen=True, kw_only=True, tag="wait_ended"):
    """A wait is over, and its call's result follows. With `childId` it was that sub-agent's question."""

    since_format: ClassVar[int] = 2

    wait_id: str
    reason: Literal["resolved", "expired", "aborted"]
    actor: str | None = None
    child_id: str | None = None


class TimerSet(LoggedEvent, frozen=True, kw_only=True, tag="timer_set"):
    """A timer will fire at `dueAt`. One with `cron` is set again each time it fires."""

    since_format: ClassVar[int] = 2

    timer_id: str
    due_at: int
    message: str
    cron: str | None = None
    timezone: str | None = None
    cancel_on_input: bool = False
    actor: str | None = None
    metadata: JsonObject | None = None


class TimerFired(LoggedEvent, frozen=True, kw_only=True, tag="timer_fired"):
    """A timer's message is the input that is accepted next."""

    since_format: ClassVar[int] = 2

    timer_id: str
    input_id: str


class TimerCancelled(LoggedEvent, frozen=True, kw_only=True, tag="timer_cancelled"):
    """A timer will not fire."""

    since_format: ClassVar[int] = 2

    timer_id: str
    reason: CancelReason


class RunRetried(LoggedEvent, frozen=True, kw_only=True, tag="run_retried"):
    """A new run takes up these inputs from where the failed one stopped."""

    since_format: ClassVar[int] = 2

    failed_run_id: str
    input_ids: list[str]


class BashStarted(LoggedEvent, frozen=True, kw_only=True, tag="bash_started"):
    """A shell command was accepted."""

    command: str
    id: str | None = None
    exclude_from_context: bool = False


class BashFinished(LoggedEvent, frozen=True, kw_only=True, tag="bash_finished"):
    """A shell command ended."""

    message: BashExecutionMessage
    id: str | None = None


class MessageAdded(LoggedEvent, frozen=True, kw_only=True, tag="message_added"):
    """A shell command's output joined the conversation: at once, or when the run in progress ended."""

    message: BashExecutionMessage


class UnknownEvent(LoggedEvent, frozen=True, kw_only=True):
    """A logged event that is newer than this client. `type` and `raw` are as they came."""


class UnknownLiveEvent(LiveEvent, frozen=True, kw_only=True):
    """A live event that is newer than this client. `type` and `raw` are as they came."""


# The unknown events are left out of these unions, so that a program that tells the known ones apart keeps its types.
AnyLoggedEvent = (
    AgentStart
    | AgentEnd
    | AgentSettled
    | TurnStart
    | TurnEnd
    | MessageStart
    | MessageEnd
    | ToolExecutionStart
    | ToolExecutionEnd
    | QueueUpdate
    | CompactionStart
    | CompactionEnd
    | EntryAppended
    | SessionInfoChanged
    | ThinkingLevelChanged
    | AutoRetryStart
    | AutoRetryEnd
    | SummarizationRetryScheduled
    | SummarizationRetryAttemptStart
    | SummarizationRetryFinished
    | InputAccepted
    | InputEdited
    | InputFinished
    | OutputRefused
    | SessionCreated
    | SessionClosed
    | SessionForked
    | SessionImported
    | SessionRewound
    | MessageImported
    | RewindStarted
    | RewindFailed
    | SessionDeleted
    | ModelChanged
    | InstructionsChanged
    | MetadataChanged
    | AgentChanged
    | ContextWithheld
    | WithheldRestored
    | RunResumed
    | RunSuspended
    | ApprovalRequested
    | ApprovalResolved
    | WaitStarted
    | WaitEnded
    | TimerSet
    | TimerFired
    | TimerCancelled
    | RunRetried
    | BashStarted
    | BashFinished
    | MessageAdded
)
AnyLiveEvent = MessageUpdate | ToolExecutionUpdate | BashExecutionUpdate
AnyEvent = AnyLoggedEvent | AnyLiveEvent

EVENT_TYPES: dict[str, type[AnyEvent]] = {kind.__struct_config__.tag: kind for kind in get_args(AnyEvent)}


class EventStub(Wire, frozen=True, kw_only=True):
    """Stands for a logged event above the server's `max_payload`. `get_blob` fetches the event."""

    type: str
    session_id: str
    seq: int
    time: int
    ref: str
    size: int


def typed_event(fields: JsonObject) -> AnyEvent:
    """The event that a JSON object holds. It is an unknown one if this version lacks its type, or cannot read it."""
    if kind := EVENT_TYPES.get(fields["type"]):
        try:
            return read(fields, kind)
        except msgspec.ValidationError:
            pass
    return cast(AnyEvent, read_unknown(fields, UnknownEvent if "seq" in fields else UnknownLiveEvent))
