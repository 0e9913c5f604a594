"""A memory is a session with files and no runs. Its `key` is its name, and other sessions mount it at `/memory`."""

from turnstream.engine.state import State
from turnstream.engine.step import Step
from turnstream.protocol import commands as cmd
from turnstream.protocol import events as ev
from turnstream.protocol.errors import CommandError
from turnstream.protocol.limits import MAX_MEMORY_BYTES

AGENT = "_memory"
"""Every session names an agent. No worker is ever asked for this one."""

_TAKEN = ("write_file", "delete_file", "delete", "redact")


def create(step: Step, session_id: str, name: str, tenant: str | None) -> None:
    step.emit(ev.SessionCreated(session_id=session_id, agent=AGENT, key=name, tenant=tenant, memory=True))


def check_command(state: State, command: cmd.Write) -> None:
    if state.memory and not any(cmd.SESSION_COMMANDS.get(name) is type(command) for name in _TAKEN):
        raise CommandError(
            "invalid_request", f"This is a memory, which has only files. It can be changed by {', '.join(_TAKEN)}."
        )


def check_room(state: State, path: str, size: int) -> None:
    old = state.files.get(path)
    if state.memory and state.files.size_bytes - (old.size if old else 0) + size > MAX_MEMORY_BYTES:
        raise memory_full()


def memory_full() -> CommandError:
    return CommandError("too_large", f"A memory's files may have {MAX_MEMORY_BYTES:,} bytes. Delete or shorten some.")
