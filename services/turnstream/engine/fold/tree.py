"""Which run each piece of work descends from, and the permits of those that share a budget.

A run's *origin* is the run that a caller started, and whose budget it uses. That is the run itself, unless a
sub-agent's report or a tool's timer has started it.
"""

from msgspec.structs import replace

from turnstream.engine import notes
from turnstream.engine.fold.rules import on, run_of
from turnstream.engine.state import Permit, State
from turnstream.protocol import events as ev
from turnstream.protocol.messages import AssistantMessage, UserMessage


@on
def _run_opened(state: State, record: notes.RunOpened) -> None:
    if state.task and not state.task_origin:
        state.task_origin = record.id
        run_of(state).unattended, run_of(state).start_at = state.task.unattended, state.task.start_at
    elif state.queued:
        _take_up(state, state.queued[0].id)


@on
def _accepted(state: State, record: ev.InputAccepted) -> None:
    input_id, is_task = record.message.input_id, bool(state.task and not state.task.answer and not record.queue)
    if input_id in state.input_origins:
        if not record.queue:
            _take_up(state, input_id)
    elif not is_task:
        _attend(state)


@on
def _promoted(state: State, record: notes.InputPromoted) -> None:
    _attend(state)


@on
def _retried(state: State, record: ev.RunRetried) -> None:
    _attend(state)


def _take_up(state: State, input_id: str) -> None:
    run = run_of(state)
    run.follows, run.unattended = state.input_origins.get(input_id), _is_link(state, input_id)


def _is_link(state: State, input_id: str) -> bool:
    return state.input_origins.get(input_id, input_id) != input_id


def _attend(state: State) -> None:
    """A caller has spoken, so the run is theirs from here on."""
    state.chain_paid_until = 0
    if run := state.run:
        if run.follows and run.phase != "answering" and not state.summary:
            _end_own_permit(state)  # It was asked of another run's budget.
        run.follows, run.unattended, run.start_at = None, False, 0


@on
def _message_ended(state: State, record: ev.MessageEnd) -> None:
    message = record.message
    if isinstance(message, UserMessage) and _is_link(state, message.input_id):
        run_of(state).unattended = True
    elif isinstance(message, AssistantMessage) and message.error_kind != "overflow":  # Then the summary takes it over.
        _end_own_permit(state)


@on
def _compaction_ended(state: State, record: ev.CompactionEnd) -> None:
    _end_own_permit(state)


@on
def _settled(state: State, record: ev.AgentSettled) -> None:
    _end_own_permit(state)
    _tell_parent(state)
    if state.input_origins:
        queued = {item.id for item in state.queued}
        state.input_origins = {key: origin for key, origin in state.input_origins.items() if key in queued}
    going_on = state.origins_going_on
    state.origin_usage = {origin: usage for origin, usage in state.origin_usage.items() if origin in going_on}
    state.budget_began_at = {origin: at for origin, at in state.budget_began_at.items() if origin in going_on}


@on
def _input_caused(state: State, record: notes.InputCaused) -> None:
    state.input_origins = state.input_origins | {record.input_id: record.origin}


@on
def _timer_caused(state: State, record: notes.TimerCaused) -> None:
    state.timer_origins = state.timer_origins | {record.timer_id: record.origin}
    state.budget_began_at = {record.origin: state.timers[record.timer_id].time} | state.budget_began_at


@on
def _budget_renewed(state: State, record: notes.BudgetRenewed) -> None:
    state.origin_usage = {origin: usage for origin, usage in state.origin_usage.items() if origin != record.origin}
    state.budget_began_at = state.budget_began_at | {record.origin: record.at}


@on
def _timer_set(state: State, record: ev.TimerSet) -> None:
    _forget_timer(state, record.timer_id)


@on
def _timer_cancelled(state: State, record: ev.TimerCancelled) -> None:
    _forget_timer(state, record.timer_id)
    _tell_parent(state)


@on
def _timer_fired(state: State, record: ev.TimerFired) -> None:
    # Each message of a caller's timer is an origin of its own.
    origin = state.timer_origins.get(record.timer_id, record.input_id)
    state.input_origins = state.input_origins | {record.input_id: origin}
    _forget_timer(state, record.timer_id)


def _forget_timer(state: State, timer_id: str) -> None:
    state.timer_origins = {key: origin for key, origin in state.timer_origins.items() if key != timer_id}


@on
def _chain_linked(state: State, record: notes.ChainLinked) -> None:
    state.chain_paid_until = record.paid_until


@on
def _permit_asked(state: State, record: notes.PermitAsked) -> None:
    state.permits = state.permits | {record.permit.call.id: record.permit}


@on
def _permit_decided(state: State, record: notes.PermitDecided) -> None:
    permit = replace(state.permits[record.id], status=record.status, refusal=record.refusal)
    state.permits = state.permits | {record.id: permit}
    if record.status == "passed":
        _tell_parent(state)


@on
def _permits_ended(state: State, record: notes.PermitsEnded) -> None:
    _end_permits(state, [state.permits[key] for key in record.ids])


@on
def _child_removed(state: State, record: notes.ChildRemoved) -> None:
    _end_permits(state, [permit for permit in state.permits.values() if permit.child_id == record.child_id])


@on
def _forked(state: State, record: ev.SessionForked) -> None:
    state.permits, state.timer_origins, state.input_origins, state.origin_usage = {}, {}, {}, {}
    state.budget_began_at = {}


@on
def _imported(state: State, record: ev.SessionImported) -> None:
    _end_own_permit(state)  # Its answer may have come after the export, so the run asks again.


def _end_own_permit(state: State) -> None:
    if permit := state.own_permit:
        _end_permits(state, [permit])


def _end_permits(state: State, ended: list[Permit]) -> None:
    ids = {permit.call.id for permit in ended}
    state.permits = {key: permit for key, permit in state.permits.items() if key not in ids}
    _tell_parent(state)


def _tell_parent(state: State) -> None:
    if state.task and state.task.shares_budget:
        state.task = replace(state.task, has_news=True)
