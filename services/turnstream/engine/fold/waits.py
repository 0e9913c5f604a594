"""Waits, approvals among them, and timers."""

from msgspec.structs import replace

from turnstream.engine import notes
from turnstream.engine.fold.rules import change_call, fingerprint, on, remember, remember_answer, run_of, wake_callers
from turnstream.engine.state import Call, EndedWait, State, wait_id_of
from turnstream.protocol import events as ev
from turnstream.protocol.wire import encode

REPORTED_ENDINGS = 100
"""How many ended waits a child keeps for its parent, which shows any older one as aborted."""


@on
def _approval_requested(state: State, record: ev.ApprovalRequested) -> None:
    _open(state, record)


@on
def _wait_started(state: State, record: ev.WaitStarted) -> None:
    _open(state, record)


@on
def _approval_resolved(state: State, record: ev.ApprovalResolved) -> None:
    if call := _close(state, record, record.decision):
        edited, args = record.args is not None, call.args if record.args is None else record.args
        change_call(state, call.id, approved=record.decision == "approved", args=args)
        change_call(state, call.id, edited=edited or call.edited, newly_edited=edited)
        change_call(state, call.id, files_at_start=state.files, started_at=record.time)
        remember_answer(state, record.approval_id, fingerprint(args), fingerprint(record.args))


@on
def _approval_bound(state: State, record: notes.ApprovalBound) -> None:
    change_call(state, record.tool_call_id, meaning=record.meaning)


@on
def _approval_withdrawn(state: State, record: notes.ApprovalWithdrawn) -> None:
    change_call(state, record.tool_call_id, approved=False)


@on
def _denial_held(state: State, record: notes.DenialHeld) -> None:
    change_call(state, record.tool_call_id, resolution=record.resolution)


@on
def _wait_ended(state: State, record: ev.WaitEnded) -> None:
    if call := _close(state, record, record.reason):
        change_call(state, call.id, ended_wait_id=record.wait_id)


@on
def _result_hooked(state: State, record: notes.ResultHooked) -> None:
    change_call(state, record.tool_call_id, hooked=True)


@on
def _resolved(state: State, record: notes.Resolved) -> None:
    change_call(state, record.tool_call_id, resolution=record.resolution)
    if wait_id := run_of(state).calls[record.tool_call_id].ended_wait_id:
        remember_answer(state, wait_id, fingerprint(record.resolution.answer))


def _open(state: State, wait: ev.ApprovalRequested | ev.WaitStarted) -> None:
    if wait.child_id and not (isinstance(wait, ev.WaitStarted) and wait.kind == "agent"):
        state.child_waits = state.child_waits | {wait_id_of(wait): wait}
    else:
        data_bytes = len(encode(wait.data)) if isinstance(wait, ev.WaitStarted) else 0
        change_call(state, wait.tool_call_id, wait=wait, wait_bytes=data_bytes, args=wait.args)
    if state.task and not state.task.answer:
        state.task = replace(state.task, has_news=True)


def _close(state: State, ending: ev.ApprovalResolved | ev.WaitEnded, outcome: str) -> Call | None:
    """Note that a wait has ended. Returns the call that waited, or None if the wait was a child's."""
    wait_id = wait_id_of(ending)
    state.ended_waits = remember(state.ended_waits, wait_id, EndedWait(outcome, child_id=ending.child_id))
    if state.task and not state.task.answer:
        endings = (*state.task.ended_waits, ending)[-REPORTED_ENDINGS:]
        state.task = replace(state.task, has_news=True, ended_waits=endings)
    if ending.child_id:
        state.child_waits = {key: wait for key, wait in state.child_waits.items() if key != wait_id}
        return None
    [call] = [call for call in run_of(state).calls.values() if call.wait and wait_id_of(call.wait) == wait_id]
    change_call(state, call.id, wait=None)
    wake_callers(state, call)
    return call


@on
def _timer_set(state: State, record: ev.TimerSet) -> None:
    state.timers = state.timers | {record.timer_id: record}


@on
def _timer_fired(state: State, record: ev.TimerFired) -> None:
    repeats = state.timers[record.timer_id].cron
    _remove_timer(state, record.timer_id)
    if repeats:
        state.last_ticks = state.last_ticks | {record.timer_id: record.input_id}


@on
def _timer_cancelled(state: State, record: ev.TimerCancelled) -> None:
    _remove_timer(state, record.timer_id)


def _remove_timer(state: State, timer_id: str) -> None:
    state.timers = {key: timer for key, timer in state.timers.items() if key != timer_id}
    state.last_ticks = {key: input_id for key, input_id in state.last_ticks.items() if key != timer_id}
