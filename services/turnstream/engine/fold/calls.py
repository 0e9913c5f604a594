"""Tool calls and their approvals."""

from turnstream.engine import notes
from turnstream.engine.fold.rules import change_call, fingerprint, on, remember, run_of
from turnstream.engine.state import (
    Call,
    EndedWait,
    State,
)
from turnstream.protocol import events as ev


@on
def _call_started(state: State, record: ev.ToolExecutionStart) -> None:
    run, parent = run_of(state), record.parent_tool_call_id
    position = sum(call.parent == parent for call in run.calls.values())
    key = f"{run.calls[parent].idempotency_key if parent else run.batch_key}.{position}"
    call = Call(record.tool_call_id, record.tool_name, record.args, record.args, key, parent)
    run.calls = run.calls | {call.id: call}


@on
def _call_begun(state: State, record: notes.CallBegun) -> None:
    change_call(state, record.tool_call_id, begun=True)


@on
def _entry_counted(state: State, record: notes.EntryCounted) -> None:
    change_call(state, record.tool_call_id, entries=run_of(state).calls[record.tool_call_id].entries + 1)


@on
def _call_ended(state: State, record: ev.ToolExecutionEnd) -> None:
    change_call(state, record.tool_call_id, result=record.result, is_error=record.is_error)
    if record.args is not None:
        change_call(state, record.tool_call_id, args=record.args)
    run_of(state).losses = 0


@on
def _approval_requested(state: State, record: ev.ApprovalRequested) -> None:
    change_call(state, record.tool_call_id, approval=record, args=record.args)


@on
def _approval_resolved(state: State, record: ev.ApprovalResolved) -> None:
    for call in run_of(state).calls.values():
        if call.approval and call.approval.approval_id == record.approval_id:
            edited, args = record.args is not None, call.args if record.args is None else record.args
            change_call(state, call.id, approved=record.decision == "approved", edited=edited, args=args)
            ended = EndedWait(record.decision, (fingerprint(args), fingerprint(record.args)))
            state.ended_waits = remember(state.ended_waits, record.approval_id, ended)
