"""The state of a session as a whole."""

from copy import copy
from typing import Annotated, Literal

from msgspec import Struct

from turnstream.engine.file_map import NO_FILES, FileMap
from turnstream.engine.state.run import NO_USAGE, Input, Run
from turnstream.engine.state.tree import Child, Effect, Permit, Task
from turnstream.protocol.events import (
    ApprovalRequested,
    BashStarted,
    CompactionReason,
    ContextWithheld,
    Outcome,
    SessionDeleted,
    SessionPoint,
    SpawnedBy,
    TimerSet,
    WaitStarted,
)
from turnstream.protocol.formats import since
from turnstream.protocol.messages import (
    BashExecutionMessage,
    Message,
    ThinkingLevel,
    ToolCall,
    Usage,
)
from turnstream.protocol.wire import JsonObject

Lane = Literal["turn", "summary", "shell"]
"""A kind of work. Each has at most one holder at a time."""

Hook = Literal["session_start", "run_end", "session_end"]

RequestPart = str | int
"""Of a recorded request: literal text, or the number of a string in the context."""


class Entry(Struct, frozen=True, omit_defaults=True):
    """A message of the context. On a summary, `request` is the unanswered input that it replaced.

    `memory` is what the model is told of `MEMORY.md` together with the message. An imported message of a user is
    `unscreened` until `user_prompt_submit` has seen it.
    """

    seq: int
    message: Message
    tokens: int
    request: str = ""
    memory: Annotated[str, since(3)] = ""
    unscreened: Annotated[bool, since(1)] = False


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


class State(Struct):
    session_id: str = ""
    agent: str = ""
    name: str | None = None
    key: str | None = None
    memory: bool = False  # It has only files, which other sessions share.
    metadata: JsonObject | None = None
    tenant: str | None = None
    parent: SessionPoint | None = None
    created_at: int = 0
    updated_at: int = 0
    imported_at: int = 0
    seq: int = 0
    guarded: bool = False  # It has met an agent with `before_log` or `post_answer`.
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

    files: FileMap = NO_FILES
    memory_seen: dict[str, str] = {}  # By its path in the memory, the version of each file that the model knows.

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
    budget_began_at: dict[str, int] = {}  # When each origin first left work behind, or last had its budget renewed.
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
    held_until: int = 0  # If that was for a redaction: how long other writers wait for it.
    redactions: tuple[int, ...] = ()  # The seq of each `redacted`.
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
    def sealed(self) -> bool:
        """Whether a redaction has closed the stream. Unlike an archived one, the session may have work to do."""
        return self.archived and bool(self.held_until)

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
        if not self.permits:
            return None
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
