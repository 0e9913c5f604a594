"""Sub-agents, on both sides, and the effects that pass between sessions."""

from msgspec.structs import replace

from turnstream.engine import notes
from turnstream.engine.fold.rules import add_to_budgets, on
from turnstream.engine.state import NO_USAGE, Report, State


@on
def _effect_owed(state: State, record: notes.EffectOwed) -> None:
    state.effects += (record.effect,)
    if state.task and isinstance(record.effect.body, Report):
        state.task = replace(state.task, has_news=False)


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


@on
def _child_heard(state: State, record: notes.ChildHeard) -> None:
    child = state.children[record.child_id]
    state.children = state.children | {child.id: replace(child, heard_seq=record.seq, usage=record.total)}
    more = record.total - (child.usage or NO_USAGE)
    if state.run and state.run.id == child.run_id:
        add_to_budgets(state, more)
    else:
        state.usage += more


@on
def _child_dismissed(state: State, record: notes.ChildDismissed) -> None:
    state.children = state.children | {record.child_id: replace(state.children[record.child_id], wanted=False)}


@on
def _child_removed(state: State, record: notes.ChildRemoved) -> None:
    state.children = {child_id: child for child_id, child in state.children.items() if child_id != record.child_id}
