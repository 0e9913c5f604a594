"""A shell command's end. It runs at most once, beside any run."""

from turnstream.engine.run import work
from turnstream.engine.step import Step
from turnstream.protocol import events as ev
from turnstream.protocol.messages import BashExecutionMessage


def finish(step: Step, output: str, exit_code: int | None, *, cancelled: bool, truncated: bool = False) -> None:
    assert step.state.shell
    started = step.state.shell.started
    message = BashExecutionMessage(
        command=started.command,
        output=output,
        exit_code=exit_code,
        cancelled=cancelled,
        truncated=truncated,
        exclude_from_context=started.exclude_from_context,
        timestamp=step.now_ms,
    )
    work.release(step, "shell")
    step.emit(ev.BashFinished(message=message, id=started.id))


def finish_unheld(step: Step) -> None:
    """End a command that nobody is running and nobody will."""
    shell = step.state.shell
    if not shell or "shell" in step.state.claims:
        return
    if shell.begun:
        finish(step, "[The worker was lost while this ran. The outcome is unknown.]", None, cancelled=True)
    elif shell.aborted:
        finish(step, "", None, cancelled=True)


def add_outputs(step: Step) -> None:
    for message in step.state.shell_outputs:
        step.emit(ev.MessageAdded(message=message))
