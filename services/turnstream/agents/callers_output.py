"""Output whose schema came with a prompt, and is therefore checked in a child process.

`owner` is the tenant, or else the session, whose share of those processes the check uses.
"""

import functools

import msgspec

from turnstream.agents.calling import CallFailed
from turnstream.agents.child_processes import ChildProcesses, OverLimit
from turnstream.agents.output import Output, spec_for
from turnstream.engine.answers import Answer
from turnstream.engine.outputs import Reader, Reading
from turnstream.protocol.errors import CommandError
from turnstream.protocol.messages import ToolCall, text_of
from turnstream.protocol.tools import FINAL_RESULT
from turnstream.protocol.wire import JsonObject, encode

CHECK_S = 5.0
_checkers = ChildProcesses(preloaded=["jsonschema"])


class CallersOutput:
    def __init__(self, schema: JsonObject, owner: str | None = None) -> None:
        self.schema, self.spec, self._owner = schema, spec_for(schema), owner

    async def reader_for(self, answer: Answer) -> Reader | None:
        """The engine cannot wait, so all that it may ask about this answer is checked beforehand."""
        calls = [block for block in answer.content if isinstance(block, ToolCall)]
        offers: list[str | JsonObject] = [call.arguments for call in calls if call.name == FINAL_RESULT]
        if not calls:
            offers = [text_of(answer.content)]
        if answer.failure or not offers:
            return None
        try:
            readings = await _check(self.schema, offers, self._owner)
        except CommandError as error:
            readings = [Reading(problem=f"The output could not be checked. {error}")] * len(offers)
        return _Checked(offers, readings)


async def check_output_schema(schema: JsonObject, owner: str | None = None) -> None:
    await _check(schema, [], owner)


class _Checked:
    def __init__(self, offers: list[str | JsonObject], readings: list[Reading]) -> None:
        self._readings = dict(zip(map(encode, offers), readings, strict=True))

    def from_arguments(self, args: JsonObject) -> Reading:
        return self._readings[encode(args)]

    def from_text(self, text: str) -> Reading:
        [reading] = self._readings.values()
        return reading


async def _check(schema: JsonObject, offers: list[str | JsonObject], owner: str | None) -> list[Reading]:
    try:
        return await _checkers.call(_read, encode(schema), offers, limit_s=CHECK_S, owner=owner)
    except CallFailed as error:
        raise CommandError("unavailable", f"The process that checks `outputSchema` failed: {error}") from None
    except OverLimit:
        cause = f"Checking it takes over {CHECK_S:g} s, or too much memory. Simplify it, above all its patterns"
    except ValueError as error:
        cause = str(error)
    raise CommandError("invalid_request", f"`outputSchema` cannot be used. {cause}.")


def _read(schema: bytes, offers: list[str | JsonObject]) -> list[Reading]:
    output = _output_of(schema)
    return [output.from_text(one) if isinstance(one, str) else output.from_arguments(one) for one in offers]


@functools.lru_cache(maxsize=256)
def _output_of(schema: bytes) -> Output:
    return Output(msgspec.json.decode(schema))
