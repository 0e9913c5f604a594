"""A run's output as a Python type. pydantic is slow to import, so only a caller that gives a type loads it."""

from functools import lru_cache
from typing import TYPE_CHECKING, Any

from turnstream.client.values import RunFailed
from turnstream.protocol.errors import CommandError
from turnstream.protocol.wire import JsonObject, clip, encode

if TYPE_CHECKING:
    from pydantic import TypeAdapter


def schema_of(kind: Any) -> JsonObject:
    try:
        return _described(kind)[1]
    except (TypeError, NameError, RuntimeError) as error:
        cause = str(error).split(". ")[0]
        raise CommandError(
            "invalid_request",
            f"`output_type` gives no schema: {cause}. Use a type that pydantic can read from JSON. "
            "A JSON Schema goes in RunControls(output_schema=).",
        ) from None


def typed_output(kind: Any, output: Any, run_id: str) -> Any:
    try:
        return _described(kind)[0].validate_json(encode(output), by_name=True)
    except ValueError as error:
        raise RunFailed(
            f"The run completed, but `output_type` refuses its output: {clip(str(error), 2_000)}\n"
            "Give the agent the same output_type, so that the model is told what the type's validators refuse.",
            "model_error",
            run_id,
        ) from error


@lru_cache(maxsize=256)
def _described(kind: Any) -> "tuple[TypeAdapter[Any], JsonObject]":
    from pydantic import TypeAdapter

    adapter = TypeAdapter(kind)
    return adapter, adapter.json_schema()
