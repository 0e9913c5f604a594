"""The table of rules, and what several rules share."""

from collections.abc import Callable
from datetime import UTC, datetime
from hashlib import sha256
from itertools import islice
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from turnstream.engine.fold.history import message_of
from turnstream.engine.prompt.tokens import estimate
from turnstream.engine.state import (
    NO_USAGE,
    Call,
    Entry,
    Run,
    State,
    Summary,
)
from turnstream.protocol import events as ev
from turnstream.protocol.messages import ToolCall, Usage

REMEMBERED = 1_000
"""How many answered requests, and how many ended waits, a session remembers in order to know a repeat."""

R = TypeVar("R")
V = TypeVar("V")

RULES: dict[type, list[Callable[[State, Any], None]]] = {}


def on(rule: Callable[[State, R], None]) -> Callable[[State, R], None]:
    """Register a rule for the type of its `record`. A type's rules apply in the order of their modules' names."""
    RULES.setdefault(rule.__annotations__["record"], []).append(rule)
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


def entry_of(event: ev.AnyLoggedEvent, request: str = "") -> Entry:
    message = message_of(event)
    assert message
    return Entry(event.seq, message, estimate(message), request)


def remember(memory: dict[str, V], key: str, value: V) -> dict[str, V]:
    memory = memory | {key: value}
    for oldest in list(islice(memory, max(0, len(memory) - REMEMBERED))):
        del memory[oldest]
    return memory


def remember_answer(state: State, wait_id: str, *fingerprints: str) -> None:
    """Note which answers would only repeat the one that ended this wait."""
    if ended := state.ended_waits.get(wait_id):
        state.ended_waits = state.ended_waits | {wait_id: replace(ended, same_answers=fingerprints)}


def month_of(time_ms: int) -> str:
    return f"{datetime.fromtimestamp(time_ms // 1000, UTC):%Y-%m}"


def spend(state: State, usage: Usage) -> None:
    """Count a model call that the session made itself, toward its budgets and its tenant's spend."""
    add_to_budgets(state, usage)
    if state.tenant and usage != NO_USAGE:
        month = month_of(state.updated_at)
        state.spent = state.spent | {month: state.spent.get(month, NO_USAGE) + usage}


def add_to_budgets(state: State, usage: Usage) -> None:
    state.usage += usage
    if run := state.active_run:
        run.input_usage += usage
        add_to_origin(state, run.origin, usage)


def add_to_origin(state: State, origin: str, usage: Usage) -> None:
    state.origin_usage = state.origin_usage | {origin: state.origin_usage.get(origin, NO_USAGE) + usage}


def take_background_call(state: State, child_id: str) -> ToolCall | None:
    state.background_calls = state.background_calls.copy()
    return state.background_calls.pop(child_id, None)


def wake_callers(state: State, call: Call) -> None:
    """The call has ended or can go on, so the durable tools above it have to run again."""
    while caller := run_of(state).calls.get(call.parent or ""):
        if caller.parked:
            change_call(state, caller.id, parked=False)
        call = caller


def change_call(state: State, call_id: str, **changes: Any) -> None:
    run = run_of(state)
    run.calls = run.calls | {call_id: replace(run.calls[call_id], **changes)}
