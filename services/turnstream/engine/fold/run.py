"""How each record changes the state. Nothing here decides anything, or depends on configuration."""

from collections.abc import Callable, Iterable
from hashlib import sha256
from itertools import islice
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from turnstream.engine import notes
from turnstream.engine.history import message_of
from turnstream.engine.prompt.tokens import estimate, failed
from turnstream.engine.state import (
    NO_USAGE,
    Call,
    EndedWait,
    Entry,
    Input,
    PendingHook,
    Remembered,
    Run,
    Shell,
    State,
    Summary,
)
from turnstream.protocol import events as ev
from turnstream.protocol.formats import format_of
from turnstream.protocol.messages import AssistantMessage, Usage, UserMessage
from turnstream.protocol.wire import clip

REMEMBERED = 1_000
REQUEST_CHARS = 4_000

R = TypeVar("R")
V = TypeVar("V")

_RULES: dict[type, Callable[[State, Any], None]] = {}


def apply(state: State, record: notes.Record) -> None:
    """Fold one record into a state that the caller owns."""
    if isinstance(record, ev.LoggedEvent):
        state.seq, state.updated_at = record.seq, record.time
    state.format = max(state.format, format_of(record))
    if rule := _RULES.get(type(record)):
        rule(state, record)


def fold(records: Iterable[notes.Record]) -> State:
    state = State()
    for record in records:
        apply(state, record)
    return state


def _on(rule: Callable[[State, R], None]) -> Callable[[State, R], None]:
    """Register a rule for the type of its `record`."""
    _RULES[rule.__annotations__["record"]] = rule
    return rule


def run_of(state: State) -> Run:
    assert state.run, "this belongs inside a run"
    return state.run


def summary_of(state: State) -> Summary:
    assert state.summary, "this belongs inside a summary"
    return state.summary


def fingerprint(value: object) -> str:
    """Equal for equal JSON, whatever the order of its keys."""
    return sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:16]


def _entry(event: ev.AnyLoggedEvent, request: str = "") -> Entry:
    message = message_of(event)
    assert message
    return Entry(event.seq, message, estimate(message), request)


def _remember(memory: dict[str, V], key: str, value: V) -> dict[str, V]:
    memory = memory | {key: value}
    for oldest in list(islice(memory, max(0, len(memory) - REMEMBERED))):
        del memory[oldest]
    return memory


def _spend(state: State, usage: Usage) -> None:
    state.usage += usage
    if run := state.active_run:
        run.input_usage += usage
        run.tokens += usage.total_tokens


def _change_call(state: State, call_id: str, **changes: Any) -> None:
    run = run_of(state)
    run.calls = run.calls | {call_id: replace(run.calls[call_id], **changes)}


# The session


@_on
def _created(state: State, record: ev.SessionCreated) -> None:
    state.session_id, state.created_at = record.session_id, record.time
    state.agent, state.name, state.key, state.metadata = record.agent, record.name, record.key, record.metadata


@_on
def _forked(state: State, record: ev.SessionForked) -> None:
    state.session_id, state.created_at, state.parent = record.session_id, record.time, record.parent
    state.key = state.run = state.summary = None
    state.steering = state.follow_up = state.shell_outputs = state.hooks = ()
    state.claims, state.requests = {}, {}
    state.closing = state.closed = state.archived = False


@_on
def _imported(state: State, record: ev.SessionImported) -> None:
    state.key = state.key if record.session_id == state.session_id else None  # The original still has it.
    state.session_id, state.archived = record.session_id, False


@_on
def _renamed(state: State, record: ev.SessionInfoChanged) -> None:
    state.name = record.name


@_on
def _thinking_level_changed(state: State, record: ev.ThinkingLevelChanged) -> None:
    state.thinking_level = record.level


@_on
def _model_changed(state: State, record: ev.ModelChanged) -> None:
    state.model = record.model


@_on
def _close_requested(state: State, record: notes.CloseRequested) -> None:
    state.closing = True


@_on
def _closed(state: State, record: ev.SessionClosed) -> None:
    state.closed = True


@_on
def _deleted(state: State, record: ev.SessionDeleted) -> None:
    state.deleted = record


@_on
def _archived(state: State, record: notes.Archived) -> None:
    state.archived = True


@_on
def _woken(state: State, record: notes.Woken) -> None:
    state.archived = False


@_on
def _answered(state: State, record: notes.Answered) -> None:
    state.requests = _remember(state.requests, record.request_id, Remembered(record.digest, record.reply))


# Work


@_on
def _claimed(state: State, record: notes.Claimed) -> None:
    state.claims = state.claims | {record.lane: record.holder}
    state.format_when_claimed = state.format_when_claimed | {record.lane: state.format}
    if record.lane == "shell" and state.shell:
        state.shell = replace(state.shell, begun=True)


@_on
def _released(state: State, record: notes.Released) -> None:
    state.claims = {lane: holder for lane, holder in state.claims.items() if lane != record.lane}
    if record.lane == "turn" and state.run and record.reason != "done":
        state.run.interrupted = True
        state.run.losses += record.reason == "lost"
    if record.lane == "summary" and state.summary:
        state.summary.losses += record.reason == "lost"


@_on
def _hook_due(state: State, record: notes.HookDue) -> None:
    run_id = run_of(state).id if record.hook == "run_end" else None
    state.hooks += (PendingHook(record.hook, record.agent, run_id),)


@_on
def _hook_fired(state: State, record: notes.HookFired) -> None:
    state.hooks = tuple(due for due in state.hooks if (due.hook, due.run_id) != (record.hook, record.run_id))


# Inputs


@_on
def _accepted(state: State, record: ev.InputAccepted) -> None:
    accepted = Input(record.message)
    if record.queue == "steer":
        state.steering += (accepted,)
    elif record.queue == "followUp":
        state.follow_up += (accepted,)
    else:
        run_of(state).prompt = accepted


@_on
def _screened(state: State, record: notes.Screened) -> None:
    screened, run = Input(record.message, screened=True), run_of(state)
    if run.prompt and run.prompt.id == screened.id:
        run.prompt = screened
    state.steering = tuple(screened if item.id == screened.id else item for item in state.steering)
    state.follow_up = tuple(screened if item.id == screened.id else item for item in state.follow_up)


@_on
def _queue_updated(state: State, record: ev.QueueUpdate) -> None:
    kept = set(record.input_ids)
    state.steering = tuple(item for item in state.steering if item.id in kept)
    state.follow_up = tuple(item for item in state.follow_up if item.id in kept)


@_on
def _input_finished(state: State, record: ev.InputFinished) -> None:
    state.stuck |= record.error_code == "context_overflow"
    run = state.run
    if run and (run.prompt.id if run.prompt else next(iter(run.unanswered), None)) in record.input_ids:
        run.prompt, run.unanswered, run.request = None, (), ""
        run.outcome, run.turns, run.input_usage = record.outcome, 0, NO_USAGE


# The run


@_on
def _run_opened(state: State, record: notes.RunOpened) -> None:
    state.run = Run(record.id, state.agent, traceparent=record.traceparent)


@_on
def _run_directed(state: State, record: notes.RunDirected) -> None:
    run = run_of(state)
    if record.guest:
        run.agent, run.guest_token = record.guest.name, record.guest.token
    elif record.agent:
        run.agent, run.guest_token = record.agent, None
    run.model = record.model or run.model
    run.thinking_level = record.thinking_level or run.thinking_level
    run.suspended = False


@_on
def _abort_requested(state: State, record: notes.AbortRequested) -> None:
    run_of(state).abort = record.queue


@_on
def _suspended(state: State, record: ev.RunSuspended) -> None:
    run = run_of(state)
    run.suspended = run.interrupted = True


@_on
def _resumed(state: State, record: ev.RunResumed) -> None:
    run_of(state).interrupted = False


@_on
def _loop_started(state: State, record: ev.AgentStart) -> None:
    run = run_of(state)
    run.phase, run.retry_at = "between", 0


@_on
def _loop_ended(state: State, record: ev.AgentEnd) -> None:
    run = run_of(state)
    run.phase, run.messages = "outside", ()


@_on
def _settled(state: State, record: ev.AgentSettled) -> None:
    run_id, state.run = run_of(state).id, None
    state.hooks = tuple(replace(due, outcome=record.outcome) if due.run_id == run_id else due for due in state.hooks)


@_on
def _message_started(state: State, record: ev.MessageStart) -> None:
    if isinstance(record.message, AssistantMessage):
        run = run_of(state)
        run.phase, run.answer, run.answer_seq, run.answer_is_final = "answering", record.message, record.seq, False


@_on
def _message_ended(state: State, record: ev.MessageEnd) -> None:
    run, message = run_of(state), record.message
    state.context.append(_entry(record))
    run.messages += (message,)
    if isinstance(message, UserMessage):
        run.request_seq = run.request_seq if run.unanswered else record.seq
        run.request = clip(f"{run.request}\n{message.text}".strip(), REQUEST_CHARS)
        run.prompt, run.unanswered = None, (*run.unanswered, message.input_id)
    elif isinstance(message, AssistantMessage):
        run.phase, run.answer = "answered", message
        # The time tells apart two copies of a log that went separate ways after an import.
        run.batch_key = f"{record.session_id}.{record.seq}.{record.time}"
        _spend(state, message.usage)
        if not failed(message):
            run.answer_is_final = not message.tool_calls
            run.turns, run.losses = run.turns + 1, 0
            run.compacted = run.recovering = state.stuck = False


@_on
def _turn_ended(state: State, record: ev.TurnEnd) -> None:
    run = run_of(state)
    run.phase, run.calls = "between", {}


@_on
def _retry_started(state: State, record: ev.AutoRetryStart) -> None:
    run = run_of(state)
    run.retry_attempt, run.retry_at = record.attempt, record.time + record.delay_ms


@_on
def _retry_ended(state: State, record: ev.AutoRetryEnd) -> None:
    run = run_of(state)
    run.retry_attempt = run.retry_at = 0


# Calls


@_on
def _call_started(state: State, record: ev.ToolExecutionStart) -> None:
    run, parent = run_of(state), record.parent_tool_call_id
    position = sum(call.parent == parent for call in run.calls.values())
    key = f"{run.calls[parent].idempotency_key if parent else run.batch_key}.{position}"
    call = Call(record.tool_call_id, record.tool_name, record.args, record.args, key, parent)
    run.calls = run.calls | {call.id: call}


@_on
def _call_begun(state: State, record: notes.CallBegun) -> None:
    _change_call(state, record.tool_call_id, begun=True)


@_on
def _entry_counted(state: State, record: notes.EntryCounted) -> None:
    _change_call(state, record.tool_call_id, entries=run_of(state).calls[record.tool_call_id].entries + 1)


@_on
def _call_ended(state: State, record: ev.ToolExecutionEnd) -> None:
    _change_call(state, record.tool_call_id, result=record.result, is_error=record.is_error)
    if record.args is not None:
        _change_call(state, record.tool_call_id, args=record.args)
    run_of(state).losses = 0


@_on
def _approval_requested(state: State, record: ev.ApprovalRequested) -> None:
    _change_call(state, record.tool_call_id, approval=record, args=record.args)


@_on
def _approval_resolved(state: State, record: ev.ApprovalResolved) -> None:
    for call in run_of(state).calls.values():
        if call.approval and call.approval.approval_id == record.approval_id:
            edited, args = record.args is not None, call.args if record.args is None else record.args
            _change_call(state, call.id, approved=record.decision == "approved", edited=edited, args=args)
            ended = EndedWait(record.decision, (fingerprint(args), fingerprint(record.args)))
            state.ended_waits = _remember(state.ended_waits, record.approval_id, ended)


# Summaries


@_on
def _compaction_started(state: State, record: ev.CompactionStart) -> None:
    state.summary = Summary(record.reason, in_run=state.run is not None)


@_on
def _instructed(state: State, record: notes.CompactionInstructed) -> None:
    summary_of(state).instructions = record.text


@_on
def _compaction_ended(state: State, record: ev.CompactionEnd) -> None:
    if run := state.active_run:
        run.compacted, run.compaction_failed = True, record.result is None
        run.recovering |= record.reason == "overflow"
    if result := record.result:
        request = run.request if run and run.request_seq < result.first_kept_seq else ""
        # The summary that this one replaces comes first, though its seq is past those that it kept.
        kept = [
            entry
            for entry in state.context
            if entry.seq >= result.first_kept_seq and entry.message.role != "compactionSummary"
        ]
        state.context, state.context_since = [_entry(record, request), *kept], record.seq
        _spend(state, result.usage)
    state.summary = None


@_on
def _rewind_started(state: State, record: ev.RewindStarted) -> None:
    state.summary = Summary(None, to_seq=record.to_seq)


@_on
def _restored(state: State, record: notes.ContextRestored) -> None:
    state.context = record.entries.copy()


@_on
def _rewound(state: State, record: ev.SessionRewound) -> None:
    state.context = [entry for entry in state.context if entry.seq <= record.to_seq]
    if record.summary is not None:
        state.context.append(_entry(record))
    _spend(state, record.usage or NO_USAGE)
    state.summary, state.context_since, state.stuck = None, record.seq, False
    state.rewinds += ((record.seq, record.to_seq),)


@_on
def _rewind_failed(state: State, record: ev.RewindFailed) -> None:
    state.summary = None


@_on
def _summary_retry_scheduled(state: State, record: ev.SummarizationRetryScheduled) -> None:
    summary = summary_of(state)
    summary.attempt, summary.retry_at = record.attempt, record.time + record.delay_ms


@_on
def _summary_retry_started(state: State, record: ev.SummarizationRetryAttemptStart) -> None:
    summary_of(state).retry_at = 0


@_on
def _spent(state: State, record: notes.Spent) -> None:
    _spend(state, record.usage)


# The shell


@_on
def _shell_started(state: State, record: ev.BashStarted) -> None:
    state.shell = Shell(record)


@_on
def _shell_abort_requested(state: State, record: notes.ShellAbortRequested) -> None:
    state.shell = state.shell and replace(state.shell, aborted=True)


@_on
def _shell_finished(state: State, record: ev.BashFinished) -> None:
    state.shell, state.shell_outputs = None, (*state.shell_outputs, record.message)


@_on
def _shell_output_added(state: State, record: ev.MessageAdded) -> None:
    state.shell_outputs = state.shell_outputs[1:]
    state.context.append(_entry(record))
