"""A call that stays open in the log until something outside ends it. It holds no worker meanwhile.

A wait has an id, a kind and perhaps a deadline. An approval is one too, with events of its own; `approvals` has what
is particular to it. The others end with the call's result, whoever gives it: a caller, the next input, or a child.
"""

from collections.abc import Collection
from typing import Literal

from msgspec.structs import replace

from turnstream.engine import notes
from turnstream.engine.fold import fingerprint
from turnstream.engine.policy import Policy
from turnstream.engine.run import calls
from turnstream.engine.state import Call, Resolution, State, wait_id_of
from turnstream.engine.step import Step
from turnstream.protocol import commands as cmd
from turnstream.protocol import events as ev
from turnstream.protocol.errors import CommandError
from turnstream.protocol.limits import MAX_OPEN_WAITS_BYTES
from turnstream.protocol.messages import Content, ImageContent, TextContent, ToolResult
from turnstream.protocol.tools import Defer
from turnstream.protocol.wire import JsonObject, encode

DENIED = "Not run: the approval was denied."
_UNANSWERED = {
    "denied": DENIED,
    "expired": "Not run: the approval expired with no answer.",
    "aborted": "Not run: the run was aborted while the call awaited approval.",
}
_UNRESOLVED = {
    "expired": "The wait expired with no result. Whatever the call began may still be going on.",
    "aborted": "The run was aborted while the call waited for its result.",
}


def id_for(call: Call) -> str:
    """The id of the wait that this call would begin. It stays the same if the call runs again after a crash."""
    return f"w{fingerprint(call.idempotency_key)}"


def waiting_calls(state: State) -> list[Call]:
    return [call for call in state.run.calls.values() if call.wait] if state.run else []


def find(state: State, wait_id: str) -> Call | None:
    return next((call for call in waiting_calls(state) if call.wait and wait_id_of(call.wait) == wait_id), None)


def open_events(state: State) -> list[ev.ApprovalRequested | ev.WaitStarted]:
    """All that waits: the session's own calls, then its children's approvals and questions."""
    return [*(call.wait for call in waiting_calls(state) if call.wait), *state.child_waits.values()]


def start(
    step: Step,
    call_id: str,
    kind: ev.WaitKind,
    args: JsonObject,
    defer: Defer,
    policy: Policy,
    child_id: str | None = None,
) -> None:
    call = step.run.calls[call_id]
    calls.stop_nested(step, call)
    if defer.data is not None and not call.resolution and not _has_room(step.state, defer.data):
        refusal = f"The call cannot wait: a session's open waits hold at most {MAX_OPEN_WAITS_BYTES:,} bytes of data."
        calls.fail(step, call_id, f"{refusal} Whatever it began may still be going on.")
        return
    step.emit(
        ev.WaitStarted(
            wait_id=id_for(call),
            kind=kind,
            tool_call_id=call_id,
            tool_name=call.name,
            args=args,
            data=defer.data,
            expires_at=step.time_after(defer.timeout_s),
            child_id=child_id,
        )
    )
    asked_by_tool = kind == "question" and call.parent is not None
    if "post_tool_use" in policy.hooks or (asked_by_tool and "user_prompt_submit" in policy.hooks):
        step.note(notes.ResultHooked(tool_call_id=call_id))
    if call.resolution:
        _give_callers_result(step, step.run.calls[call_id], call.resolution, policy.hooks)
    elif kind == "question" and step.state.steering and not asked_by_tool:
        # Waiting would keep from the model what the user has just said, which may well be the answer.
        answer_questions(step, "The user wrote again before this question reached them. Their message follows.")


def _has_room(state: State, data: object) -> bool:
    return sum([call.wait_bytes for call in waiting_calls(state)]) + len(encode(data)) <= MAX_OPEN_WAITS_BYTES


def resolve(step: Step, command: cmd.Resolve, hooks: Collection[str] = ()) -> None:
    """`hooks` are those that the run's agent has now."""
    expire(step)
    resolution = Resolution(
        ToolResult(content=_blocks(command), details=command.details), command.is_error, command.actor
    )
    if earlier := step.state.ended_waits.get(command.wait_id):
        _check_repeat(resolution, earlier.outcome, earlier.same_answers)
    elif call := find(step.state, command.wait_id):
        if not isinstance(call.wait, ev.WaitStarted):
            raise CommandError("invalid_request", "This is the id of an approval. Answer it with `approve`.")
        if call.wait.kind == "agent":
            raise CommandError(
                "invalid_request", f"Only its child's answer ends this wait. Steer or abort {call.wait.child_id}."
            )
        _give_callers_result(step, call, resolution, hooks)
    elif not (call := _about_to_wait(step.state, command.wait_id)):
        raise CommandError("not_found", f"No wait {command.wait_id[:80]!r} is open. get_state lists those that are.")
    elif call.resolution:
        _check_repeat(resolution, "resolved", (fingerprint(call.resolution.answer),))
    else:
        step.note(notes.Resolved(tool_call_id=call.id, resolution=resolution))


def _give_callers_result(step: Step, call: Call, resolution: Resolution, hooks: Collection[str]) -> None:
    """A job's result comes from the backend. An answer, or the result of a page's tool, comes from a user."""
    assert isinstance(call.wait, ev.WaitStarted)
    if call.wait.kind in ("question", "client"):
        resolution = replace(resolution, source="answer" if call.wait.kind == "question" else "client_result")
    if not call.hooked and ("post_tool_use" in hooks or (resolution.source and "user_prompt_submit" in hooks)):
        step.note(notes.ResultHooked(tool_call_id=call.id))
    give_result(step, step.run.calls[call.id], resolution)


def give_result(step: Step, call: Call, resolution: Resolution, timer_id: str | None = None) -> None:
    """End the call's wait. The call ends with it, unless a worker has to show the result to the hooks first."""
    assert isinstance(call.wait, ev.WaitStarted)
    step.emit(ev.WaitEnded(wait_id=call.wait.wait_id, reason="resolved", actor=resolution.actor, timer_id=timer_id))
    if call.hooked:
        step.note(notes.Resolved(tool_call_id=call.id, resolution=resolution))
    else:
        calls.end(step, call.id, resolution.result, resolution.is_error, ran_with=call.args)


def questions(state: State) -> list[Call]:
    if not state.run or state.run.abort:
        return []
    return [
        call for call in waiting_calls(state) if isinstance(call.wait, ev.WaitStarted) and call.wait.kind == "question"
    ]


def answer_questions(step: Step, text: str, actor: str | None = None) -> None:
    """End the model's open questions, because a message is about to follow them."""
    for call in questions(step.state):
        if not call.parent:
            give_result(step, call, text_resolution(text, actor=actor))


def answer_tools_question(step: Step, call: Call, content: list[Content], actor: str | None) -> None:
    """A tool does not read the conversation, so it is given the message itself."""
    _give_callers_result(step, call, Resolution(ToolResult(content=content), actor=actor), ())


def text_resolution(
    text: str, *, is_error: bool = False, details: object = None, actor: str | None = None
) -> Resolution:
    return Resolution(ToolResult(content=[TextContent(text=text)], details=details), is_error, actor)


def expire(step: Step) -> None:
    for call in waiting_calls(step.state):
        if call.wait and call.wait.expires_at and call.wait.expires_at <= step.now_ms:
            _give_up(step, call, "expired")


def abort_all(step: Step) -> None:
    for call in waiting_calls(step.state):
        _give_up(step, call, "aborted")


def end_approval(
    step: Step,
    call: Call,
    decision: ev.Decision,
    actor: str | None = None,
    reason: str | None = None,
    args: JsonObject | None = None,
    hooks: Collection[str] = (),
) -> None:
    assert isinstance(call.wait, ev.ApprovalRequested)
    approval_id = call.wait.approval_id
    step.emit(ev.ApprovalResolved(approval_id=approval_id, decision=decision, actor=actor, reason=reason, args=args))
    if decision == "denied" and reason and "user_prompt_submit" in hooks:
        held = replace(text_resolution(reason, is_error=True, actor=actor), source="denial")
        step.note(notes.DenialHeld(tool_call_id=call.id, resolution=held))
    elif refusal := _UNANSWERED.get(decision):
        calls.fail(step, call.id, f"{refusal} Reason: {reason}" if reason else refusal)


def _give_up(step: Step, call: Call, reason: Literal["expired", "aborted"]) -> None:
    if isinstance(call.wait, ev.WaitStarted):
        step.emit(ev.WaitEnded(wait_id=call.wait.wait_id, reason=reason))
        calls.end(step, call.id, text_resolution(_UNRESOLVED[reason]).result, is_error=True, ran_with=call.args)
    else:
        end_approval(step, call, reason)


def _about_to_wait(state: State, wait_id: str) -> Call | None:
    """A running call that has handed its wait's id to a job, which was quicker than the call's own return."""
    running = [call for call in state.run.calls.values() if not (call.result or call.is_idle)] if state.run else []
    return next((call for call in running if id_for(call) == wait_id), None)


def _check_repeat(resolution: Resolution, outcome: str, same_answers: tuple[str, ...]) -> None:
    if outcome != "resolved" or fingerprint(resolution.answer) not in same_answers:
        how = "resolved with another result" if outcome == "resolved" else outcome
        raise CommandError("conflict", f"This wait has ended: it was {how}. Send a prompt to tell the agent more.")


def _blocks(command: cmd.Resolve) -> list[Content]:
    if isinstance(command.content, str):
        return [TextContent(text=command.content)]
    return [
        block if isinstance(block, TextContent) else ImageContent(data=block.data, mime_type=block.mime_type)
        for block in command.content
    ]
