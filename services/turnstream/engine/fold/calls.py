"""Tool calls."""

from turnstream.engine import notes
from turnstream.engine.fold.rules import REMEMBERED, change_call, fingerprint, on, remember_answer, run_of
from turnstream.engine.state import (
    Call,
    Resolution,
    Search,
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
def _tools_found(state: State, record: notes.ToolsFound) -> None:
    state.searches = (*state.searches, Search(state.seq, record.names))[-REMEMBERED:]


@on
def _call_ended(state: State, record: ev.ToolExecutionEnd) -> None:
    change_call(state, record.tool_call_id, result=record.result, is_error=record.is_error, result_seq=record.seq)
    if record.args is not None:
        change_call(state, record.tool_call_id, args=record.args, ran_changed=True)
    call = run_of(state).calls[record.tool_call_id]
    if call.ended_wait_id and not call.hooked:
        remember_answer(state, call.ended_wait_id, fingerprint(Resolution(record.result, record.is_error).answer))
    run_of(state).losses = 0
