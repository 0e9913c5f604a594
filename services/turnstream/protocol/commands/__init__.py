"""The body of each command. `replies` has what they answer."""

from datetime import datetime
from typing import Annotated, Any, Literal, TypedDict

from msgspec import UNSET, Meta, UnsetType, field

from turnstream.protocol.events import Queue, WaitKind
from turnstream.protocol.limits import MAX_DELAY_S, MAX_PAGE
from turnstream.protocol.messages import File, ImageContent, TextContent, ThinkingLevel
from turnstream.protocol.wire import JsonObject, Wire

Seq = Annotated[int, Meta(ge=0, le=2**53)]
PageSize = Annotated[int, Meta(ge=1)]
Label = Annotated[str, Meta(min_length=1)]
Token = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]{1,64}$(?!\n)")]
AbortQueue = Literal["keep", "clear", "continue"]
MessagesFormat = Literal["openai", "anthropic"]
Status = Literal["idle", "running", "retrying", "compacting", "awaiting_approval", "awaiting_guest"]
RunOutcome = Literal["completed", "aborted", "failed"]
WaitedFor = Literal["approval", WaitKind]
Order = Literal["created", "updated"]
Time = Seq | Annotated[datetime, Meta(tz=True)]


class Command(Wire, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class Write(Command, frozen=True, kw_only=True):
    request_id: Label | None = None
    expected_seq: Seq | None = None


class Waitable(Write, frozen=True, kw_only=True):
    wait: bool = False


class GuestRef(Command, frozen=True, kw_only=True):
    """A guest that the caller serves itself, on the session's guest subject with this token."""

    name: Token
    token: Token


class Image(ImageContent, frozen=True, kw_only=True, tag="image", forbid_unknown_fields=True):
    """An image in a command, with `data` in base64."""


class ClientTool(Command, frozen=True, kw_only=True):
    """A tool that the caller offers for one run, and whose calls it answers with `resolve`."""

    name: Token
    description: str = ""
    schema: JsonObject = field(default_factory=dict)


class Create(Write, frozen=True, kw_only=True):
    """Create a session, or find the one that has this `key` within its `tenant`."""

    agent: str = "default"
    name: str | None = None
    metadata: JsonObject | None = None
    key: Label | None = None
    tenant: Label | None = None
    instructions: str | None = None
    messages: list[Any] | None = None
    messages_format: MessagesFormat | None = None


class ListSessions(Command, frozen=True, kw_only=True):
    """A page of sessions, newest first. A page may be short or empty and still have a `cursor`."""

    agent: Token | None = None
    key: Label | None = None
    tenant: Label | None = None
    parent: Token | None = None
    status: Status | None = None
    closed: bool | None = None
    archived: bool | None = None
    metadata: JsonObject | None = None
    last_outcome: RunOutcome | None = None
    waiting: bool | WaitedFor | None = None
    spawned_by: Token | None = None
    updated_after: Time | None = None
    search: str | None = None
    order: Order | None = None
    cursor: str | None = None
    limit: PageSize = 50


class ListAgents(Command, frozen=True, kw_only=True):
    """The hosted agents."""


class SetTenant(Write, frozen=True, kw_only=True):
    """Change a tenant's limits. One that is left out stays as it is, and `null` goes back to the default."""

    tenant: Label
    max_runs: Annotated[int, Meta(ge=1, le=2**53)] | UnsetType | None = UNSET
    monthly_cost: Annotated[float, Meta(ge=0)] | UnsetType | None = UNSET


class GetTenant(Command, frozen=True, kw_only=True):
    """A tenant's limits, and what it has spent in a month, by default this one."""

    tenant: Label
    month: Annotated[str, Meta(pattern=r"^[0-9]{4}-(0[1-9]|1[0-2])$(?!\n)")] | None = None


class Prompt(Waitable, frozen=True, kw_only=True):
    """Start a run. With `streamingBehavior`, queue the message instead if a run is in progress."""

    message: str
    images: list[Image] | None = None
    actor: Label | None = None
    metadata: JsonObject | None = None
    streaming_behavior: Queue | None = None
    agent: str | None = None
    guest: GuestRef | None = None
    model: Label | None = None
    thinking_level: ThinkingLevel | None = None
    tools: list[ClientTool] | None = None
    output_schema: JsonObject | None = None
    files: list[File] | None = None
    instructions: str | None = None


class _Enqueue(Write, frozen=True, kw_only=True):
    message: str
    images: list[Image] | None = None
    actor: Label | None = None
    metadata: JsonObject | None = None
    files: list[File] | None = None


class Steer(_Enqueue, frozen=True, kw_only=True):
    """Queue a message for the next model call."""


class FollowUp(_Enqueue, frozen=True, kw_only=True):
    """Queue a message for when the agent would otherwise stop."""


class ClearQueue(Write, frozen=True, kw_only=True):
    """Empty both queues, or drop only these inputs from them."""

    input_ids: list[str] | None = None


class EditInput(Write, frozen=True, kw_only=True):
    """Replace the text of a queued input. It keeps its id, its place and all else that it holds."""

    input_id: str
    message: str
    actor: Label | None = None


class RunInput(Waitable, frozen=True, kw_only=True):
    """Start a run whose prompt is an input that was left in a queue."""

    input_id: str


class Abort(Waitable, frozen=True, kw_only=True):
    """Stop the run, compaction or rewind in progress."""

    run_id: str | None = None
    queue: AbortQueue = "keep"


class AbortRetry(Write, frozen=True, kw_only=True):
    """Give up a retry that is waiting."""


class AbortBash(Write, frozen=True, kw_only=True):
    """Kill the shell command in progress."""


class ResumePending(Waitable, frozen=True, kw_only=True):
    """Continue the incomplete run, if there is one."""

    agent: str | None = None
    guest: GuestRef | None = None
    model: Label | None = None
    thinking_level: ThinkingLevel | None = None


class Compact(Waitable, frozen=True, kw_only=True):
    """Replace the older part of what the model sees with a summary."""

    custom_instructions: str | None = None


class Rewind(Waitable, frozen=True, kw_only=True):
    """Take the conversation back to a boundary."""

    seq: Seq
    summarize: bool = False


class RestoreWithheld(Write, frozen=True, kw_only=True):
    """Send again whatever was withheld from a model because its provider refused it."""


class Fork(Write, frozen=True, kw_only=True):
    """Make an independent session from a boundary."""

    seq: Seq | None = None


class Bash(Waitable, frozen=True, kw_only=True):
    """Run a shell command on the agent's worker."""

    command: Label
    id: str | None = None
    exclude_from_context: bool = False


class SetSessionName(Write, frozen=True, kw_only=True):
    """Set the name. Empty clears it."""

    name: str


class SetThinkingLevel(Write, frozen=True, kw_only=True):
    """Set the thinking level of the session's later model calls."""

    level: ThinkingLevel


class SetModel(Write, frozen=True, kw_only=True):
    """Set the model of the session's later model calls. Empty goes back to the agent's."""

    model: str


class SetInstructions(Write, frozen=True, kw_only=True):
    """Set the text that follows the agent's own instructions in this session. Empty clears it."""

    instructions: str


class SetMetadata(Write, frozen=True, kw_only=True):
    """Merge these keys into the session's metadata. `null` removes a key."""

    metadata: JsonObject


class SetAgent(Write, frozen=True, kw_only=True):
    """Move an idle session to another hosted agent."""

    agent: str


class AppendEntry(Write, frozen=True, kw_only=True):
    """Log a record of your own."""

    custom_type: Label
    data: Any = None


class Approve(Write, frozen=True, kw_only=True):
    """Answer an approval. `args` replace the call's own."""

    approval_id: str
    allow: bool
    actor: Label | None = None
    reason: str | None = None
    args: JsonObject | None = None


class Resolve(Write, frozen=True, kw_only=True):
    """Give a waiting call its result."""

    wait_id: str
    content: str | list[TextContent | Image]
    details: Any = None
    is_error: bool = False
    actor: Label | None = None


class Retry(Waitable, frozen=True, kw_only=True):
    """Go on with the last run, if it failed, from where it stopped."""


class Schedule(Write, frozen=True, kw_only=True):
    """Set a timer, or replace the one with this id. Give one of `at` (Unix ms, or RFC 3339), `afterS` and `cron`."""

    timer_id: Label
    message: str
    at: Time | None = None
    after_s: Annotated[float, Meta(ge=0, le=MAX_DELAY_S)] | None = None
    cron: str | None = None
    timezone: Label | None = None
    cancel_on_input: bool = False
    actor: Label | None = None
    metadata: JsonObject | None = None


class TimerOptions(TypedDict, total=False):
    """The fields of `Schedule`, as keywords in Python."""

    at: int | datetime | None
    after_s: float | None
    cron: str | None
    timezone: str | None
    cancel_on_input: bool
    actor: str | None
    metadata: JsonObject | None


class Unschedule(Write, frozen=True, kw_only=True):
    """Cancel a timer, if it is still set."""

    timer_id: Label


class Close(Waitable, frozen=True, kw_only=True):
    """Abort what is in progress, and refuse new runs."""


class Delete(Waitable, frozen=True, kw_only=True):
    """Erase the session, and its events on the feed."""

    include_forks: bool = False


class GetState(Command, frozen=True, kw_only=True):
    """The session's state at its head, or at `seq`."""

    seq: Seq | None = None


class GetMessages(Command, frozen=True, kw_only=True):
    """A page of the conversation as it was at `seq`, from the first message past `after`."""

    seq: Seq | None = None
    after: Seq = 0
    limit: PageSize = MAX_PAGE


class GetEvents(Command, frozen=True, kw_only=True):
    """A page of the logged events past `after`. With `types`, it may be short or empty, and has a `next`."""

    after: Seq = 0
    limit: PageSize = MAX_PAGE
    types: list[str] | None = None


class GetCommits(Command, frozen=True, kw_only=True):
    """A page of the commits past number `after`, exactly as stored."""

    after: Seq = 0
    limit: PageSize = MAX_PAGE


class GetRequest(Command, frozen=True, kw_only=True):
    """The exact text that the model was sent for the answer whose `message_end` has this `seq`."""

    seq: Seq


class Republish(Command, frozen=True, kw_only=True):
    """Put a page of the events past `after` on the feed again."""

    after: Seq = 0


class GetCommands(Command, frozen=True, kw_only=True):
    """The slash commands of the session's agent."""


class ExecuteCommand(Command, frozen=True, kw_only=True):
    """Run a slash command, with no model call and no log entry."""

    name: Label
    args: str = ""


class GetBlob(Command, frozen=True, kw_only=True):
    """A chunk of what a `ref` stands for."""

    ref: Token
    offset: Seq = 0


class PutBlob(Command, frozen=True, kw_only=True):
    """Upload a chunk of a large request; later chunks give the first reply's `ref`. Then send `{"ref": …}`."""

    data: bytes
    ref: Token | None = None
    offset: Seq = 0


NEW_SESSION = "_new"
"""Stands for a session's id in `put_blob`, to upload a large `create`."""

ROOT_COMMANDS: dict[str, type[Command]] = {
    "create": Create,
    "list": ListSessions,
    "agents": ListAgents,
    "set_tenant": SetTenant,
    "get_tenant": GetTenant,
}

SESSION_COMMANDS: dict[str, type[Command]] = {
    "prompt": Prompt,
    "steer": Steer,
    "follow_up": FollowUp,
    "clear_queue": ClearQueue,
    "edit_input": EditInput,
    "run_input": RunInput,
    "abort": Abort,
    "abort_retry": AbortRetry,
    "abort_bash": AbortBash,
    "resume_pending": ResumePending,
    "compact": Compact,
    "rewind": Rewind,
    "fork": Fork,
    "bash": Bash,
    "restore_withheld": RestoreWithheld,
    "set_session_name": SetSessionName,
    "set_thinking_level": SetThinkingLevel,
    "set_model": SetModel,
    "set_instructions": SetInstructions,
    "set_metadata": SetMetadata,
    "set_agent": SetAgent,
    "append_entry": AppendEntry,
    "approve": Approve,
    "resolve": Resolve,
    "retry": Retry,
    "schedule": Schedule,
    "unschedule": Unschedule,
    "close": Close,
    "delete": Delete,
    "get_state": GetState,
    "get_messages": GetMessages,
    "get_events": GetEvents,
    "get_commits": GetCommits,
    "get_request": GetRequest,
    "republish": Republish,
    "get_commands": GetCommands,
    "execute_command": ExecuteCommand,
    "get_blob": GetBlob,
    "put_blob": PutBlob,
}

READ_ONLY_COMMANDS = frozenset(
    {
        "list",
        "agents",
        "get_tenant",
        "get_state",
        "get_messages",
        "get_events",
        "get_commits",
        "get_commands",
        "get_blob",
    }
)
