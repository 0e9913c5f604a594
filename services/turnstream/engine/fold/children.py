"""Sub-agents, on both sides, and the effects that pass between sessions."""

from msgspec.structs import replace

from turnstream.engine import notes
from turnstream.engine.fold.rules import add_to_origin, on, run_of, take_background_call
from turnstream.engine.state import NO_USAGE, Report, SendCommand, State
from turnstream.protocol.messages import ToolCall


@on
def _effect_owed(state: State, record: notes.EffectOwed) -> None:
    state.effects += (record.effect,)
    if state.task and isinstance(record.effect.body, Report):
        state.task = replace(state.task, has_news=False)
        if state.task.shares_budget:
            # With the time in it, it goes on rising after the import of an earlier export.
            state.revision = max(state.revision + 1, record.effect.owed_at)
    elif isinstance(record.effect.body, SendCommand) and record.effect.body.name == "close":
        state.children_closed += 1


@on
def _effects_delivered(state: State, record: notes.EffectsDelivered) -> None:
    state.effects = tuple(effect for effect in state.effects if effect.id not in record.ids)


@on
def _task_given(state: State, record: notes.TaskGiven) -> None:
    state.task = record.task


@on
def _child_added(state: State, record: notes.ChildAdded) -> None:
    state.children = state.children | {record.child.id: record.child}
    state.child_ids += (record.child.id,)
    if not record.child.wait_id:
        call = run_of(state).calls[record.child.call_id]
        started = ToolCall(id=call.id, name=call.name, arguments=call.args)
        state.background_calls = state.background_calls | {record.child.id: started}


@on
def _child_heard(state: State, record: notes.ChildHeard) -> None:
    child = state.children[record.child_id]
    heard = replace(child, heard_seq=record.seq, heard_revision=record.revision, usage=record.total)
    state.children = state.children | {child.id: heard}
    more = record.total - (child.usage or NO_USAGE)
    state.usage += more
    add_to_origin(state, child.charged_to, more)
    if (run := state.active_run) and run.id == child.run_id:
        run.input_usage += more


@on
def _child_dismissed(state: State, record: notes.ChildDismissed) -> None:
    _stop_wanting(state, record.child_id)
    take_background_call(state, record.child_id)


@on
def _child_lingers(state: State, record: notes.ChildLingers) -> None:
    state.budget_began_at = {state.children[record.child_id].charged_to: state.updated_at} | state.budget_began_at
    _stop_wanting(state, record.child_id)


def _stop_wanting(state: State, child_id: str) -> None:
    state.children = state.children | {child_id: replace(state.children[child_id], wanted=False)}


@on
def _child_removed(state: State, record: notes.ChildRemoved) -> None:
    state.children = {child_id: child for child_id, child in state.children.items() if child_id != record.child_id}
