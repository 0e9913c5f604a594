"""Typed output."""

from turnstream.engine import notes
from turnstream.engine.fold.rules import on, run_of
from turnstream.engine.prompt.tokens import estimate
from turnstream.engine.state import Entry, State
from turnstream.protocol import events as ev
from turnstream.protocol.messages import TextContent, UserMessage


@on
def _output_given(state: State, record: notes.OutputGiven) -> None:
    run = run_of(state)
    run.output, run.has_output = record.output, True


@on
def _output_refused(state: State, record: ev.OutputRefused) -> None:
    run = run_of(state)
    run.output_refusals, run.output_problem, run.answer_is_final = run.output_refusals + 1, record.error_message, False
    # A call has its result to carry the correction. Text needs a message, which only the model sees.
    if record.will_retry and not record.tool_call_id:
        message = UserMessage(content=[TextContent(text=record.error_message)], input_id="", timestamp=record.time)
        state.context.append(Entry(record.seq, message, estimate(message)))
