"""The state of a session among others: its budgets, its sub-agents, its own task, and the effects that it owes."""

from typing import Annotated, ClassVar, Literal

from turnstream.engine.state.run import InNotes
from turnstream.protocol.events import (
    ApprovalResolved,
    InputFinished,
    WaitEnded,
)
from turnstream.protocol.files import FileInfo
from turnstream.protocol.formats import since
from turnstream.protocol.messages import (
    Usage,
)
from turnstream.protocol.wire import JsonObject


class Limits(InNotes, frozen=True):
    """An agent's budgets. They are logged where the api service, which does not know the agent, has to apply them."""

    run_tokens: int | None = None
    run_cost: float | None = None
    session_tokens: int | None = None


class PlannedCall(InNotes, frozen=True):
    """A model call that a session wants to make, and the most that it may use. With no `cost`, it has no price."""

    id: str
    session_id: str
    tokens: int
    cost: float | None = None


PermitStatus = Literal["asked", "passed", "granted", "refused"]
"""`passed` is for a call that this session's budgets allow, and on which a session above has the last word."""


class Permit(InNotes, frozen=True):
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


class Child(InNotes, frozen=True):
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
    returns_files: Annotated[bool, since(1)] = False  # Its parent has a workspace.

    @property
    def charged_to(self) -> str:
        return self.origin or self.run_id


class Task(InNotes, frozen=True):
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


class Spawn(InNotes, frozen=True, tag="spawn"):
    agent: str
    prompt: str
    call_id: str
    task: Task
    traceparent: str | None = None
    files: Annotated[tuple[FileInfo, ...], since(3)] = ()  # By their paths in the child. The parent has their blobs.


class Report(InNotes, frozen=True, tag="report"):
    """Tell the parent how the task stands."""


class SendCommand(InNotes, frozen=True, tag="command"):
    name: str
    fields: JsonObject


class Verdict(InNotes, frozen=True, tag="verdict"):
    """Tell a descendant that its permit is granted, or why it is not."""

    since_format: ClassVar[int] = 3

    permit_id: str
    refusal: str | None = None


EffectBody = Spawn | Report | SendCommand | Verdict


class Effect(InNotes, frozen=True):
    id: str
    target: str
    body: EffectBody
    owed_at: int
