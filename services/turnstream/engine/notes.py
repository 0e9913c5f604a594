"""Private records. They are folded like events, but have no `seq` and reach no subscriber."""

from typing import Annotated, Any, ClassVar, Literal, get_args

from turnstream.engine.file_map import Content, FileChange
from turnstream.engine.state import (
    Child,
    Effect,
    Entry,
    Hook,
    Lane,
    Meaning,
    MemoryChange,
    MemoryLook,
    Permit,
    PermitStatus,
    RequestPart,
    Resolution,
    Task,
    ValueForm,
)
from turnstream.protocol.commands import AbortQueue, ClientTool, GuestRef
from turnstream.protocol.events import AnyLoggedEvent
from turnstream.protocol.formats import since
from turnstream.protocol.messages import ThinkingLevel, Usage, UserMessage
from turnstream.protocol.wire import JsonObject, Wire

ReleaseReason = Literal["done", "handover", "lost"]


class Note(Wire, frozen=True, kw_only=True, tag_field="type"):
    pass


class Claimed(Note, frozen=True, kw_only=True, tag="_claimed"):
    """From here on, only this holder may do the lane's work."""

    holder: str
    lane: Lane = "turn"


class Released(Note, frozen=True, kw_only=True, tag="_released"):
    lane: Lane = "turn"
    reason: ReleaseReason = "done"


class Confirmed(Note, frozen=True, kw_only=True, tag="_confirmed"):
    """Changes nothing. That the write is accepted tells a worker that it still has its claim."""

    since_format: ClassVar[int] = 1


class Answered(Note, frozen=True, kw_only=True, tag="_answered"):
    """This commit answers a `requestId`."""

    request_id: str
    digest: str
    reply: JsonObject


class RunOpened(Note, frozen=True, kw_only=True, tag="_run"):
    id: str
    traceparent: str | None = None


class RunDirected(Note, frozen=True, kw_only=True, tag="_directed"):
    """Who answers the run, and how. What is absent stays as it was."""

    agent: str | None = None
    guest: GuestRef | None = None
    model: str | None = None
    thinking_level: ThinkingLevel | None = None


class AbortRequested(Note, frozen=True, kw_only=True, tag="_abort"):
    queue: AbortQueue


class ShellAbortRequested(Note, frozen=True, kw_only=True, tag="_abort_shell"):
    pass


class CloseRequested(Note, frozen=True, kw_only=True, tag="_close"):
    pass


class Screened(Note, frozen=True, kw_only=True, tag="_screened"):
    """An input as the `user_prompt_submit` hooks left it."""

    message: UserMessage


class HistoryScreened(Note, frozen=True, kw_only=True, tag="_history_screened"):
    """`user_prompt_submit` has seen the imported messages up to `until`, and made `changed` of some of them."""

    since_format: ClassVar[int] = 1

    until: int
    changed: Annotated[tuple[Entry, ...], since(3)] = ()


class InputPromoted(Note, frozen=True, kw_only=True, tag="_promoted"):
    """This queued input is the prompt of the run that has just opened."""

    since_format: ClassVar[int] = 2

    input_id: str


class RefusedDropped(Note, frozen=True, kw_only=True, tag="_refused_dropped"):
    """These messages leave the context: inputs that a cap or a budget refused, and the refusals.

    A process that overlooks this only sends the model those inputs too.
    """

    since_format: ClassVar[int] = 1

    seqs: list[int]


class CallBegun(Note, frozen=True, kw_only=True, tag="_begun"):
    """An at-most-once call is about to have its effect."""

    tool_call_id: str


class DurableBegun(Note, frozen=True, kw_only=True, tag="_durable"):
    """A durable tool is about to make its first call. It runs with `args`, if they are not those that the log shows."""

    since_format: ClassVar[int] = 3

    tool_call_id: str
    args: JsonObject | None = None


class Parked(Note, frozen=True, kw_only=True, tag="_parked"):
    """All of a durable tool's open calls wait, so it has been stopped until one of them goes on."""

    since_format: ClassVar[int] = 3

    tool_call_id: str


class ValueGiven(Note, frozen=True, kw_only=True, tag="_value"):
    """Where the result of this nested call has its value, for a script."""

    since_format: ClassVar[int] = 3

    tool_call_id: str
    form: ValueForm


class EntryCounted(Note, frozen=True, kw_only=True, tag="_entry"):
    """The entry before this is the call's, so the call does not append it again if it runs again."""

    tool_call_id: str


class Guarded(Note, frozen=True, kw_only=True, tag="_guarded"):
    """The session has met an agent with `before_log` or `post_answer`. A process that knows neither must leave it."""

    since_format: ClassVar[int] = 3


class HookDue(Note, frozen=True, kw_only=True, tag="_hook_due"):
    hook: Hook
    agent: str


class HookFired(Note, frozen=True, kw_only=True, tag="_hook_fired"):
    """Written before the hook runs, so that it runs at most once."""

    hook: Hook
    run_id: str | None = None


class CompactionInstructed(Note, frozen=True, kw_only=True, tag="_instructions"):
    text: str


class ContextRestored(Note, frozen=True, kw_only=True, tag="_restored"):
    """The context at a rewind's target, where a compaction or an earlier rewind has since replaced it."""

    entries: list[Entry]


class FixedPartMeasured(Note, frozen=True, kw_only=True, tag="_fixed"):
    """The estimate for the instructions and tools. It is logged for the compaction service, which cannot see them."""

    since_format: ClassVar[int] = 1

    tokens: int


class Spent(Note, frozen=True, kw_only=True, tag="_spent"):
    """The usage of calls that no message holds: trials, a model that failed before its fallback, an unused summary."""

    usage: Usage


class ToolsOffered(Note, frozen=True, kw_only=True, tag="_tools"):
    """The caller's own tools, for this run."""

    since_format: ClassVar[int] = 2

    tools: list[ClientTool]


class ToolsFound(Note, frozen=True, kw_only=True, tag="_found"):
    """The call that has just ended found these on-demand tools. A process that overlooks this offers every tool."""

    since_format: ClassVar[int] = 1

    names: tuple[str, ...]


class ResultHooked(Note, frozen=True, kw_only=True, tag="_hooked"):
    """The result that this call waits for must go through the hooks, and so needs a worker."""

    since_format: ClassVar[int] = 2

    tool_call_id: str


class Resolved(Note, frozen=True, kw_only=True, tag="_resolved"):
    """A result that the call cannot end with yet: its wait has not begun, or the hooks have not seen it."""

    since_format: ClassVar[int] = 2

    tool_call_id: str
    resolution: Resolution


class DenialHeld(Note, frozen=True, kw_only=True, tag="_denial"):
    """The call was denied, and ends once `user_prompt_submit` has seen the reason."""

    since_format: ClassVar[int] = 3

    tool_call_id: str
    resolution: Resolution


class ApprovalBound(Note, frozen=True, kw_only=True, tag="_bound"):
    """The approval that was just asked for holds only while the call's tool has this meaning."""

    since_format: ClassVar[int] = 1

    tool_call_id: str
    meaning: Meaning


class ApprovalWithdrawn(Note, frozen=True, kw_only=True, tag="_unapproved"):
    """The arguments that were approved have been redacted. If the call has yet to run, it must be approved again."""

    since_format: ClassVar[int] = 3

    tool_call_id: str


class OutputGiven(Note, frozen=True, kw_only=True, tag="_output"):
    """The answer has valid output. It finishes the inputs, unless another of the answer's calls fails."""

    since_format: ClassVar[int] = 2

    output: Any


class RequestRecorded(Note, frozen=True, kw_only=True, tag="_request"):
    """What the answer that ends next was asked with. Each edit is a part, or the start and length of known parts."""

    since_format: ClassVar[int] = 1

    edits: list[RequestPart | tuple[int, int]]


class EffectOwed(Note, frozen=True, kw_only=True, tag="_effect"):
    since_format: ClassVar[int] = 2

    effect: Effect


class EffectsDelivered(Note, frozen=True, kw_only=True, tag="_delivered"):
    since_format: ClassVar[int] = 2

    ids: list[str]


class TaskGiven(Note, frozen=True, kw_only=True, tag="_task"):
    """This session is a sub-agent's, and its first input is the task."""

    since_format: ClassVar[int] = 2

    task: Task


class ChildAdded(Note, frozen=True, kw_only=True, tag="_child"):
    since_format: ClassVar[int] = 2

    child: Child


class ChildHeard(Note, frozen=True, kw_only=True, tag="_child_heard"):
    """The parent is up to date with the child's event `seq`, by which the child had used `total`."""

    since_format: ClassVar[int] = 2

    child_id: str
    seq: int
    total: Usage
    revision: Annotated[int, since(3)] = 0


class ChildDismissed(Note, frozen=True, kw_only=True, tag="_child_dismissed"):
    since_format: ClassVar[int] = 2

    child_id: str


class ChildRemoved(Note, frozen=True, kw_only=True, tag="_child_removed"):
    since_format: ClassVar[int] = 2

    child_id: str


class ChildLingers(Note, frozen=True, kw_only=True, tag="_child_lingers"):
    """The child has answered, but has left work behind that uses the parent's budget."""

    since_format: ClassVar[int] = 3

    child_id: str


class PermitAsked(Note, frozen=True, kw_only=True, tag="_permit"):
    since_format: ClassVar[int] = 3

    permit: Permit


class PermitDecided(Note, frozen=True, kw_only=True, tag="_permit_decided"):
    since_format: ClassVar[int] = 3

    id: str
    status: PermitStatus
    refusal: str | None = None


class PermitsEnded(Note, frozen=True, kw_only=True, tag="_permits_ended"):
    since_format: ClassVar[int] = 3

    ids: list[str]


class InputCaused(Note, frozen=True, kw_only=True, tag="_input_caused"):
    """The input that is accepted next descends from this run."""

    since_format: ClassVar[int] = 1

    input_id: str
    origin: str


class BudgetRenewed(Note, frozen=True, kw_only=True, tag="_budget_renewed"):
    """What descends from this run has its whole run budget again, from the time `at`."""

    since_format: ClassVar[int] = 1

    origin: str
    at: int


class TimerCaused(Note, frozen=True, kw_only=True, tag="_timer_caused"):
    """The timer that was just set descends from this run."""

    since_format: ClassVar[int] = 1

    timer_id: str
    origin: str


class ChainLinked(Note, frozen=True, kw_only=True, tag="_chain_linked"):
    """A run that no caller started has left a timer or a background sub-agent behind."""

    since_format: ClassVar[int] = 1

    paid_until: int


class Archived(Note, frozen=True, kw_only=True, tag="_archived"):
    """The last commit of a stream. With `heldUntil` a redaction has sealed it, and there may be work in progress."""

    held_until: Annotated[int, since(3)] = 0


class Woken(Note, frozen=True, kw_only=True, tag="_woken"):
    """The first commit of a stream that goes on from segments. After a redaction it names their `edition`."""

    edition: Annotated[str, since(1)] = ""


class ContentStored(Note, frozen=True, kw_only=True, tag="_content"):
    """Which blob holds the bytes that have this hash. It comes before the first record that needs them."""

    since_format: ClassVar[int] = 3

    content: Content


class FileChangesHeld(Note, frozen=True, kw_only=True, tag="_file_changes_held"):
    """What a call did to files before it began to wait."""

    since_format: ClassVar[int] = 3

    tool_call_id: str
    changes: tuple[FileChange, ...]


class PathsChanged(Note, frozen=True, kw_only=True, tag="_paths_changed"):
    """The paths that a nested call wrote or deleted, which its caller must know even if it runs again."""

    since_format: ClassVar[int] = 3

    tool_call_id: str
    paths: tuple[str, ...]


class FileToolsOffered(Note, frozen=True, kw_only=True, tag="_file_tools"):
    """The run's model has the file tools, and can be shown this much of a result. None if it has them no longer."""

    since_format: ClassVar[int] = 1

    result_tokens: int | None = None


class BlobsDropped(Note, frozen=True, kw_only=True, tag="_blobs_dropped"):
    """A blob that no record names is about to be dropped. No upload begun by `uploadsUntil` may be logged from now."""

    since_format: ClassVar[int] = 1

    uploads_until: int = 0


class MemorySeen(Note, frozen=True, kw_only=True, tag="_memory_seen"):
    """The model knows this version of a file in its memory."""

    since_format: ClassVar[int] = 3

    path: str
    version: str


class MemoryLooked(Note, frozen=True, kw_only=True, tag="_memory_looked"):
    """What a durable tool saw of its memory before the calls that it now makes. It sees the same when it runs again."""

    since_format: ClassVar[int] = 3

    tool_call_id: str
    looks: tuple[MemoryLook, ...]


class MemoryChanging(Note, frozen=True, kw_only=True, tag="_memory_changing"):
    """A call is about to change its memory. Only the memory's log tells whether it then did."""

    since_format: ClassVar[int] = 1

    tool_call_id: str
    change: MemoryChange


AnyNote = (
    Claimed
    | Released
    | Confirmed
    | Answered
    | RunOpened
    | RunDirected
    | AbortRequested
    | ShellAbortRequested
    | CloseRequested
    | Screened
    | HistoryScreened
    | InputPromoted
    | RefusedDropped
    | CallBegun
    | DurableBegun
    | Parked
    | ValueGiven
    | EntryCounted
    | Guarded
    | HookDue
    | HookFired
    | CompactionInstructed
    | ContextRestored
    | FixedPartMeasured
    | Spent
    | ToolsOffered
    | ToolsFound
    | ResultHooked
    | Resolved
    | DenialHeld
    | ApprovalBound
    | ApprovalWithdrawn
    | OutputGiven
    | RequestRecorded
    | EffectOwed
    | EffectsDelivered
    | TaskGiven
    | ChildAdded
    | ChildHeard
    | ChildDismissed
    | ChildRemoved
    | ChildLingers
    | PermitAsked
    | PermitDecided
    | PermitsEnded
    | InputCaused
    | BudgetRenewed
    | TimerCaused
    | ChainLinked
    | ContentStored
    | FileChangesHeld
    | PathsChanged
    | FileToolsOffered
    | BlobsDropped
    | MemorySeen
    | MemoryLooked
    | MemoryChanging
    | Archived
    | Woken
)
Record = AnyLoggedEvent | AnyNote

RECORD_TYPES: dict[str, type[Record]] = {kind.__struct_config__.tag: kind for kind in get_args(Record)}
