"""Shell commands."""

from msgspec.structs import replace

from turnstream.engine import notes
from turnstream.engine.fold.rules import entry_of, on
from turnstream.engine.state import (
    Shell,
    State,
)
from turnstream.protocol import events as ev


@on
def _shell_started(state: State, record: ev.BashStarted) -> None:
    state.shell = Shell(record)


@on
def _shell_abort_requested(state: State, record: notes.ShellAbortRequested) -> None:
    state.shell = state.shell and replace(state.shell, aborted=True)


@on
def _shell_finished(state: State, record: ev.BashFinished) -> None:
    state.shell, state.shell_outputs = None, (*state.shell_outputs, record.message)


@on
def _shell_output_added(state: State, record: ev.MessageAdded) -> None:
    state.shell_outputs = state.shell_outputs[1:]
    state.context.append(entry_of(record))
