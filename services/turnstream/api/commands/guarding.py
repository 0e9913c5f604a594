"""The door into the log for commands: their texts pass `before_log` before anything is stored or derived from them."""

from typing import TypeVar

import msgspec
from msgspec.structs import replace

from turnstream.engine.commands import lifecycle
from turnstream.engine.commands.imported.history import History
from turnstream.engine.state import State
from turnstream.engine.step import Step
from turnstream.engine.validation import validate
from turnstream.protocol import commands as cmd
from turnstream.protocol.errors import CommandError
from turnstream.protocol.replies import AgentInfo
from turnstream.protocol.subjects import NAME
from turnstream.store import Store
from turnstream.store.tables.guards import Guard

W = TypeVar("W", bound=cmd.Write)


async def guard_for(store: Store, state: State, command: cmd.Write) -> Guard:
    """An agent that the command names is about to answer in this session, so its guards count too."""
    named = getattr(command, "agent", None)
    return await store.guards.of(state, *([named] if named and NAME.fullmatch(named) else []))


def admit(step: Step, guard: Guard) -> None:
    """Call this first in a command's decision. The guards were chosen by a state that may have been out of date."""
    if step.state.guarded and not guard.covers(step.state):
        raise CommandError("unavailable", "Another agent has just taken over the session. Send the request again.")
    if guard:
        lifecycle.mark_guarded(step)


async def as_stored(guard: Guard, command: W) -> W:
    if not guard.before_log:
        return command
    stored = await guard.value(command, "result" if isinstance(command, cmd.Resolve) else "input")
    try:
        validate(stored)
    except CommandError as error:
        raise CommandError(error.code, f"{error.message} This is after the agent's before_log hook.") from None
    return stored


async def new_session(store: Store, command: cmd.Create, host: AgentInfo) -> tuple[cmd.Create, History]:
    """A history comes in any program's form, so its texts and files are found only once it has been read."""
    history = History(command)
    guard = store.guards.of_new(State(metadata=command.metadata, tenant=command.tenant), host)
    if not guard.before_log:
        return command, history
    command = await as_stored(guard, replace(command, messages=None, instructions=history.instructions or None))
    messages = await guard.value(list(history.stamped(0, str)), "history")
    history.replace_all(messages, command.instructions or "")
    return replace(command, messages=msgspec.to_builtins(messages) or None), history  # For the request's digest.
