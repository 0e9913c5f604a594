"""How each record changes the state. Nothing here decides anything, or depends on configuration.

Each module of this package registers its rules when it is imported.
"""

from collections.abc import Iterable

from turnstream.engine import notes
from turnstream.engine.fold import (  # noqa: F401
    calls,
    children,
    files,
    inputs,
    memory,
    outputs,
    recording,
    run,
    session,
    shell,
    summaries,
    tree,
    waits,
)
from turnstream.engine.fold.rules import RULES, fingerprint, run_of, summary_of
from turnstream.engine.state import State
from turnstream.protocol import events as ev
from turnstream.protocol.formats import format_of

__all__ = ["apply", "fingerprint", "fold", "run_of", "summary_of"]


def apply(state: State, record: notes.Record) -> None:
    """Fold one record into a state that the caller owns."""
    if isinstance(record, ev.LoggedEvent):
        state.seq, state.updated_at = record.seq, record.time
    state.format = max(state.format, format_of(record))
    for rule in RULES.get(type(record), ()):
        rule(state, record)


def fold(records: Iterable[notes.Record]) -> State:
    state = State()
    for record in records:
        apply(state, record)
    return state
