"""Which fields of which records may hold a reference to a body. Any other field is stored and read as it is.

A record type that is not listed has none, so a type that a later version adds can use any field name.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from turnstream.protocol.wire import JsonObject

_Shape = Literal["message", "messages", "part", "parts", "result"]

_FIELDS: dict[str, dict[str, _Shape]] = {
    "agent_end": {"messages": "messages"},
    "turn_end": {"message": "message", "toolResults": "messages"},
    "message_start": {"message": "message"},
    "message_end": {"message": "message"},
    "message_added": {"message": "message"},
    "input_accepted": {"message": "message"},
    "bash_finished": {"message": "message"},
    "_screened": {"message": "message"},
    "tool_execution_start": {"args": "part"},
    "approval_requested": {"args": "part"},
    "tool_execution_end": {"result": "result"},
    "compaction_end": {"result": "result"},
    "queue_update": {"steering": "parts", "followUp": "parts"},
    "input_finished": {"usage": "part", "text": "part", "metadata": "part"},
    "session_created": {"metadata": "part"},
    "session_rewound": {"usage": "part"},
    "_instructions": {"text": "part"},
    "_spent": {"usage": "part"},
}

_BLOCK_FIELD = {"text": "text", "image": "data", "toolCall": "arguments"}


class Visitor(NamedTuple):
    """What to do with each value that may be a reference: a whole message, a part of one, or a result's `details`."""

    message: Callable[[Any], Any]
    part: Callable[[Any], Any]
    details: Callable[[Any], Any]


def visit_record(record: JsonObject, visitor: Visitor) -> JsonObject:
    """A copy of the record, in which each such value is replaced by what the visitor returns for it."""
    copy = record.copy()
    if shapes := _FIELDS.get(record["type"]):
        # In the record's own order, which decides the order of the bodies.
        for field, value in record.items():
            match shapes.get(field):
                case "message":
                    copy[field] = visitor.message(value)
                case "messages":
                    copy[field] = [visitor.message(item) for item in value]
                case "part":
                    copy[field] = visitor.part(value)
                case "parts":
                    copy[field] = [visitor.part(item) for item in value]
                case "result":
                    copy[field] = visit_message(value, visitor)
    return copy


def visit_message(message: JsonObject, visitor: Visitor) -> JsonObject:
    copy = message.copy()
    if "usage" in copy:
        copy["usage"] = visitor.part(copy["usage"])
    if "details" in copy:
        copy["details"] = visitor.details(copy["details"])
    if "content" in copy:
        copy["content"] = [
            block | {field: visitor.part(block[field])} if (field := _BLOCK_FIELD.get(block["type"])) else block
            for block in copy["content"]
        ]
    return copy
