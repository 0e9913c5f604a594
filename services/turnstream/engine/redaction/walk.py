"""Visiting every string of a record.

The record's type says what each string is. It is text unless it is an enum's value or is named here, so a field that is
added later is searched with no change to this file. So is all of a field or a record that this version does not know.
Whatever is unchanged is returned as the very same object.
"""

import re
from collections.abc import Callable
from functools import cache
from operator import is_
from typing import Any, Protocol, cast

from msgspec import Struct, inspect

from turnstream.engine import notes
from turnstream.engine.state import SendCommand
from turnstream.protocol.commands import ClientTool
from turnstream.protocol.messages import File, ImageContent, ProviderStep, ToolCall
from turnstream.protocol.wire import JsonObject

_IDENTIFIER = re.compile(
    r"(.*_)?(ids?|type|signature|hash|version)|agent|tenant|key|token|holder|target|api|model|tool_name|names|origin"
    r"|result_of|cron|timezone|traceparent|blob|digest|binding|before|was|now|edition|rules|defaults"
)
"""Fields that other records or other tables refer to, or that a program has to parse."""

_NOT_TEXT = {
    (ToolCall, "name"),
    (ClientTool, "name"),
    (ProviderStep, "name"),
    (SendCommand, "name"),
    (ImageContent, "data"),
    # The visitor's `struct` deals with these, and `traces.py` with the last.
    (File, "data"),
    (SendCommand, "fields"),
    (notes.Answered, "reply"),
    (notes.RequestRecorded, "edits"),
}
_STAMP = frozenset({"type", "sessionId", "runId", "seq", "time"})


class Visitor(Protocol):
    def text(self, text: str) -> str: ...

    def path(self, path: str) -> str: ...

    def identifier(self, name: str, value: str) -> None: ...

    def struct(self, kind: type, before: JsonObject, after: JsonObject) -> JsonObject:
        """Has the last word on an object, whose strings have been visited."""

    def whole_message(self, fields: JsonObject, walk: "Walk") -> JsonObject:
        """Walks the message, unless it knows the result already."""


Walk = Callable[[Any, Visitor], Any]


def walk_record(record: JsonObject, visitor: Visitor) -> JsonObject:
    if kind := notes.RECORD_TYPES.get(record["type"]):
        return walk_as(kind, record, visitor)
    return with_changes(record, {name: walk_json(record[name], visitor) for name in record.keys() - _STAMP})


def walk_as(kind: type[Struct], fields: JsonObject, visitor: Visitor) -> JsonObject:
    return cast(JsonObject, _walk_for_struct(kind)(fields, visitor))


def walk_json(value: Any, visitor: Visitor) -> Any:
    """JSON of a user's or a model's own. Its keys are text too, and so are the digits of its numbers."""
    if isinstance(value, str):
        return visitor.text(value)
    if isinstance(value, list | tuple):
        return _same_or([walk_json(item, visitor) for item in value], value)
    if isinstance(value, dict):
        copy, changed = {}, False
        for key, item in value.items():
            new_key, new_item = visitor.text(key), walk_json(item, visitor)
            while new_key is not key and (new_key in copy or new_key in value):
                new_key += "_"
            copy[new_key], changed = new_item, changed or new_key is not key or new_item is not item
        return copy if changed else value
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value if (new := visitor.text(digits := str(value))) is digits else new
    return value


def with_changes(fields: JsonObject, changes: JsonObject, without: tuple[str, ...] = ()) -> JsonObject:
    copy = {name: value for name, value in (fields | changes).items() if name not in without}
    return fields if copy == fields else copy


def _same_or(new: list[Any], old: Any) -> Any:
    return old if all(map(is_, new, old)) else new


@cache
def _walk_for_struct(kind: type[Struct]) -> Walk:
    info = inspect.type_info(kind)
    assert isinstance(info, inspect.StructType)
    walks: dict[str, Walk | None] = {info.tag_field: None} if info.tag_field else {}
    for field in info.fields:
        skipped = (kind, field.name) in _NOT_TEXT or field.name in ("session_id", "run_id")
        walks[field.encode_name] = None if skipped else _walk_for(field.type, _for_strings(field))

    def walk(fields: JsonObject, visitor: Visitor) -> JsonObject:
        after = fields
        for name, value in fields.items():
            if (inner := walks.get(name, walk_json)) and (new := inner(value, visitor)) is not value:
                after = after | {name: new}
        return visitor.struct(kind, fields, after)

    if info.tag_field == "role":
        return lambda fields, visitor: visitor.whole_message(fields, walk)
    return walk


def _for_strings(field: inspect.Field) -> Walk:
    def identifier(value: str, visitor: Visitor) -> str:
        visitor.identifier(field.encode_name, value)
        return value

    if _IDENTIFIER.fullmatch(field.name):
        return identifier
    if field.name in ("path", "paths"):
        return lambda value, visitor: visitor.path(value)
    return lambda value, visitor: visitor.text(value)


def _walk_for(info: inspect.Type, strings: Walk) -> Walk | None:
    """None for a type that holds no text."""
    match info:
        case inspect.Metadata():
            return _walk_for(info.type, strings)
        case inspect.StrType():
            return strings
        case inspect.StructType():
            has_text = any(_walk_for(field.type, strings) for field in info.fields)
            return _walk_for_struct(info.cls) if has_text else None
        case inspect.CollectionType():
            if not (each := _walk_for(info.item_type, strings)):
                return None
            return lambda items, visitor: _same_or([each(item, visitor) for item in items], items)
        case inspect.DictType() if not isinstance(info.value_type, inspect.AnyType):
            if not (inner := _walk_for(info.value_type, strings)):
                return None
            return lambda old, visitor: with_changes(old, {key: inner(old[key], visitor) for key in old})
        case inspect.UnionType():
            return _walk_for_union(info, strings)
        case inspect.LiteralType() | inspect.IntType() | inspect.FloatType() | inspect.BoolType() | inspect.NoneType():
            return None
    return walk_json


def _walk_for_union(info: inspect.UnionType, strings: Walk) -> Walk | None:
    by_tag: dict[object, Walk] = {}
    by_type: dict[type, Walk] = {}
    tag_field = None
    for member in info.types:
        member = member.type if isinstance(member, inspect.Metadata) else member
        if isinstance(member, inspect.StructType) and member.tag_field:
            tag_field, by_tag[member.tag] = member.tag_field, _walk_for_struct(member.cls)
        elif found := _walk_for(member, strings):
            is_object = isinstance(member, inspect.StructType | inspect.DictType)
            shapes = (dict,) if is_object else (str,) if isinstance(member, inspect.StrType) else (list, tuple)
            by_type |= dict.fromkeys(shapes, found)

    def walk(value: Any, visitor: Visitor) -> Any:
        if tag_field and isinstance(value, dict):
            return by_tag.get(value.get(tag_field), walk_json)(value, visitor)
        return inner(value, visitor) if (inner := by_type.get(type(value))) else value

    return walk if by_tag or by_type else None
