"""An input that a cap or a budget refused stays in the context only for as long as `retry` can take it up.

Otherwise a session that is over its limit would grow with each prompt, timer and sub-agent's answer, and the first
request after the limit is raised would hold them all.
"""

from turnstream.engine import notes
from turnstream.engine.prompt.tokens import failed
from turnstream.engine.step import Step
from turnstream.protocol.messages import AssistantMessage, BashExecutionMessage, UserMessage


def drop_refused(step: Step) -> None:
    """Once another run has opened, drop the refused run's inputs, unless the model had begun to work on them."""
    run, refused = step.state.run, step.state.failed_run
    if not (run and refused and refused.failure and refused.failure.error_code == "budget_exceeded"):
        return
    if run.id == refused.id or run.answer:
        return
    inputs, refusals = [], []
    for entry in reversed(step.state.context):
        message = entry.message
        if isinstance(message, UserMessage) and message.input_id in refused.unanswered:
            inputs.append(entry.seq)
        elif isinstance(message, AssistantMessage) and failed(message):
            refusals.append(entry.seq)
        elif not isinstance(message, BashExecutionMessage):
            break
    if inputs:
        step.note(notes.RefusedDropped(seqs=sorted(inputs + refusals)))
