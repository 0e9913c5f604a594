"""The commands that act on one queued input."""

from msgspec.structs import replace

from turnstream.engine import notes
from turnstream.engine.run import inputs, work
from turnstream.engine.state import Input, State
from turnstream.engine.step import Step
from turnstream.protocol import commands as cmd
from turnstream.protocol import events as ev
from turnstream.protocol import replies
from turnstream.protocol.errors import CommandError
from turnstream.protocol.messages import TextContent


def drop(step: Step, command: cmd.ClearQueue) -> replies.Cleared:
    """Drop queued inputs. If one has joined the conversation meanwhile, refuse, so that nobody takes it for unsent."""
    _queued(step.state, command.input_ids or [])
    return inputs.clear(step, only=command.input_ids)


def edit(step: Step, command: cmd.EditInput) -> None:
    [item] = _queued(step.state, [command.input_id])
    if not command.message.strip():
        raise CommandError("invalid_request", "The `message` is empty. Send some text, or drop the input.")
    others = [block for block in item.message.content if not isinstance(block, TextContent)]
    message = replace(item.message, content=[TextContent(text=command.message), *others])
    inputs.check_room(step.state, message)
    step.emit(ev.InputEdited(message=message, actor=command.actor))
    inputs.update_queues(step, without=[])


def run(step: Step, command: cmd.RunInput, traceparent: str | None) -> replies.Accepted:
    """Start a run with one queued input. The others stay queued, and join this run as they would any other."""
    state, input_id = step.state, command.input_id
    _queued(state, [input_id])
    if state.run or state.summary:
        raise CommandError("busy", f"The session is {work.status(state)}. Wait until it is idle, or abort.")
    step.note(notes.RunOpened(id=step.mint("r"), traceparent=traceparent))
    step.note(notes.InputPromoted(input_id=input_id))
    inputs.update_queues(step, without=[input_id])
    return replies.Accepted(input_id=input_id, run_id=step.run.id, seq=step.state.seq, disposition="started")


def _queued(state: State, input_ids: list[str]) -> list[Input]:
    queued = {item.id: item for item in state.queued}
    for input_id in input_ids:
        if input_id not in queued:
            raise CommandError(
                "conflict",
                f"The input {input_id[:80]!r} is not queued: it has joined the conversation, or was dropped. "
                "get_state lists those that are.",
            )
    return [queued[input_id] for input_id in input_ids]
