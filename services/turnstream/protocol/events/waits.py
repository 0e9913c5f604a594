"""The events of approvals, other waits, and timers."""

from typing import Annotated, Any, ClassVar, Literal

from turnstream.protocol.events.base import LoggedEvent
from turnstream.protocol.formats import since
from turnstream.protocol.views import View, only, shown, shown_by, shown_in_log
from turnstream.protocol.wire import JsonObject

Decision = Literal["approved", "denied", "expired", "aborted"]
WaitKind = Literal["result", "client", "question", "agent"]
CancelReason = Literal["unscheduled", "input", "closed"]


def _approval(event: JsonObject, view: View) -> JsonObject:
    names = "approvalId toolCallId toolName expiresAt childId"
    return only(f"{names} args reason" if view.approves else names, log="args reason")(event, view)


@shown_by(_approval)
class ApprovalRequested(LoggedEvent, frozen=True, kw_only=True, tag="approval_requested"):
    """A tool call waits for `approve`. With `childId` the call is that sub-agent's, under this `toolCallId`."""

    approval_id: str
    tool_call_id: str
    tool_name: str
    args: JsonObject
    reason: str | None = None
    expires_at: int | None = None
    child_id: Annotated[str | None, since(2)] = None


@shown("approvalId decision childId", log="actor reason args")
class ApprovalResolved(LoggedEvent, frozen=True, kw_only=True, tag="approval_resolved"):
    """An approval was answered, expired, or ended with its run. `args` are the approver's, if they differ."""

    approval_id: str
    decision: Decision
    actor: str | None = None
    reason: str | None = None
    args: Annotated[JsonObject | None, since(2)] = None
    child_id: Annotated[str | None, since(2)] = None


def _wait(event: JsonObject, view: View) -> JsonObject:
    """A question is put to the user, and a page needs the arguments of a tool that it runs itself."""
    names = "waitId kind toolCallId toolName expiresAt childId"
    asked = {"args": only("question options")} if event["kind"] == "question" else {}
    return only(f"{names} args" if event["kind"] == "client" else names, log="args data", **asked)(event, view)


@shown_by(_wait)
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


@shown("waitId reason childId", log="actor timerId")
class WaitEnded(LoggedEvent, frozen=True, kw_only=True, tag="wait_ended"):
    """A wait is over, and its call's result follows. With `childId` it was that sub-agent's question.

    `timerId` is the timer that ended a question which nobody had answered.
    """

    since_format: ClassVar[int] = 2

    wait_id: str
    reason: Literal["resolved", "expired", "aborted"]
    actor: str | None = None
    child_id: str | None = None
    timer_id: Annotated[str | None, since(1)] = None


@shown_in_log("timerId dueAt message cron timezone cancelOnInput actor metadata")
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


@shown_in_log("timerId inputId")
class TimerFired(LoggedEvent, frozen=True, kw_only=True, tag="timer_fired"):
    """A timer's message is the input that is accepted next."""

    since_format: ClassVar[int] = 2

    timer_id: str
    input_id: str


@shown_in_log("until timerId childId")
class ChainSlowed(LoggedEvent, frozen=True, kw_only=True, tag="chain_slowed"):
    """Runs have kept starting runs with no word from a caller. So this timer, or sub-agent, waits until `until`."""

    since_format: ClassVar[int] = 1

    until: int
    timer_id: str | None = None
    child_id: str | None = None


@shown_in_log("timerId reason")
class TimerCancelled(LoggedEvent, frozen=True, kw_only=True, tag="timer_cancelled"):
    """A timer will not fire."""

    since_format: ClassVar[int] = 2

    timer_id: str
    reason: CancelReason


AnyWaitEvent = (
    ApprovalRequested
    | ApprovalResolved
    | WaitStarted
    | WaitEnded
    | TimerSet
    | TimerFired
    | ChainSlowed
    | TimerCancelled
)
