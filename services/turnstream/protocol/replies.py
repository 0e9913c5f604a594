"""What each command answers."""

from typing import Any, Literal

from msgspec import field

from turnstream.protocol.commands import Status
from turnstream.protocol.events import (
    ApprovalRequested,
    CompactionResult,
    ContextWithheld,
    FailureCode,
    InputFinished,
    Outcome,
    SessionPoint,
    SpawnedBy,
    TimerSet,
    WaitKind,
    WaitStarted,
)
from turnstream.protocol.messages import AssistantMessage, Citation, Incomplete, Message, ThinkingLevel, Usage
from turnstream.protocol.wire import JsonObject, Wire


def _always_written() -> list[Any]:
    """The default of a list that was added after format 1. Unlike `list`, it keeps an empty one on the wire."""
    return []


class ErrorDetail(Wire, frozen=True, kw_only=True):
    code: str
    message: str


class ErrorReply(Wire, frozen=True, kw_only=True):
    error: ErrorDetail


class Reference(Wire, frozen=True, kw_only=True):
    """Stands for a reply above the server's `max_payload`. `get_blob` fetches the reply."""

    ref: str
    size: int


class Done(Wire, frozen=True, kw_only=True):
    """The command's effect is in the log, whose head was then `seq`."""

    seq: int


class Created(Wire, frozen=True, kw_only=True):
    session_id: str
    created: bool


class Queued(Wire, frozen=True, kw_only=True):
    input_id: str
    seq: int


class Accepted(Wire, frozen=True, kw_only=True):
    """`seq` is that of the input's `input_accepted`; for `resume_pending`, the head before it."""

    input_id: str
    seq: int
    disposition: Literal["started", "queued"]
    run_id: str | None = None


class Finished(Wire, frozen=True, kw_only=True):
    """The fields of the input's `input_finished`. `deferred`: it still waits in its queue, for the next run."""

    input_id: str
    input_ids: list[str]
    seq: int
    outcome: Outcome | Literal["deferred"]
    usage: Usage
    run_id: str | None = None
    text: str | None = None
    error_message: str | None = None
    error_code: FailureCode | None = None
    key: str | None = None
    metadata: JsonObject | None = None
    tenant: str | None = None
    output: Any = None
    incomplete: Incomplete | None = None
    citations: list[Citation] | None = None


class NothingPending(Wire, frozen=True, kw_only=True, omit_defaults=False):
    pending: bool = False


class Resumed(Accepted, frozen=True, kw_only=True):
    pending: bool


class ResumedAndFinished(Finished, frozen=True, kw_only=True):
    pending: bool


class Scheduled(Wire, frozen=True, kw_only=True):
    seq: int
    due_at: int


class Cleared(Wire, frozen=True, kw_only=True):
    steering: list[str]
    follow_up: list[str]


class BashResult(Wire, frozen=True, kw_only=True):
    output: str
    cancelled: bool
    truncated: bool
    exit_code: int | None = None


class PartialAnswer(AssistantMessage, frozen=True, kw_only=True, tag="assistant"):
    """The answer being streamed. It holds the deltas before `nextIndex` of the message that began at `after`.

    If its last block is a tool call still being written, `openArguments` is the JSON text so far.
    """

    after: int
    next_index: int
    open_arguments: str | None = None


class SessionState(Wire, frozen=True, kw_only=True):
    """`model` is absent while the session follows its agent. `inputIds` are those of both queues, in order."""

    session_id: str
    agent: str
    seq: int
    hash: str
    status: Status
    closed: bool
    steering: list[str]
    follow_up: list[str]
    input_ids: list[str]
    pending_approvals: list[ApprovalRequested]
    usage: Usage
    boundary: bool
    run_id: str | None = None
    partial: PartialAnswer | None = None
    name: str | None = None
    key: str | None = None
    metadata: JsonObject | None = None
    tenant: str | None = None
    parent: SessionPoint | None = None
    model: str | None = None
    thinking_level: ThinkingLevel | None = None
    withheld: list[ContextWithheld] | None = None
    failure: InputFinished | None = None
    spawned_by: SpawnedBy | None = None
    waits: list[WaitStarted] = field(default_factory=_always_written)
    timers: list[TimerSet] = field(default_factory=_always_written)
    instructions: str | None = None


class SessionInfo(Wire, frozen=True, kw_only=True):
    """`unreadable` says why this version cannot read the session. Only its id and agent are then known."""

    session_id: str
    agent: str
    head: int
    status: Status
    closed: bool
    archived: bool
    created_at: int
    updated_at: int
    name: str | None = None
    key: str | None = None
    metadata: JsonObject | None = None
    tenant: str | None = None
    parent: SessionPoint | None = None
    spawned_by: SpawnedBy | None = None
    waiting_for: list[WaitKind] = field(default_factory=_always_written)
    last_outcome: Outcome | None = None
    next_timer_at: int | None = None
    unreadable: str | None = None


class SessionPage(Wire, frozen=True, kw_only=True):
    sessions: list[SessionInfo]
    cursor: str | None = None


class AgentInfo(Wire, frozen=True, kw_only=True):
    """`models` are the names that its worker has configured. `online`: a worker of it answered just now.

    `tools_left_out` names the MCP tools which that worker does not offer, each with the reason.
    `digest` changes with the agent's definition, and tells nothing of it.
    """

    name: str
    model: str
    models: list[str]
    thinking_level: ThinkingLevel
    tools: list[str]
    hooks: list[str]
    shell: bool
    online: bool
    description: str | None = None
    client_tools: bool = False
    tools_left_out: dict[str, str] | None = None
    digest: str | None = None


class AgentList(Wire, frozen=True, kw_only=True):
    agents: list[AgentInfo]


class TenantInfo(Wire, frozen=True, kw_only=True):
    """The limits in force, and what was spent in `month`, which is YYYY-MM in UTC."""

    tenant: str
    month: str
    cost: float
    usage: Usage
    max_runs: int | None = None
    monthly_cost: float | None = None


class MessagePage(Wire, frozen=True, kw_only=True):
    """`seq` is the point that was read. If `next` is present, ask again with that `seq` and `after: next`."""

    messages: list[Message]
    seq: int
    next: int | None = None


class EventPage(Wire, frozen=True, kw_only=True):
    """Events or their stubs, untyped so that fields and types of newer versions pass through.

    A page of some `types` has `next`, the last seq that was looked at, to send as `after`.
    """

    events: list[JsonObject]
    head: int
    next: int | None = None


class CommitPage(Wire, frozen=True, kw_only=True):
    """Each commit's stored text. `total` is the number of commits in the log."""

    commits: list[str]
    total: int


class RecordedRequest(Wire, frozen=True, kw_only=True):
    """The SHA-256 of `body`, in UTF-8, is the answer's `requestHash`."""

    body: str


class Republished(Wire, frozen=True, kw_only=True):
    """Events up to `seq` are on the feed again. Ask again from there until it is `head`."""

    seq: int
    head: int


class SlashCommandInfo(Wire, frozen=True, kw_only=True):
    name: str
    description: str


class CommandList(Wire, frozen=True, kw_only=True):
    commands: list[SlashCommandInfo]


class CommandOutput(Wire, frozen=True, kw_only=True):
    output: Any


class BlobChunk(Wire, frozen=True, kw_only=True):
    """`size` is that of the whole blob."""

    data: bytes
    size: int


class Uploaded(Wire, frozen=True, kw_only=True):
    """`offset` is where the next chunk goes."""

    ref: str
    offset: int


REPLIES: dict[str, tuple[type[Wire], ...]] = {
    "create": (Created,),
    "list": (SessionPage,),
    "agents": (AgentList,),
    "set_tenant": (TenantInfo,),
    "get_tenant": (TenantInfo,),
    "prompt": (Accepted, Finished),
    "steer": (Queued,),
    "follow_up": (Queued,),
    "clear_queue": (Cleared,),
    "edit_input": (Done,),
    "run_input": (Accepted, Finished),
    "abort": (Done,),
    "abort_retry": (Done,),
    "abort_bash": (Done,),
    "resume_pending": (NothingPending, Resumed, ResumedAndFinished),
    "compact": (Done, CompactionResult),
    "rewind": (Done,),
    "fork": (Created,),
    "bash": (Done, BashResult),
    "restore_withheld": (Done,),
    "set_session_name": (Done,),
    "set_thinking_level": (Done,),
    "set_model": (Done,),
    "set_instructions": (Done,),
    "set_metadata": (Done,),
    "set_agent": (Done,),
    "append_entry": (Done,),
    "approve": (Done,),
    "resolve": (Done,),
    "retry": (Accepted, Finished),
    "schedule": (Scheduled,),
    "unschedule": (Done,),
    "close": (Done,),
    "delete": (Done,),
    "get_state": (SessionState,),
    "get_messages": (MessagePage,),
    "get_events": (EventPage,),
    "get_commits": (CommitPage,),
    "get_request": (RecordedRequest,),
    "republish": (Republished,),
    "get_commands": (CommandList,),
    "execute_command": (CommandOutput,),
    "get_blob": (BlobChunk,),
    "put_blob": (Uploaded,),
}
"""The replies that each command can give. Where `wait` changes the reply, the last is the waited one."""
