"""Tool calls."""

from msgspec.structs import replace

from turnstream.engine import notes
from turnstream.engine.fold.rules import (
    REMEMBERED,
    change_call,
    fingerprint,
    on,
    remember_answer,
    run_of,
    wake_callers,
)
from turnstream.engine.state import Call, EndedCall, EndedCalls, Resolution, Search, State
from turnstream.protocol import events as ev
from turnstream.protocol.files import CHANGING_FILE_TOOLS
from turnstream.protocol.wire import JsonObject, clip, encode


def request_of(name: str, args: JsonObject) -> str:
    """Equal for two calls that ask for the same."""
    return fingerprint([name, args])


def in_words(name: str, args: JsonObject) -> str:
    return clip(f"{name} {encode(args).decode()}", 300)


@on
def _call_started(state: State, record: ev.ToolExecutionStart) -> None:
    run = run_of(state)
    if parent := record.parent_tool_call_id:
        caller = run.calls[parent]
        key = f"{caller.idempotency_key}.{caller.nested}"
        change_call(state, parent, nested=caller.nested + 1)
        run.nested_calls, run.nested_bytes = run.nested_calls + 1, run.nested_bytes + len(encode(record.args))
    else:
        key = f"{run.batch_key}.{sum(call.parent is None for call in run.calls.values())}"
    call = Call(record.tool_call_id, record.tool_name, record.args, record.args, key, parent)
    run.calls = run.calls | {call.id: replace(call, files_at_start=state.files, started_at=record.time)}


@on
def _durable_begun(state: State, record: notes.DurableBegun) -> None:
    change_call(state, record.tool_call_id, durable=True)
    if record.args is not None:
        change_call(state, record.tool_call_id, args=record.args)


@on
def _parked(state: State, record: notes.Parked) -> None:
    change_call(state, record.tool_call_id, parked=True)
    run_of(state).losses = 0


@on
def _value_given(state: State, record: notes.ValueGiven) -> None:
    change_call(state, record.tool_call_id, form=record.form)


@on
def _call_begun(state: State, record: notes.CallBegun) -> None:
    change_call(state, record.tool_call_id, begun=True)


@on
def _entry_counted(state: State, record: notes.EntryCounted) -> None:
    if call := run_of(state).calls.get(record.tool_call_id):  # In an older log, it may follow its call's end.
        change_call(state, call.id, entries=call.entries + 1)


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
    if not call.parent and call.name in CHANGING_FILE_TOOLS and run_of(state).whole_result_tokens is not None:
        _show_files_to_later_calls(state, call)
    if call.parent:
        _hand_to_caller(state, call, record)
    elif call.nested:
        change_call(state, call.id, ended=EndedCalls(), parked=False)
    run_of(state).losses = 0


def _show_files_to_later_calls(state: State, change: Call) -> None:
    """The calls after a change of files have waited for it, and so begin only now."""
    run = run_of(state)
    later = list(run.calls.values())[list(run.calls).index(change.id) + 1 :]
    run.calls = run.calls | {call.id: replace(call, files_at_start=state.files) for call in later if not call.parent}


def _hand_to_caller(state: State, call: Call, end: ev.ToolExecutionEnd) -> None:
    """A nested call leaves the run's calls when it ends, so that no later step has to look at it or copy it."""
    run, asked = run_of(state), (call.name, call.model_args)
    wake_callers(state, call)
    run.calls = run.calls.copy()
    del run.calls[call.id]
    run.nested_bytes += len(encode(end.result))
    if caller := run.calls.get(call.parent or ""):
        ended = EndedCall(
            call.id,
            request_of(*asked),
            in_words(*asked),
            end.result,
            end.is_error,
            end.time,
            call.form,
            call.changed_files,
        )
        changed = (
            caller.changed_files | call.changed_files if caller.parent and call.changed_files else caller.changed_files
        )
        change_call(state, caller.id, ended=caller.ended.plus(ended), changed_files=changed)
