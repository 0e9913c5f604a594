"""A call that a person must allow before it runs."""

from typing import NamedTuple

from turnstream.engine import waits
from turnstream.engine.fold import fingerprint
from turnstream.engine.state import Call, State
from turnstream.engine.step import Step
from turnstream.protocol import commands as cmd
from turnstream.protocol import events as ev
from turnstream.protocol.errors import CommandError
from turnstream.protocol.tools import ToolSpec
from turnstream.protocol.wire import JsonObject


class Request(NamedTuple):
    """That a call must be approved first: why, and within what time."""

    reason: str | None = None
    timeout_s: float | None = None


def goes_through_hooks(call: Call) -> bool:
    """What was approved runs exactly as it was shown. Arguments that the approver wrote are new to the hooks."""
    return not call.approved or call.edited


def required(call: Call, spec: ToolSpec, by_hook: Request | None) -> Request | None:
    """The approval that the call still needs, because its tool or a hook asks for one."""
    if call.approved or not (by_hook or spec.approval):
        return None
    reason, timeout_s = by_hook or Request()
    return Request(reason, timeout_s or spec.approval_timeout_s)


def ask(step: Step, call_id: str, args: JsonObject, request: Request) -> None:
    step.emit(
        ev.ApprovalRequested(
            approval_id=step.mint("a"),
            tool_call_id=call_id,
            tool_name=step.run.calls[call_id].name,
            args=args,
            reason=request.reason,
            expires_at=step.time_after(request.timeout_s),
        )
    )


def pending(state: State, approval_id: str) -> Call | None:
    call = waits.find(state, approval_id)
    return call if call and call.awaits_approval else None


def answer(step: Step, command: cmd.Approve) -> None:
    waits.expire(step)
    decision: ev.Decision = "approved" if command.allow else "denied"
    if earlier := step.state.ended_waits.get(command.approval_id):
        if earlier.outcome != decision or fingerprint(command.args) not in earlier.same_answers:
            how = f"{decision} with other arguments" if earlier.outcome == decision else earlier.outcome
            raise CommandError("conflict", f"This approval is settled: it was {how}. Prompt the agent to ask anew.")
        return
    if not (call := pending(step.state, command.approval_id)):
        raise CommandError(
            "not_found", f"No approval {command.approval_id[:80]!r} is pending. get_state lists those that are."
        )
    args = None if fingerprint(command.args) == fingerprint(call.args) else command.args
    waits.end_approval(step, call, decision, command.actor, command.reason, args)
