"""The schemas of the wire types. msgspec describes what they would accept; this corrects it to what is sent."""

import inspect
from collections.abc import Iterable
from typing import Any, get_args

import msgspec

from turnstream.protocol import events
from turnstream.protocol.commands import Command
from turnstream.protocol.replies import EventPage
from turnstream.protocol.wire import JsonObject, Wire

PROTOCOL_VERSION = "1"

_NULL = {"type": "null"}


class Definitions:
    """Collects the types that one document refers to, under `prefix`."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._kinds: dict[str, type[Wire]] = {}
        self._unions: dict[str, JsonObject] = {}

    def ref(self, *kinds: type[Wire]) -> JsonObject:
        """A schema that any of these types meets."""
        self._kinds.update({kind.__name__: kind for kind in kinds})
        refs = [{"$ref": self._prefix + kind.__name__} for kind in kinds]
        return refs[0] if len(refs) == 1 else {"anyOf": refs}

    def union(self, name: str, kinds: Iterable[type[Wire]]) -> JsonObject:
        self._unions[name] = self.ref(*kinds)
        return {"$ref": self._prefix + name}

    def logged_event(self) -> JsonObject:
        return self.union("LoggedEvent", get_args(events.AnyLoggedEvent))

    def live_event(self) -> JsonObject:
        return self.union("LiveEvent", get_args(events.AnyLiveEvent))

    def fields(self, kind: type[Wire]) -> JsonObject:
        """The schema of each field of a flat type."""
        _, schemas = msgspec.json.schema_components([kind])
        return {name: _without_null(_tidy(field)) for name, field in schemas[kind.__name__]["properties"].items()}

    def all(self) -> JsonObject:
        paged = [self.logged_event(), self.ref(events.EventStub)] if EventPage in self._kinds.values() else []
        _, schemas = msgspec.json.schema_components(self._kinds.values(), ref_template=self._prefix + "{name}")
        known = {
            kind.__name__: kind for kind in _descendants(Wire) if kind.__module__.startswith("turnstream.protocol")
        }
        found = {name: _as_sent(known[name], _tidy(schema)) for name, schema in schemas.items()}
        if paged:  # Untyped in Python, so that newer events pass through.
            found[EventPage.__name__]["properties"]["events"]["items"] = {"anyOf": paged}
        return dict(sorted((found | self._unions).items()))


def summary(kind: type[Wire]) -> str:
    return inspect.cleandoc(kind.__doc__ or "")


def _as_sent(kind: type[Wire], schema: JsonObject) -> JsonObject:
    if issubclass(kind, Command):
        return schema
    fields = schema["properties"] = {name: _without_null(field) for name, field in schema["properties"].items()}
    if issubclass(kind, events.Event):
        always = {"sessionId", "time", "seq"}
    elif kind.__struct_config__.omit_defaults:
        always = {field.encode_name for field in msgspec.structs.fields(kind) if field.default_factory is int}
    else:
        always = set(fields)
    for name in always & set(fields):
        fields[name].pop("default", None)
    schema["required"] = [name for name in fields if name in always or name in schema["required"]]
    if kind is events.MessageUpdate:
        del fields["message"]
    return schema


def _without_null(field: JsonObject) -> JsonObject:
    """An absent option is left out, and never sent as null."""
    if _NULL not in field.get("anyOf", ()):
        return field
    options = [option for option in field["anyOf"] if option != _NULL]
    return options[0] if len(options) == 1 else {"anyOf": options}


def _tidy(schema: JsonObject) -> JsonObject:
    """Keep to what every dialect and validator understands alike."""
    tidied: dict[str, Any] = {}
    for keyword, value in schema.items():
        match keyword:
            case "discriminator":  # Not JSON Schema, and OpenAPI and AsyncAPI each give it another form.
                continue
            case "default" if value is None:
                continue
            case "pattern":  # Only Python's `$` matches before a last newline, and RE2 has no lookahead.
                value = value.removesuffix(r"(?!\n)")
            case "properties":
                value = {name: _tidy(field) for name, field in value.items()}
            case "anyOf":
                value = [_tidy(option) for option in value]
            case "items":
                value = _tidy(value)
        tidied[keyword] = value
    if "enum" in tidied:  # Code generators want the type beside it.
        return {"type": "string"} | tidied
    return tidied


def _descendants(base: type[Wire]) -> list[type[Wire]]:
    return [kind for child in base.__subclasses__() for kind in (child, *_descendants(child))]
