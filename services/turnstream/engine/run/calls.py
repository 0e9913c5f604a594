"""The tool calls of one answer: started in order, ended as they finish, answered together."""

from collections.abc import Callable

from msgspec.structs import replace

from turnstream.engine import notes
from turnstream.engine.fold import fingerprint
from turnstream.engine.run import files, inputs, previews
from turnstream.engine.state import Call, Resolution, Run
from turnstream.engine.step import Step
from turnstream.protocol import events as ev
from turnstream.protocol.messages import AssistantMessage, TextContent, ToolCall, ToolResult, ToolResultMessage
from turnstream.protocol.wire import JsonObject, encode

MAX_CALLS = 1_000
"""In one answer."""

UNKNOWN_OUTCOME = (
    "The call was interrupted after it had begun, and is not safe to repeat. "
    "Its outcome is unknown: it may or may not have taken effect."
)

Check = Callable[[str, JsonObject], str | None]
"""Says what is wrong with calling the tool of this name with these arguments."""


def start(step: Step, answer: AssistantMessage, check: Check) -> None:
    for position, call in enumerate(answer.tool_calls):
        step.emit(ev.ToolExecutionStart(tool_call_id=call.id, tool_name=call.name, args=call.arguments))
        if fault := _fault(answer, call, position) or check(call.name, call.arguments):
            fail(step, call.id, fault)


def _fault(answer: AssistantMessage, call: ToolCall, position: int) -> str | None:
    if answer.stop_reason == "length":
        return "Not run: the answer hit the output limit, so the call may be cut short. Make it again, more briefly."
    if call.invalid_arguments is not None:
        return f"Not run: the arguments must be one JSON object, but were: {call.invalid_arguments}"
    return f"Not run: a turn may make {MAX_CALLS:,} calls." if position >= MAX_CALLS else None


def begin_once(step: Step, call_id: str) -> str | None:
    """Log that an at-most-once call begins, or return why it may not. Only its first attempt may."""
    call = step.run.calls.get(call_id)
    if call and call.begun:
        return UNKNOWN_OUTCOME
    if not call or call.result or step.run.abort:
        return "Not run: it was aborted."
    step.note(notes.CallBegun(tool_call_id=call_id))
    return None


def append_entry(step: Step, call_id: str, position: int, entry: ev.CustomEntry) -> None:
    """Log a tool's entry, unless an earlier execution of the call has. `position` is 0 for its first entry."""
    if (call := step.run.calls.get(call_id)) and position >= call.entries:
        step.emit(ev.EntryAppended(entry=entry))
        step.note(notes.EntryCounted(tool_call_id=call_id))


def end(
    step: Step,
    call_id: str,
    result: ToolResult,
    is_error: bool,
    duration_ms: int | None = None,
    ran_with: JsonObject | None = None,
    changes: files.Changes = files.NO_CHANGES,
) -> None:
    """`ran_with` are the arguments that the tool was given, if it ran. Its `changes` count only if it succeeded."""
    call = step.run.calls.get(call_id)
    if not call or call.result:
        return  # Its parent or an abort has ended it.
    stop_nested(step, call)
    if not is_error and (changes.files or call.file_changes) and (refusal := files.apply(step, call, changes)):
        notice = f"None of this call's changes to files were saved. {refusal}\nApart from that, the call gave:\n"
        result, is_error = ToolResult(content=[TextContent(text=notice), *result.content], details=result.details), True
    step.emit(
        ev.ToolExecutionEnd(
            tool_call_id=call_id,
            tool_name=call.name,
            result=_with_written(result, is_error, call.resolution),
            is_error=is_error,
            duration_ms=duration_ms,
            args=ran_with if _differ(ran_with, call.model_args) else None,
            parent_tool_call_id=call.parent,
        )
    )


def stop_nested(step: Step, caller: Call) -> None:
    for call in open_within(step.run, caller):
        stop(step, call.id, "Stopped: the calling tool ended first.")


def stop(step: Step, call_id: str, reason: str) -> None:
    """End a nested call whose result is no longer wanted, and its wait with it."""
    if not (call := step.run.calls.get(call_id)):
        return
    if isinstance(call.wait, ev.ApprovalRequested):
        step.emit(ev.ApprovalResolved(approval_id=call.wait.approval_id, decision="aborted"))
    elif call.wait:
        step.emit(ev.WaitEnded(wait_id=call.wait.wait_id, reason="aborted"))
    fail(step, call_id, UNKNOWN_OUTCOME if call.begun else reason)


def open_within(run: Run, caller: Call) -> list[Call]:
    """The open calls that this one has made."""
    return [call for call in run.calls.values() if call.parent == caller.id] if caller.nested else []


def _with_written(result: ToolResult, is_error: bool, given: Resolution | None) -> ToolResult:
    """A user is shown their own reply, and not what the hooks made of it for the model."""
    if not (given and given.source) or result.content == given.result.content:
        return result
    if is_error and not given.is_error:
        return replace(result, written=[TextContent(text="The reply did not reach the agent.")])
    return replace(result, written=given.result.content)


def _differ(args: JsonObject | None, other: JsonObject) -> bool:
    """Compares their JSON, since Python takes 1 and True for equal."""
    return args is not other and fingerprint(args) != fingerprint(other)


def fail(step: Step, call_id: str, reason: str) -> None:
    end(step, call_id, ToolResult(content=[TextContent(text=reason)]), is_error=True)


def fail_all(step: Step, reason: str) -> None:
    for call in step.run.open_calls:
        fail(step, call.id, UNKNOWN_OUTCOME if call.begun else reason)


def fail_interrupted(step: Step) -> None:
    """After a takeover: an at-most-once call that had begun is not run again.

    Its outcome is unknown, unless it has deferred, or the job that it began has already sent the result.
    """
    for call in step.run.calls.values():
        if call.begun and not (call.wait or call.ended_wait_id or call.resolution):
            fail(step, call.id, UNKNOWN_OUTCOME)


def runnable(run: Run) -> list[Call]:
    return run.runnable_calls


def end_turn(step: Step) -> None:
    """Add the results in call order, and end the turn."""
    run = step.run
    assert run.answer
    results = [
        ToolResultMessage(
            tool_call_id=call.id,
            tool_name=call.name,
            content=[*_notice_of_edit(call), *previews.as_shown(run, call)],
            details=call.result.details,
            written=call.result.written,
            is_error=call.is_error,
            timestamp=step.now_ms,
        )
        for call in run.calls.values()
        if call.result and call.parent is None
    ]
    for result in results:
        inputs.add_message(step, result)
    step.emit(ev.TurnEnd(message=run.answer, tool_results=results))


def _notice_of_edit(call: Call) -> list[TextContent]:
    """A model that is not told of an edit reports its own arguments as done, or makes the call again."""
    if not call.edited:
        return []
    if not (call.ran_changed or call.begun):  # Then the hooks have refused the new arguments, or never saw them.
        return [TextContent(text="[The approver changed this call's arguments.]\n")]
    return [TextContent(text=f"[The approver changed this call's arguments to {encode(call.args).decode()}]\n")]
