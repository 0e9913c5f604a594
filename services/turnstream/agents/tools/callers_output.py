"""Checking an answer's output without holding up other sessions.

A schema that came with a prompt is always checked in a child process, and an agent's own whenever that may be slow.
"""

import functools
from contextlib import suppress

import msgspec

from turnstream.agents.calling.child_processes import OverLimit
from turnstream.agents.calling.containment import CallFailed
from turnstream.agents.tools.output import Output, spec_for
from turnstream.agents.tools.quick_checks import TooSlow, quickly
from turnstream.agents.tools.schemas import CHECK_S, checkers
from turnstream.engine.run.answers import Answer
from turnstream.engine.run.outputs import OutputReader, Reading
from turnstream.protocol.errors import CommandError
from turnstream.protocol.messages import ToolCall, text_of
from turnstream.protocol.tools import FINAL_RESULT
from turnstream.protocol.wire import JsonObject, encode


class CallersOutput:
    def __init__(self, schema: JsonObject) -> None:
        self.schema, self.spec = schema, spec_for(schema)


async def reader_for(output: Output | CallersOutput, answer: Answer) -> OutputReader | None:
    """The engine cannot wait, so all that it may ask about this answer is checked beforehand."""
    calls = [block for block in answer.content if isinstance(block, ToolCall)]
    offers: list[str | JsonObject] = [call.arguments for call in calls if call.name == FINAL_RESULT]
    if not calls:
        offers = [text_of(answer.content)]
    if answer.failure or not offers:
        return None
    if isinstance(output, Output):
        with suppress(TooSlow), quickly():
            return _Checked(offers, _readings(output, offers))
    try:
        readings = await _check(output.schema, offers)
    except CommandError as error:
        readings = [Reading(problem=f"The output could not be checked. {error}")] * len(offers)
    return _Checked(offers, readings)


async def check_output_schema(schema: JsonObject) -> None:
    await _check(schema, [])


class _Checked:
    def __init__(self, offers: list[str | JsonObject], readings: list[Reading]) -> None:
        self._readings = dict(zip(map(encode, offers), readings, strict=True))

    def from_arguments(self, args: JsonObject) -> Reading:
        return self._readings[encode(args)]

    def from_text(self, text: str) -> Reading:
        [reading] = self._readings.values()
        return reading


async def _check(schema: JsonObject, offers: list[str | JsonObject]) -> list[Reading]:
    try:
        return await checkers.call(_read, encode(schema), offers, limit_s=CHECK_S)
    except CallFailed as error:
        raise CommandError("unavailable", f"The process that checks `outputSchema` failed: {error}") from None
    except OverLimit:
        cause = f"Checking it takes over {CHECK_S:g} s, or too much memory. Simplify it, above all its patterns"
    except ValueError as error:
        cause = str(error)
    raise CommandError("invalid_request", f"`outputSchema` cannot be used. {cause}.")


def _read(schema: bytes, offers: list[str | JsonObject]) -> list[Reading]:
    return _readings(_output_of(schema), offers)


def _readings(output: Output, offers: list[str | JsonObject]) -> list[Reading]:
    return [output.from_text(one) if isinstance(one, str) else output.from_arguments(one) for one in offers]


@functools.lru_cache(maxsize=256)
def _output_of(schema: bytes) -> Output:
    return Output(msgspec.json.decode(schema))
