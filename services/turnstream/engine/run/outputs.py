"""Typed output: the answer of a run that has a schema is data, given through the tool `final_result` or as text."""

from typing import Any, NamedTuple, Protocol

from turnstream.engine import notes
from turnstream.engine.run import calls
from turnstream.engine.state import Run
from turnstream.engine.step import Step
from turnstream.protocol import events as ev
from turnstream.protocol.messages import AssistantMessage, TextContent, ToolCall, ToolResult
from turnstream.protocol.tools import FINAL_RESULT
from turnstream.protocol.wire import JsonObject

MAX_CORRECTIONS = 3
"""How often output that is not valid goes back to the model, for one input."""


class Reading(NamedTuple):
    """The output, or what is wrong with it, in words for the model."""

    output: Any = None
    problem: str | None = None


class OutputReader(Protocol):
    def from_arguments(self, args: JsonObject) -> Reading: ...

    def from_text(self, text: str) -> Reading: ...


def take(step: Step, answer: AssistantMessage, reader: OutputReader) -> None:
    """Take the output of an answer whose calls have been started. One that only calls other tools has none yet."""
    if not answer.tool_calls:
        _conclude(step, reader.from_text(answer.text), None)
    elif offers := [call for call in answer.tool_calls if call.name == FINAL_RESULT]:
        for call in offers:
            if step.run.has_output:
                calls.fail(step, call.id, "Not taken: an earlier call of this answer gave the result.")
            elif not (reading := _end_call(step, call, reader, alone=len(offers) == len(answer.tool_calls))).problem:
                _conclude(step, reading, call.id)
        if not step.run.has_output:
            _conclude(step, reading, call.id)


def given_up(run: Run) -> str | None:
    """Why the model is not asked for its output again, if it is not."""
    if run.output_refusals <= MAX_CORRECTIONS:
        return None
    return f"The model gave no valid output in {run.output_refusals} attempts. The last: {run.output_problem}"


def _end_call(step: Step, call: ToolCall, reader: OutputReader, *, alone: bool) -> Reading:
    if not_run := step.run.calls[call.id].result:
        return Reading(problem=not_run.text)
    reading = reader.from_arguments(call.arguments)
    taken = "Taken." if alone else "Taken, unless another call of this answer fails. In that case, give it again."
    result = ToolResult(content=[TextContent(text=reading.problem or taken)])
    calls.end(step, call.id, result, is_error=bool(reading.problem))
    return reading


def _conclude(step: Step, reading: Reading, call_id: str | None) -> None:
    if reading.problem:
        will_retry = step.run.output_refusals < MAX_CORRECTIONS
        step.emit(ev.OutputRefused(error_message=reading.problem, will_retry=will_retry, tool_call_id=call_id))
    else:
        step.note(notes.OutputGiven(output=reading.output))
