"""What a log folds to.

Each step works on a shallow copy, so every container here is replaced rather than changed. The context alone is
appended to, and copied with the state.
"""

from copy import copy
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Struct

from turnstream.protocol.commands import AbortQueue, ClientTool
from turnstream.protocol.events import (
    ApprovalRequested,
    ApprovalResolved,
    BashStarted,
    CompactionReason,
    ContextWithheld,
    InputFinished,
    Outcome,
    SessionDeleted,
    SessionPoint,
    SpawnedBy,
    TimerSet,
    WaitEnded,
    WaitStarted,
)
from turnstream.protocol.formats import since
from turnstream.protocol.messages import (
    AssistantMessage,
    BashExecutionMessage,
    Message,
    ThinkingLevel,
    ToolCall,
    ToolResult,
    Usage,
    UserMessage,
)
from turnstream.protocol.wire import JsonObject, encode

Lane = Literal["turn", "summary", "shell"]
"""A kind of work. Each has at most one holder at a time."""

Hook = Literal["session_start", "run_end", "session_end"]

Phase = Literal["outside", "between", "answering", "answered"]
"""Where a run is: outside the loop; in it, between turns; awaiting the model; or past its answer, in the calls."""

RequestPart = str | int
"""Of a recorded request: literal text, or the number of a string in the context."""

NO_USAGE = Usage()


class Entry(Struct, frozen=True, omit_defaults=True):
    """A message of the context. On a summary, `request` is the unanswered input that it replaced."""

    seq: int
    message: Message
    tokens: int
    request: str = ""


class Input(Struct, frozen=True):
    message: UserMessage
    screened: bool = False
    size_bytes: int = 0  # What it takes of the queues' room.
    call: ToolCall | None = None  # If it is the answer of a sub-agent in the background: the call that started that.

    @classmethod
    def queued(cls, message: UserMessage, *, screened: bool = False) -> "Input":
        return cls(message, screened, len(encode(message)))

    @property
    def id(self) -> str:
        return self.message.input_id


class _InNotes(Struct, frozen=True, rename="camel", omit_defaults=True):
    """A part of the state that notes hold as it is. Its fields are therefore a part of the stored format."""


class Resolution(_InNotes, frozen=True):
    """The result that a waiting call is given."""

    result: ToolResult
    is_error: bool = False
    actor: str | None = None
    # A user wrote it, or the user's page did, so it has to pass `user_prompt_submit`. A denial is only its reason.
    source: Annotated[Literal["answer", "client_result", "denial"] | None, since(1)] = None

    @property
    def answer(self) -> tuple[ToolResult, bool]:
        """What makes two resolutions the same, whoever sent them."""
        return self.result, self.is_error


def wait_id_of(event: ApprovalRequested | ApprovalResolved | WaitStarted | WaitEnded) -> str:
    return event.wait_id if isinstance(event, WaitStarted | WaitEnded) else event.approval_id


class Meaning(_InNotes, frozen=True):
    """What a tool makes of its arguments: the fingerprints of its schema's rules, and of each parameter's default."""

    since_format: ClassVar[int] = 1

    rules: str
    defaults: dict[str, str]


class Call(Struct, frozen=True):
    """`args` are what the tool is to get. A hook or an approver may have made them differ from `model_args`."""

    id: str
    name: str
    args: JsonObject
    model_args: JsonObject
    idempotency_key: str
    parent: str | None = None
    begun: bool = False
    entries: int = 0
    wait: ApprovalRequested | WaitStarted | None = None  # While it is open.
    wait_bytes: int = 0  # The size of that wait's `data`.
    approved: bool = False
    meaning: Meaning | None = None  # Of its tool, when the approval was asked for.
    edited: bool = False  # By an approver.
    newly_edited: bool = False  # By the latest approver, so the hooks have yet to see the arguments.
    ran_changed: bool = False  # It has ended, after running with other arguments than the model's.
    hooked: bool = False  # The result of its wait must go through the hooks.
    ended_wait_id: str | None = None
    resolution: Resolution | None = None  # It came before the wait began, or has yet to go through the hooks.
    result: ToolResult | None = None
    is_error: bool = False

    @property
    def awaits_approval(self) -> bool:
        return isinstance(self.wait, ApprovalRequested)


class Run(Struct):
    id: str
    agent: str
    guest_token: str | None = None
    model: str | None = None
    thinking_level: ThinkingLevel | None = None
    traceparent: str | None = None
    client_tools: tuple[ClientTool, ...] = ()
    output_schema: JsonObject | None = None
    instructions: str | None = None

    prompt: Input | None = None  # Accepted, and not yet in the conversation.
    unanswered: tuple[str, ...] = ()  # In the conversation, and not yet finished.
    request: str = ""  # The text of the unanswered inputs, which a compaction keeps word for word.
    request_seq: int = 0
    outcome: Outcome = "completed"
    failure: InputFinished | None = None  # Set only in `State.failed_run`.

    phase: Phase = "outside"
    messages: tuple[Message, ...] = ()  # Since agent_start.
    answer: AssistantMessage | None = None
    answer_seq: int = 0
    answer_is_final: bool = False
    calls: dict[str, Call] = {}
    batch_key: str = ""  # Names the last answer. The idempotency keys of its calls begin with it.

    output: Any = None
    has_output: bool = False  # Whether the last answer gave output, since `output` may itself be None.
    output_refusals: int = 0  # Since an input last finished.
    output_problem: str = ""

    turns: int = 0  # Since an input last finished.
    all_turns: int = 0
    input_usage: Usage = NO_USAGE

    follows: str | None = None  # Its origin, if that is not the run itself.
    unattended: bool = False  # What it works on came from an earlier run, and not from a caller.
    start_at: int = 0

    retry_attempt: int = 0
    retry_at: int = 0
    failing_since: int = 0  # When the first of these retries was scheduled.
    compacted: bool = False  # Since the last good answer.
    recovering: bool = False  # From an overflow.
    compaction_failed: bool = False

    abort: AbortQueue | None = None
    suspended: bool = False
    interrupted: bool = False
    losses: int = 0  # Workers lost since the run last made progress.

    @property
    def origin(self) -> str:
        """The run that a caller started, and whose budget this one uses."""
        return self.follows or self.id

    @property
    def open_calls(self) -> list[Call]:
        return [call for call in self.calls.values() if call.result is None and call.parent is None]


class Summary(Struct):
    """A compaction, or, with no `reason`, the summary of the branch that a rewind leaves."""

    reason: CompactionReason | None
    in_run: bool = False
    to_seq: int = 0
    instructions: str = ""
    attempt: int = 0
    retry_at: int = 0
    failing_since: int = 0  # When the first of these retries was scheduled.
    losses: int = 0


class Shell(Struct, frozen=True):
    started: BashStarted
    begun: bool = False
    aborted: bool = False


class PendingHook(Struct, frozen=True):
    hook: Hook
    agent: str
    run_id: str | None = None
    outcome: Outcome | None = None


class Remembered(Struct, frozen=True, array_like=True):
    digest: str
    reply: JsonObject


class Search(Struct, frozen=True, array_like=True):
    """The on-demand tools that a search found. `seq` is that of its result."""

    seq: int
    names: tuple[str, ...]


class EndedWait(Struct, frozen=True, array_like=True):
    """`same_answers` are the fingerprints of the answers that would only repeat the one that ended it."""

    outcome: str
    same_answers: tuple[str, ...] = ()
    child_id: str | None = None


class Limits(_InNotes, frozen=True):
    """An agent's budgets. They are logged where the api service, which does not know the agent, has to apply them."""

    run_tokens: int | None = None
    run_cost: float | None = None
    session_tokens: int | None = None


class PlannedCall(_InNotes, frozen=True):
    """A model call that a session wants to make, and the most that it may use. With no `cost`, it has no price."""

    id: str
    session_id: str
    tokens: int
    cost: float | None = None


PermitStatus = Literal["asked", "passed", "granted", "refused"]
"""`passed` is for a call that this session's budgets allow, and on which a session above has the last word."""


class Permit(_InNotes, frozen=True):
    """Leave to make a call: the session's own, or one in the tree of the child `child_id`."""

    call: PlannedCall
    origin: str
    limits: Limits
    child_id: str | None = None
    status: PermitStatus = "asked"
    refusal: str | None = None

    @property
    def holds(self) -> bool:
        return self.status in ("passed", "granted")


class Child(_InNotes, frozen=True):
    """A sub-agent that has not been heard to finish. With no `wait_id`, it works in the background."""

    id: str
    agent: str
    call_id: str
    run_id: str
    seq: int
    wait_id: str | None = None
    heard_seq: int = 0
    usage: Usage | None = None  # As much of it as the parent has counted.
    wanted: bool = True
    origin: Annotated[str | None, since(1)] = None  # That of the run which made it, if it is not that run.
    limits: Annotated[Limits | None, since(3)] = None  # Set if the child asks for permits.
    heard_revision: int = 0

    @property
    def charged_to(self) -> str:
        return self.origin or self.run_id


class Task(_InNotes, frozen=True):
    """What a sub-agent knows of its own task. With `shares_budget`, it needs a permit for each model call."""

    depth: int
    tokens: int | None = None  # In logs of format 2: what its parent's budgets had left.
    ended_waits: tuple[ApprovalResolved | WaitEnded, ...] = ()
    answer: InputFinished | None = None
    has_news: bool = False  # The parent has yet to be told of a change.
    shares_budget: Annotated[bool, since(3)] = False
    parents_call: Annotated[Usage | None, since(3)] = None  # What the answer that made this sub-agent used.
    unattended: Annotated[bool, since(1)] = False
    start_at: Annotated[int, since(1)] = 0


class Spawn(_InNotes, frozen=True, tag="spawn"):
    agent: str
    prompt: str
    call_id: str
    task: Task
    traceparent: str | None = None


class Report(_InNotes, frozen=True, tag="report"):
    """Tell the parent how the task stands."""


class SendCommand(_InNotes, frozen=True, tag="command"):
    name: str
    fields: JsonObject


class Verdict(_InNotes, frozen=True, tag="verdict"):
    """Tell a descendant that its permit is granted, or why it is not."""

    since_format: ClassVar[int] = 3

    permit_id: str
    refusal: str | None = None


EffectBody = Spawn | Report | SendCommand | Verdict


class Effect(_InNotes, frozen=True):
    id: str
    target: str
    body: EffectBody
    owed_at: int


class State(Struct):
    session_id: str = ""
    agent: str = ""
    name: str | None = None
    key: str | None = None
    metadata: JsonObject | None = None
    tenant: str | None = None
    parent: SessionPoint | None = None
    created_at: int = 0
    updated_at: int = 0
    imported_at: int = 0
    seq: int = 0
    format: int = 1  # The highest that any record so far needs.

    model: str | None = None
    thinking_level: ThinkingLevel | None = None
    instructions: str | None = None
    usage: Usage = NO_USAGE
    spent: dict[str, Usage] = {}  # By month, for its tenant. Only the session's own model calls count here.

    context: list[Entry] = []  # What is left of the conversation for the model.
    context_since: int = 0  # The last compaction or rewind.
    withheld: tuple[ContextWithheld, ...] = ()
    fixed_tokens: int = 0  # The estimate for the instructions and tools of the last request.
    stuck: bool = False  # A run has failed on overflow, and no answer has come since.
    rewinds: tuple[tuple[int, int], ...] = ()  # Each one's seq and target.
    searches: tuple[Search, ...] = ()  # The latest, with those that a rewind left behind, since another may undo it.

    request_parts: tuple[RequestPart, ...] = ()  # Of the last recorded request.
    request_literals: tuple[str, ...] = ()  # The latest that were stored, in case a later request returns to them.

    steering: tuple[Input, ...] = ()
    follow_up: tuple[Input, ...] = ()
    run: Run | None = None
    failed_run: Run | None = None  # The last run, if it failed, as it was just before that.
    last_outcome: Outcome | None = None  # Of the last run that settled.
    summary: Summary | None = None
    shell: Shell | None = None
    shell_outputs: tuple[BashExecutionMessage, ...] = ()  # Finished, and waiting to join the conversation.
    hooks: tuple[PendingHook, ...] = ()

    timers: dict[str, TimerSet] = {}
    last_ticks: dict[str, str] = {}  # The input that each cron timer made last.
    effects: tuple[Effect, ...] = ()  # Owed, and not yet known to be delivered.

    spawned_by: SpawnedBy | None = None
    task: Task | None = None
    children: dict[str, Child] = {}
    background_calls: dict[str, ToolCall] = {}  # By child, until its answer has come.
    child_ids: tuple[str, ...] = ()  # Of every child so far, for a delete to reach.
    child_waits: dict[str, ApprovalRequested | WaitStarted] = {}  # The children's open approvals and questions.
    children_closed: int = 0  # How many of `child_ids` have been sent `close`.
    revision: int = 0  # It rises with each report of a sub-agent that shares a budget.

    task_origin: str = ""  # The run that began the session's task.
    origin_usage: dict[str, Usage] = {}  # What each origin has used, with all that descends from it.
    timer_origins: dict[str, str] = {}  # Of the timers that tools have set.
    input_origins: dict[str, str] = {}  # Of the inputs that no caller sent.
    permits: dict[str, Permit] = {}
    chain_paid_until: int = 0  # When the session will have its whole burst of links again. See `pace`.

    claims: dict[Lane, str] = {}
    format_when_claimed: dict[Lane, int] = {}
    requests: dict[str, Remembered] = {}
    ended_waits: dict[str, EndedWait] = {}  # The latest, by id.

    closing: bool = False
    closed: bool = False
    archived: bool = False  # The last commit closed its stream.
    deleted: SessionDeleted | None = None

    def copy(self) -> "State":
        twin = copy(self)
        twin.context = self.context.copy()
        twin.run = self.run and copy(self.run)
        twin.summary = self.summary and copy(self.summary)
        return twin

    @property
    def at_boundary(self) -> bool:
        return self.seq > 0 and not (self.run or self.summary or self.shell)

    @property
    def active_run(self) -> Run | None:
        """The run, unless it still waits behind a manual compaction or a rewind, which are no part of it."""
        return None if self.summary and not self.summary.in_run else self.run

    @property
    def blocking_child_waits(self) -> list[ApprovalRequested | WaitStarted]:
        """The approvals and questions of those children that the run is waiting for."""
        return [wait for wait in self.child_waits.values() if self.children[wait.child_id or ""].wait_id]

    @property
    def own_permit(self) -> Permit | None:
        return next((permit for permit in self.permits.values() if not permit.child_id), None)

    @property
    def origins_going_on(self) -> set[str]:
        """The origins that have a run, a child, a timer or a queued input."""
        origins = {child.charged_to for child in self.children.values()} | set(self.timer_origins.values())
        origins |= {self.input_origins[item.id] for item in self.queued if item.id in self.input_origins}
        return origins | {self.run.origin} if self.run else origins

    @property
    def queued(self) -> tuple[Input, ...]:
        return self.steering + self.follow_up
