"""The texts in a command, a message or any JSON, which are what `before_log` is shown.

Every field counts unless it is named here, so that a field which is added later is covered too.
"""

import re
from collections.abc import Callable
from functools import cache
from typing import Any, Literal, TypeVar, get_args, get_origin

from msgspec import Struct, structs

from turnstream.protocol import commands as cmd
from turnstream.protocol import messages as msg

T = TypeVar("T")

Source = Literal["input", "history", "result", "error", "file", "request", "metadata", "actor"]

# These name something, and would name something else if they were changed.
_IDENTIFIER = re.compile(
    r"(.*_)?(ids?|agent|guest|tenant|key|api|model|mime_type|custom_type|tool_name|signature|hash)"
    r"|binding|agent_version|cron|timezone|upload|path"
)
_AS_GIVEN: set[tuple[type, str]] = {
    (cmd.ClientTool, "name"),
    (cmd.Redact, "text"),  # It is looked for, and not stored.
    (msg.ToolCall, "name"),
    (msg.ProviderStep, "name"),
}
_OWN_SOURCE: dict[str, Source] = {"metadata": "metadata", "actor": "actor"}
LONG_NUMBER = 1_000_000
"""From here on, a number in JSON may be that of a card, an account or a telephone."""


def changed(value: T, source: Source, text: Callable[[Source, str], str], file: Callable[[msg.File], msg.File]) -> T:
    """A copy in which each text and each file is what these functions make of it."""

    def visit(value: Any, source: Source, *, in_json: bool = False) -> Any:
        match value:
            case str() if value:
                return text(source, value)
            case int() if in_json and abs(value) >= LONG_NUMBER:
                return value if (digits := text(source, str(value))) == str(value) else digits
            case list() | tuple():
                return type(value)(visit(item, source, in_json=True) for item in value)
            case dict():
                return visit_object(value, source)
            case msg.File():
                return file(structs.replace(value, name=visit(value.name, source)))
            case Struct() if not isinstance(value, msg.ImageContent):
                fields = {
                    name: visit(getattr(value, name), _OWN_SOURCE.get(name, source), in_json=is_json)
                    for name, is_json in _text_fields(type(value)).items()
                }
                return structs.replace(value, **fields)
        return value

    def visit_object(fields: dict[str, Any], source: Source) -> dict[str, Any]:
        copy: dict[str, Any] = {}
        for key, item in fields.items():
            match source, key, item:
                case "metadata", "viaToken", True:  # The gateway's marks, by which it finds a message again.
                    copy[key] = item
                case "metadata", "frontEnd", dict():
                    copy[key] = {
                        name: one if name in ("id", "attempt") else visit(one, source) for name, one in item.items()
                    }
                case _:
                    name = visit(key, source)
                    # Two keys may be masked alike, and neither value must be lost.
                    copy[f"{name} {len(copy) + 1}" if name in copy else name] = visit(item, source, in_json=True)
        return copy

    copy: T = visit(value, source)
    return copy


def found_in(value: object, source: Source) -> tuple[list[tuple[Source, str]], list[str]]:
    """Each text with its source, and the `data` of each file, once."""
    texts: dict[tuple[Source, str], None] = {}
    files: dict[str, None] = {}
    changed(
        value,
        source,
        lambda source, text: texts.setdefault((source, text)) or text,
        lambda file: files.setdefault(file.data) or file,
    )
    return list(texts), [data for data in files if data]


@cache
def _text_fields(kind: type[Struct]) -> dict[str, bool]:
    """The fields that can hold text, each with whether it takes any JSON."""
    return {
        field.name: field.type is Any
        for field in structs.fields(kind)
        if not (_IDENTIFIER.fullmatch(field.name) or (kind, field.name) in _AS_GIVEN or _is_choice(field.type))
    }


def _is_choice(hint: object) -> bool:
    return get_origin(hint) is Literal or any(map(_is_choice, get_args(hint)))
