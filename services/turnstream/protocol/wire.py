"""JSON in and out, and the base of every wire type."""

import json
import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, TypeVar, cast

import msgspec

from turnstream.protocol.errors import CommandError
from turnstream.protocol.limits import MAX_JSON_VALUES, MAX_NESTING

JsonObject = dict[str, Any]
_Items = TypeVar("_Items", bound=Sequence[Any])

encode = msgspec.json.encode


class Wire(msgspec.Struct, frozen=True, kw_only=True, rename="camel", omit_defaults=True, dict=True):
    """Fields are camelCase on the wire, and absent options are left out."""

    @cached_property
    def raw(self) -> JsonObject:
        """As a JSON object. That of an event or reply from the client has the fields of newer versions too."""
        fields: JsonObject = msgspec.to_builtins(self)
        return fields


def valid_text(text: str) -> str:
    """Replace lone surrogates, which have no UTF-8 form."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def valid_json(value: Any, depth: int = 0) -> Any:
    """Copy parsed JSON with its text made valid. Refuses nesting that other readers would choke on."""
    if isinstance(value, str):
        return valid_text(value)
    if not isinstance(value, dict | list | tuple):
        return value
    if depth >= MAX_NESTING:
        raise _too_deep()
    if isinstance(value, dict):
        return {valid_text(str(key)): valid_json(item, depth + 1) for key, item in value.items()}
    return [valid_json(item, depth + 1) for item in value]


def parse_object(data: bytes | str) -> JsonObject:
    """Read a JSON object from outside: a request, a tool's reply, a model's arguments. Empty means `{}`."""
    check_value_count(data)
    try:
        # The standard parser accepts an escaped lone surrogate, which msgspec refuses.
        value = json.loads(data.strip() or "{}", parse_float=_finite, parse_constant=_finite)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise CommandError("invalid_request", f"Not valid JSON: {error}. Send one JSON object, in UTF-8.") from None
    if not isinstance(value, dict):
        raise CommandError("invalid_request", f"Expected a JSON object, got {type(value).__name__}.")
    result: JsonObject = valid_json(value)
    return result


def check_value_count(data: bytes | str) -> None:
    """Refuse JSON of too many values before any is built: `[],` is 3 bytes of text, and takes over 60 of memory."""
    if len(data) <= 2 * MAX_JSON_VALUES:  # A value and its comma take two characters at least.
        return
    text = data if isinstance(data, str) else data.decode(json.detect_encoding(data), "replace")
    if _count_values(text) <= MAX_JSON_VALUES:
        return
    # That count took in the commas and brackets inside strings, so count again with each string emptied.
    unescaped = text.replace("\\\\", "").replace('\\"', "")
    too_many_strings = unescaped.count('"') > 4 * MAX_JSON_VALUES  # A value may have a key, and each has two quotes.
    if too_many_strings or _count_values('""'.join(unescaped.split('"')[::2])) > MAX_JSON_VALUES:
        raise CommandError(
            "too_large", f"The JSON holds more than {MAX_JSON_VALUES:,} values. Send fewer, or send them as one string."
        )


def clip(text: str, limit_chars: int) -> str:
    """Shorten text from the middle, and say so in it."""
    if len(text) <= limit_chars:
        return text
    half = limit_chars // 2
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[len(text) - half :]}"


def split(items: _Items, size: int) -> list[_Items]:
    """Cut bytes or a list into pieces of this size. The last may be shorter."""
    return [cast(_Items, items[start : start + size]) for start in range(0, len(items), size)]


def _count_values(text: str) -> int:
    """Every value but the outermost follows a comma, or the bracket that opens its list or object."""
    return 1 + text.count(",") + text.count("[") - text.count("[]") + text.count("{") - text.count("{}")


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:40]} is not a finite number")
    return number


def _too_deep() -> CommandError:
    return CommandError("too_large", f"The JSON nests deeper than {MAX_NESTING} levels. Flatten it.")


def strings_in(value: object) -> Iterator[str]:
    """Every string in a JSON value, without the keys of its objects."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)
