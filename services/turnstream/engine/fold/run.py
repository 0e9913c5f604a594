"""A run, its turns and its retries."""

from msgspec.structs import replace

from turnstream.engine import notes
from turnstream.engine.fold.rules import entry_of, on, run_of, spend
from turnstream.engine.prompt.tokens import failed
from turnstream.engine.state import (
    Run,
    State,
)
from turnstream.protocol import events as ev
from turnstream.protocol.messages import AssistantMessage, UserMessage
from turnstream.protocol.tools import FINAL_RESULT
from turnstream.protocol.wire import clip

REQUEST_CHARS = 4_000

_KEPT_BY_RETRY = (
    "agent",
    "guest_token",
    "model",
    "thinking_level",
    "client_tools",
    "output_schema",
    "instructions",
    "prompt",
    "unanswered",
    "request",
    "request_seq",
)
"""The fields that say who answers, and which inputs. The counts of turns, tokens and attempts begin again."""


@on
def _run_opened(state: State, record: notes.RunOpened) -> None:
    state.run = Run(record.id, state.agent, traceparent=record.traceparent)


@on
def _run_directed(state: State, record: notes.RunDirected) -> None:
    run = run_of(state)
    if record.guest:
        run.agent, run.guest_token = record.guest.name, record.guest.token
    elif record.agent:
        run.agent, run.guest_token = record.agent, None
    run.model = record.model or run.model
    run.thinking_level = record.thinking_level or run.thinking_level
    run.suspended = False


@on
def _tools_offered(state: State, record: notes.ToolsOffered) -> None:
    run_of(state).client_tools = tuple(record.tools)


@on
def _retried(state: State, record: ev.RunRetried) -> None:
    run, failed_run, state.failed_run = run_of(state), state.failed_run, None
    assert failed_run
    for field in _KEPT_BY_RETRY:
        setattr(run, field, getattr(failed_run, field))


@on
def _abort_requested(state: State, record: notes.AbortRequested) -> None:
    run_of(state).abort = record.queue


@on
def _suspended(state: State, record: ev.RunSuspended) -> None:
    run = run_of(state)
    run.suspended = run.interrupted = True


@on
def _resumed(state: State, record: ev.RunResumed) -> None:
    run_of(state).interrupted = False


@on
def _loop_started(state: State, record: ev.AgentStart) -> None:
    run = run_of(state)
    run.phase, run.retry_at = "between", 0


@on
def _loop_ended(state: State, record: ev.AgentEnd) -> None:
    run = run_of(state)
    run.phase, run.messages = "outside", ()


@on
def _settled(state: State, record: ev.AgentSettled) -> None:
    run_id, state.run, state.last_outcome = run_of(state).id, None, record.outcome
    if state.failed_run and (state.failed_run.id != run_id or record.outcome != "failed"):
        state.failed_run = None
    state.hooks = tuple(replace(due, outcome=record.outcome) if due.run_id == run_id else due for due in state.hooks)


@on
def _message_started(state: State, record: ev.MessageStart) -> None:
    if isinstance(record.message, AssistantMessage):
        run = run_of(state)
        run.phase, run.answer, run.answer_seq, run.answer_is_final = "answering", record.message, record.seq, False
        run.output, run.has_output = None, False


@on
def _message_ended(state: State, record: ev.MessageEnd) -> None:
    run, message = run_of(state), record.message
    state.context.append(entry_of(record))
    run.messages += (message,)
    if isinstance(message, UserMessage):
        run.asked_at = run.asked_at if run.unanswered else message.timestamp
        run.request_seq = run.request_seq if run.unanswered else record.seq
        run.request = clip(f"{run.request}\n{message.text}".strip(), REQUEST_CHARS)
        run.prompt, run.unanswered = None, (*run.unanswered, message.input_id)
    elif isinstance(message, AssistantMessage):
        run.phase, run.answer = "answered", message
        # The time tells apart two copies of a log that went separate ways after an import.
        run.batch_key = f"{record.session_id}.{record.seq}.{record.time}"
        spend(state, message.usage)
        if not failed(message):
            run.answer_is_final = not (message.tool_calls or message.paused)
            run.turns, run.all_turns, run.losses = run.turns + 1, run.all_turns + 1, 0
            run.compacted = run.recovering = state.stuck = False


@on
def _turn_ended(state: State, record: ev.TurnEnd) -> None:
    run = run_of(state)
    if run.has_output:
        # The output was written before the results came, so it cannot know of a failure.
        others = [call for call in run.calls.values() if call.parent is None and call.name != FINAL_RESULT]
        run.answer_is_final = not any(call.is_error for call in others)
    run.phase, run.calls = "between", {}
    run.nested_calls = run.nested_bytes = 0


@on
def _retry_started(state: State, record: ev.AutoRetryStart) -> None:
    run = run_of(state)
    run.failing_since = run.failing_since if run.retry_attempt else record.time
    run.retry_attempt, run.retry_at = record.attempt, record.time + record.delay_ms


@on
def _retry_ended(state: State, record: ev.AutoRetryEnd) -> None:
    run = run_of(state)
    run.retry_attempt = run.retry_at = 0
