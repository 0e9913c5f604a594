"""What commands answer, and what customers are shown of it."""

from typing import Any, Literal

from msgspec import field

from turnstream.protocol.events import (
    ApprovalRequested,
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
from turnstream.protocol.files import FileInfo
from turnstream.protocol.messages import AssistantMessage, Citation, Incomplete, Message, ThinkingLevel, Usage
from turnstream.protocol.views import (
    a_message,
    a_partial_answer,
    an_event,
    an_outcome,
    each,
    not_in_chat,
    only,
    shown,
    shown_by,
)
from turnstream.protocol.wire import JsonObject, Wire

Status = Literal["idle", "running", "retrying", "compacting", "awaiting_approval", "awaiting_guest"]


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


@shown("seq")
class Done(Wire, frozen=True, kw_only=True):
    """The command's effect is in the log, whose head was then `seq`."""

    seq: int


class Created(Wire, frozen=True, kw_only=True):
    session_id: str
    created: bool


@shown("inputId seq")
class Queued(Wire, frozen=True, kw_only=True):
    input_id: str
    seq: int


@shown("inputId seq disposition runId")
class Accepted(Wire, frozen=True, kw_only=True):
    """`seq` is that of the input's `input_accepted`; for `resume_pending`, the head before it."""

    input_id: str
    seq: int
    disposition: Literal["started", "queued"]
    run_id: str | None = None


@shown_by(lambda reply, view: only("inputId seq runId")(reply, view) | an_outcome(reply, view))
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
    agent: str | None = None
    agent_version: str | None = None
    duration_ms: int | None = None


@shown("pending")
class NothingPending(Wire, frozen=True, kw_only=True, omit_defaults=False):
    pending: bool = False


@shown("pending")
class Resumed(Accepted, frozen=True, kw_only=True):
    pending: bool


@shown("pending")
class ResumedAndFinished(Finished, frozen=True, kw_only=True):
    pending: bool


@shown("seq dueAt")
class Scheduled(Wire, frozen=True, kw_only=True):
    seq: int
    due_at: int


@shown("steering followUp")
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


@shown(
    "sessionId agent name seq status closed boundary runId steering followUp inputIds",
    log="hash usage key metadata tenant parent model thinkingLevel spawnedBy instructions",
    partial=a_partial_answer,
    pendingApprovals=each(an_event),
    waits=each(an_event),
    timers=not_in_chat(each(an_event)),
    withheld=not_in_chat(each(an_event)),
    failure=not_in_chat(an_event),
)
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
    memory: bool = False


class SessionPage(Wire, frozen=True, kw_only=True):
    sessions: list[SessionInfo]
    cursor: str | None = None


class AgentInfo(Wire, frozen=True, kw_only=True):
    """`models` are the names that its worker has configured. `online`: a worker of it answered just now.

    `tools_left_out` names the MCP tools which that worker does not offer, each with the reason.
    `digest` changes with the agent's definition, and tells nothing of it.
    `memory` is the metadata key that names a session's memory, or true if a function does.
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
    workspace: bool = False
    memory: str | bool | None = None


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
    max_bytes: int | None = None
    file_bytes: int = 0


@shown("seq next", messages=each(a_message))
class MessagePage(Wire, frozen=True, kw_only=True):
    """`seq` is the point that was read. If `next` is present, ask again with that `seq` and `after: next`."""

    messages: list[Message]
    seq: int
    next: int | None = None


@shown("head", events=each(an_event))
class EventPage(Wire, frozen=True, kw_only=True):
    """Events or their stubs, untyped so that fields and types of newer versions pass through.

    A page of some `types` has `next`, the last seq that was looked at, to send as `after`.
    """

    events: list[JsonObject]
    head: int
    next: int | None = None


@shown(log="commits total")
class CommitPage(Wire, frozen=True, kw_only=True):
    """Each commit's stored text. `total` is the number of commits in the log.

    `redactions` is how often it has been redacted. Pages that differ in that do not fit together.
    """

    commits: list[str]
    total: int
    redactions: int = 0


class RedactedSession(Wire, frozen=True, kw_only=True):
    """How many of a session's `events` and versions of `files` were changed. `seq` is that of its `redacted`."""

    session_id: str
    seq: int
    events: int
    files: int


class Redaction(Wire, frozen=True, kw_only=True):
    """The `sessions` that were changed, which are none if nothing was found.

    `kept` names the identifiers, such as `key`, that hold the text and cannot be changed.
    """

    sessions: list[RedactedSession]
    kept: list[str]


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


@shown(commands=each(only("name description")))
class CommandList(Wire, frozen=True, kw_only=True):
    commands: list[SlashCommandInfo]


@shown("output")
class CommandOutput(Wire, frozen=True, kw_only=True):
    output: Any


@shown(log="data size")
class BlobChunk(Wire, frozen=True, kw_only=True):
    """`size` is that of the whole blob."""

    data: bytes
    size: int


class Uploaded(Wire, frozen=True, kw_only=True):
    """`offset` is where the next chunk goes."""

    ref: str
    offset: int


@shown("seq hash size")
class Written(Wire, frozen=True, kw_only=True):
    """`hash` and `size` are those of what was stored, which lacks any known secret that the file had."""

    seq: int
    hash: str
    size: int


class PieceStored(Wire, frozen=True, kw_only=True):
    upload: str


@shown("data mimeType hash size seq")
class FileContent(Wire, frozen=True, kw_only=True):
    """`data` is the range that was asked for. `hash` and `size` are the whole file's, which the event `seq` wrote."""

    data: bytes
    mime_type: str
    hash: str
    size: int
    seq: int


@shown("seq cursor", files=each(only("path hash size mimeType seq")))
class FilePage(Wire, frozen=True, kw_only=True):
    """`seq` is the point that was read. If `cursor` is present, ask again with it and the same `prefix`."""

    files: list[FileInfo]
    seq: int
    cursor: str | None = None
