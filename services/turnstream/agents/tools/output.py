"""The shape that a run's answer must have: how the model is told of it, and how an answer is checked."""

import re
from contextlib import suppress
from typing import Any

import msgspec
import pydantic

from turnstream.agents.calling.containment import describe
from turnstream.agents.tools.results import plain_json
from turnstream.agents.tools.schemas import Problems, Schema, check_references, listed
from turnstream.engine.run.outputs import Reading
from turnstream.protocol.errors import CommandError
from turnstream.protocol.tools import FINAL_RESULT, ToolSpec
from turnstream.protocol.wire import JsonObject, check_value_count, encode, valid_json

WRAPPER = "result"
"""A tool's arguments are an object, so any other output is given as the argument of this name."""

_DESCRIPTION = "Give your final answer. Always end your work by calling this, once and by itself, and not with text."
_DEFINITIONS = ("$defs", "definitions")
_HOLD_NAMED_SCHEMAS = (*_DEFINITIONS, "properties", "patternProperties", "dependentSchemas", "dependencies")
_HOLD_DATA = ("const", "enum", "default", "examples")
_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)


class Output:
    """Made from a JSON Schema, or by `of_type` from a type that pydantic can read. Raises ValueError for a bad one."""

    def __init__(self, schema: JsonObject, adapter: pydantic.TypeAdapter[Any] | None = None) -> None:
        self.schema = schema
        self._checker = adapter or Schema(schema, of_output=True)
        if not adapter:
            check_references(schema)
        self._wrapped = not _describes_an_object(schema, schema)
        self.spec = spec_for(schema)

    @classmethod
    def of_type(cls, kind: Any) -> "Output":
        try:
            adapter = pydantic.TypeAdapter(kind)
            return cls(plain_json(adapter.json_schema()), adapter)
        except (pydantic.PydanticUserError, NameError, TypeError) as error:
            cause = describe(error).split(". ")[0]
            raise ValueError(f"It gives no schema: {cause}. Use a type that pydantic can read from JSON") from None

    def from_arguments(self, args: JsonObject) -> Reading:
        if self._wrapped and WRAPPER not in args:
            return Reading(problem=f"Give the answer as the argument {WRAPPER!r}.")
        return self._read(args[WRAPPER] if self._wrapped else args)

    def from_text(self, text: str) -> Reading:
        text = text.strip()
        reading = self._from_json_text(text)
        # Text that is no JSON may be output as it stands, if the type is a string or one of a few words.
        if reading.problem and self._wrapped and text and not (bare := self._read(text)).problem:
            return bare
        return (
            Reading(problem=f"{reading.problem}\nGive the answer by calling {FINAL_RESULT}.")
            if reading.problem
            else reading
        )

    def _from_json_text(self, text: str) -> Reading:
        fenced = _FENCED.fullmatch(text)
        try:
            check_value_count(text)
            value = valid_json(msgspec.json.decode(fenced[1] if fenced else text))
        except (CommandError, msgspec.DecodeError, RecursionError):
            return Reading(problem="Plain text cannot be taken as the answer.")
        wrapped = self._wrapped and isinstance(value, dict) and value.keys() == {WRAPPER}
        return self.from_arguments(value) if wrapped else self._read(value)

    def _read(self, value: Any) -> Reading:
        problems: Problems
        if isinstance(self._checker, Schema):
            problems = self._checker.problems(value)
        else:
            try:
                value, problems = _to_log(self._checker, value), []
            except pydantic.ValidationError as error:
                problems = [(detail["loc"], detail["msg"]) for detail in error.errors()]
            except BaseException as error:  # A user's validator may raise anything.
                problems = [((), describe(error))]
        return Reading(problem=listed("The output is not valid:", problems, "output")) if problems else Reading(value)


def _to_log(adapter: pydantic.TypeAdapter[Any], given: Any) -> Any:
    """JSON of which the caller's type makes just what it makes of the model's. Raises what the type raises.

    The type's own dump is preferred, as it has the defaults filled in. But a validator may convert a unit, and a
    serialiser may hide a field. The dump would then be read as another value, so the model's JSON stays as it is.
    """
    parsed = adapter.validate_json(encode(given))
    with suppress(Exception):
        dumped = plain_json(adapter.dump_python(parsed, mode="json", by_alias=True, round_trip=True, warnings=False))
        if dumped == given or adapter.validate_json(encode(dumped)) == parsed:
            return dumped
    return given


def spec_for(schema: JsonObject) -> ToolSpec:
    arguments = schema if _describes_an_object(schema, schema) else _as_one_argument(schema)
    return ToolSpec(name=FINAL_RESULT, description=_DESCRIPTION, schema=arguments)


def _describes_an_object(schema: Any, root: JsonObject) -> bool:
    if isinstance(schema, dict) and isinstance(reference := schema.get("$ref"), str):
        place, _, name = reference.removeprefix("#/").partition("/")
        definitions = root.get(place)
        target = definitions.get(name) if isinstance(definitions, dict) else None
        return isinstance(target, dict) and target.get("type") == "object"
    if not isinstance(schema, dict):
        return False
    if "type" in schema or "properties" in schema:
        return bool(schema.get("type", "object") == "object")
    parts = [part for keyword in ("anyOf", "oneOf", "allOf") for part in schema.get(keyword, ())]
    return bool(parts) and all(_describes_an_object(part, root) for part in parts)


def _as_one_argument(schema: JsonObject) -> JsonObject:
    """Definitions stay at the top, which is where references look for them."""
    schema = _with_moved_references(schema)
    top = {key: schema[key] for key in ("$schema", "$id", *_DEFINITIONS) if key in schema}
    inner = {key: value for key, value in schema.items() if key not in top}
    return {"type": "object", "properties": {WRAPPER: inner}, "required": [WRAPPER]} | top


def _with_moved_references(schema: Any, *, is_root: bool = True) -> Any:
    """References to the schema's root, or to a part of it, follow it to its place under the wrapper."""
    if isinstance(schema, list):
        return [_with_moved_references(one, is_root=False) for one in schema]
    if not isinstance(schema, dict) or ("$id" in schema and not is_root):  # Under an $id, `#` is that subschema.
        return schema
    moved = dict(schema)
    for keyword, value in schema.items():
        if keyword == "$ref" and isinstance(value, str):
            start, _, path = value.partition("/")
            if start == "#" and path.partition("/")[0] not in _DEFINITIONS:
                moved[keyword] = f"#/properties/{WRAPPER}{value[1:]}"
        elif keyword in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
            moved[keyword] = {name: _with_moved_references(one, is_root=False) for name, one in value.items()}
        elif keyword not in _HOLD_DATA:
            moved[keyword] = _with_moved_references(value, is_root=False)
    return moved
