"""The JSON Schema files. Each stands alone, so that a validator needs no other."""

from typing import get_args

from turnstream.protocol.commands import REPLIES, ROOT_COMMANDS, SESSION_COMMANDS
from turnstream.protocol.events import EventStub
from turnstream.protocol.messages import Message
from turnstream.protocol.replies import ErrorReply, Reference
from turnstream.protocol.wire import JsonObject
from turnstream.schemas.definitions import Definitions

_PREFIX = "#/$defs/"


def json_schemas() -> dict[str, JsonObject]:
    return {
        "events.schema.json": _events(),
        "messages.schema.json": _messages(),
        "commands.schema.json": _commands(),
        "replies.schema.json": _replies(),
    }


def _events() -> JsonObject:
    types = Definitions(_PREFIX)
    root = {"anyOf": [types.logged_event(), types.live_event(), types.ref(EventStub)]}
    return _document("events", "An event or its stub. Subscribers ignore unknown types and fields.", root, types.all())


def _messages() -> JsonObject:
    types = Definitions(_PREFIX)
    return _document("messages", "A message of a conversation.", types.ref(*get_args(Message)), types.all())


def _commands() -> JsonObject:
    types = Definitions(_PREFIX)
    by_name = {name: types.ref(kind) for name, kind in (ROOT_COMMANDS | SESSION_COMMANDS).items()}
    description = "The body of a command. Each is under the command's name, such as #/$defs/prompt."
    return _document("commands", description, _any_of(by_name), by_name | types.all())


def _replies() -> JsonObject:
    types = Definitions(_PREFIX)
    by_name = {name: types.ref(*kinds) for name, kinds in REPLIES.items()}
    root = {"anyOf": [*_any_of(by_name)["anyOf"], types.ref(ErrorReply), types.ref(Reference)]}
    description = (
        "A reply. Each success is under its command's name, such as #/$defs/prompt. "
        "Any command may give an ErrorReply instead, and one of a session a Reference."
    )
    return _document("replies", description, root, by_name | types.all())


def _any_of(by_name: JsonObject) -> JsonObject:
    return {"anyOf": [{"$ref": _PREFIX + name} for name in by_name]}


def _document(name: str, description: str, root: JsonObject, definitions: JsonObject) -> JsonObject:
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"turnstream {name}",
        "description": description,
        **root,
        "$defs": definitions,
    }
