"""The values that pass between a script and the worker."""

from typing import Any

import msgspec
from pydantic_monty import MontyClassProxy

from turnstream.agents.tools.results import plain_json
from turnstream.engine.state import EndedCall
from turnstream.protocol.limits import MAX_JSON_VALUES, MAX_NESTING

MAX_CHARS = 4_000_000


def value_of(call: EndedCall) -> Any:
    """What a script is given for a result. It is read from the log, and so is what the hooks have left."""
    text = call.result.text
    if call.form == "details":
        return call.result.details
    if call.form == "json" or (call.form is None and text.startswith(("[", "{"))):
        try:
            return msgspec.json.decode(text or "null")
        except (msgspec.DecodeError, RecursionError):
            pass  # A hook has put words in its place, or it never was JSON.
    return text


def as_json(value: Any) -> Any:
    """A script's value as plain JSON. Raises ValueError.

    A list may hold another many times over, so a value that is small in the sandbox may have no end here.
    """
    items = chars = 0

    def copy(part: Any, depth: int) -> Any:
        nonlocal items, chars
        items, chars = items + 1, chars + (len(part) if isinstance(part, str | bytes) else 0)
        if items > MAX_JSON_VALUES or chars > MAX_CHARS or depth > MAX_NESTING:
            raise ValueError(
                f"A value that leaves a script may have {MAX_CHARS:,} characters and {MAX_JSON_VALUES:,} items, "
                f"nested {MAX_NESTING} deep. Pass less, or write a file."
            )
        if isinstance(part, MontyClassProxy):
            part = part.attributes
        if isinstance(part, dict):
            return {str(copy(key, depth + 1)): copy(item, depth + 1) for key, item in part.items()}
        if isinstance(part, set | frozenset):  # This process orders a set in its own way, and a replay in another.
            return sorted((copy(item, depth + 1) for item in part), key=repr)
        return [copy(item, depth + 1) for item in part] if isinstance(part, list | tuple) else part

    return plain_json(copy(value, 0))
