"""Inputs and their queues."""

from msgspec.structs import replace

from turnstream.engine import notes
from turnstream.engine.fold.rules import on, run_of, take_background_call
from turnstream.engine.state import (
    NO_USAGE,
    Input,
    State,
)
from turnstream.protocol import events as ev


@on
def _accepted(state: State, record: ev.InputAccepted) -> None:
    child_id = (record.message.metadata or {}).get("childId")
    # A caller can write that key too, but a child's own answer comes in the commit that ends its task.
    is_report = isinstance(child_id, str) and not (child_id in state.children and state.children[child_id].wanted)
    call = take_background_call(state, str(child_id)) if is_report else None
    if record.queue == "steer":
        state.steering += (replace(Input.queued(record.message), call=call),)
    elif record.queue == "followUp":
        state.follow_up += (replace(Input.queued(record.message), call=call),)
    else:
        run = run_of(state)
        run.prompt, run.output_schema, run.instructions = (
            Input(record.message, call=call),
            record.output_schema,
            record.instructions,
        )


@on
def _screened(state: State, record: notes.Screened) -> None:
    screened, run = Input.queued(record.message, screened=True), run_of(state)
    if run.prompt and run.prompt.id == screened.id:
        run.prompt = screened
    _replace_queued(state, screened)


@on
def _edited(state: State, record: ev.InputEdited) -> None:
    _replace_queued(state, Input.queued(record.message))  # The hooks have yet to see the new text.


def _replace_queued(state: State, changed: Input) -> None:
    state.steering = tuple(changed if item.id == changed.id else item for item in state.steering)
    state.follow_up = tuple(changed if item.id == changed.id else item for item in state.follow_up)


@on
def _promoted(state: State, record: notes.InputPromoted) -> None:
    run_of(state).prompt = next(item for item in state.queued if item.id == record.input_id)


@on
def _refused_dropped(state: State, record: notes.RefusedDropped) -> None:
    dropped = set(record.seqs)
    state.context = [entry for entry in state.context if entry.seq not in dropped]
    state.failed_run = None


@on
def _queue_updated(state: State, record: ev.QueueUpdate) -> None:
    kept = set(record.input_ids)
    state.steering = tuple(item for item in state.steering if item.id in kept)
    state.follow_up = tuple(item for item in state.follow_up if item.id in kept)


@on
def _input_finished(state: State, record: ev.InputFinished) -> None:
    state.stuck |= record.error_code == "context_overflow"
    run = state.run
    if run and (run.prompt.id if run.prompt else next(iter(run.unanswered), None)) in record.input_ids:
        failed = record.outcome == "failed"
        state.failed_run = replace(run, messages=(), answer=None, calls={}, failure=record) if failed else None
        if state.task and not state.task.answer:
            state.task = replace(state.task, answer=record, has_news=True)
        run.prompt, run.unanswered, run.request = None, (), ""
        run.outcome, run.turns, run.input_usage = record.outcome, 0, NO_USAGE
        run.output_refusals = 0
