"""Reading what a newer version wrote. Clients outlive services, so what they do not know they pass on.

- A new enum value stays the string that it is.
- A new type of event, message or content block becomes an `Unknown...` value, with its own tag and fields.
- A new field of a known type is in the `raw` of the event or reply.

msgspec converts everything that it can. Only a value that it refuses is taken apart here.
This is for readers alone: code that decides something from a record must decode it strictly.
"""

import re
from functools import cache, lru_cache
from types import UnionType
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin

import msgspec

from turnstream.protocol.wire import JsonObject, Wire

Value = TypeVar("Value")
WireValue = TypeVar("WireValue", bound=Wire)

_FIELD_NAME = re.compile(r"[a-z][A-Za-z0-9_]*")

_fallbacks: list[type[Wire]] = []
_fields_of = cache(msgspec.structs.fields)


def fallback(kind: type[WireValue]) -> type[WireValue]:
    """Mark the class that stands for every unknown tag among the subclasses of its base."""
    _fallbacks.append(kind)
    return kind


def read(fields: JsonObject, kind: type[WireValue]) -> WireValue:
    """Like `msgspec.convert`, but tolerant. A missing field or a wrong JSON type is still a `ValidationError`."""
    value: WireValue = _convert(fields, kind)
    return with_raw(value, fields)


def read_reply(fields: JsonObject, kind: type[Value]) -> Value:
    """As `read`, and the items of a page, such as sessions or messages, get their own `raw` too."""
    reply: Value = _convert(fields, kind)
    if isinstance(reply, Wire):
        for name, wire_name in zip(reply.__struct_fields__, reply.__struct_encode_fields__, strict=True):
            items = getattr(reply, name)
            if isinstance(items, list) and items and isinstance(items[0], Wire):
                for item, item_fields in zip(items, fields[wire_name], strict=True):
                    with_raw(item, item_fields)
        with_raw(reply, fields)
    return reply


def read_unknown(fields: JsonObject, kind: type[WireValue]) -> WireValue:
    """An instance of a fallback class that has these fields, so that it encodes as the object that came."""
    tag_field = str(kind.__struct_config__.tag_field)
    if not isinstance(tag := fields.get(tag_field), str):
        raise msgspec.ValidationError(f"Object missing required field `{tag_field}`")
    subclass = _subclass(kind, tag, tuple(fields))
    return with_raw(cast(WireValue, msgspec.convert(fields, subclass)), fields)


def with_raw(value: WireValue, fields: JsonObject) -> WireValue:
    vars(value)["raw"] = fields
    return value


def _convert(value: Any, annotation: Any) -> Any:
    try:
        return msgspec.convert(value, annotation)
    except msgspec.ValidationError:
        options = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
        for option in options:
            if isinstance(value, str) and get_origin(option) is Literal:
                return value
            if isinstance(value, list) and get_origin(option) is list:
                return [_convert(item, get_args(option)[0]) for item in value]
        kinds = [option for option in options if get_origin(option) is None and issubclass(option, Wire)]
        if isinstance(value, dict) and (converted := _convert_object(value, kinds)) is not None:
            return converted
        raise


def _convert_object(value: JsonObject, kinds: list[type[Wire]]) -> Wire | None:
    """Convert field by field, into the kind that has the object's tag, or else into those kinds' fallback."""
    for kind in kinds:
        config = kind.__struct_config__
        if config.tag_field is None or value.get(config.tag_field, config.tag) == config.tag:
            fields = _fields_of(kind)
            if any(field.required and field.encode_name not in value for field in fields):
                return None
            present = [field for field in fields if field.encode_name in value]
            return kind(**{field.name: _convert(value[field.encode_name], field.type) for field in present})
    for unknown in _fallbacks:
        if any(issubclass(kind, unknown.__bases__) for kind in kinds):
            return read_unknown(value, unknown)
    return None


@lru_cache(maxsize=256)
def _subclass(base: type[Wire], tag: str, wire_names: tuple[str, ...]) -> type[msgspec.Struct]:
    """A field whose name cannot be an attribute of its own is left to `raw`."""
    names = {re.sub("([A-Z])", r"_\1", name).lower(): name for name in wire_names if _FIELD_NAME.fullmatch(name)}
    fields = [(name, Any, msgspec.field(name=wire)) for name, wire in names.items() if not hasattr(base, name)]
    # Pickle finds a class by its name, and this one has none of its own.
    namespace = {"__reduce__": lambda self: (read_unknown, (self.raw, base))}
    return msgspec.defstruct(
        base.__name__,
        fields,
        bases=(base,),
        module=base.__module__,
        tag=tag,
        frozen=True,
        kw_only=True,
        namespace=namespace,
    )
