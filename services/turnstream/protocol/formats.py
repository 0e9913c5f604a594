"""Since which stored format each record type and field exists.

A commit's `v` is the highest format among the records and fields that it uses, and a process refuses a session with a
commit newer than its own `FORMAT`. So whatever an older process must not overlook is marked where it is defined:

    class TimerSet(LoggedEvent, ...):
        since_format: ClassVar[int] = 2

    args: Annotated[JsonObject | None, since(2)] = None

What only informs, and can be skipped without changing any decision, is marked with format 1. A field that has its
default value is not stored, and so does not count.
"""

from functools import cache
from typing import Annotated, Any, NamedTuple, get_args, get_origin

from msgspec import Meta, Struct, structs

FORMAT = 3
"""The newest format that this version reads and writes."""


def since(format_number: int) -> Meta:
    return Meta(extra={"since": format_number})


def format_of(value: object) -> int:
    """The lowest format whose processes can act on this record correctly."""
    if isinstance(value, list | tuple):
        return max(map(format_of, value), default=1)
    if not isinstance(value, Struct):
        return 1
    needed, fields = _marks(type(value))
    for name, default, field_format in fields:
        if (inner := getattr(value, name)) != default:
            needed = max(needed, field_format, format_of(inner))
    return needed


def marked_format(hint: Any) -> int | None:
    """The format that a field's annotation names, if it names one."""
    marks = hint.__metadata__ if get_origin(hint) is Annotated else ()
    return next(
        (mark.extra["since"] for mark in marks if isinstance(mark, Meta) and mark.extra and "since" in mark.extra), None
    )


class _Field(NamedTuple):
    name: str
    default: object
    since_format: int


@cache
def _marks(kind: type[Struct]) -> tuple[int, list[_Field]]:
    """The type's own format, and only those fields that can raise it, so that most records cost nothing to check."""
    fields = [
        _Field(field.name, field.default, marked_format(field.type) or 1)
        for field in structs.fields(kind)
        if _may_be_newer(field.type)
    ]
    return getattr(kind, "since_format", 1), fields


def _may_be_newer(hint: Any) -> bool:
    if isinstance(hint, type) and issubclass(hint, Struct):
        return _marks(hint) != (1, [])
    return (marked_format(hint) or 1) > 1 or any(map(_may_be_newer, get_args(hint)))
