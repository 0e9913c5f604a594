"""The AsyncAPI document: the public subjects, from the point of view of the services."""

from collections.abc import Iterable

from turnstream.protocol import tools
from turnstream.protocol.commands import REPLIES, ROOT_COMMANDS, SESSION_COMMANDS, Command
from turnstream.protocol.events import EVENT_TYPES, EventStub, LoggedEvent
from turnstream.protocol.http import Minted, MintUserToken
from turnstream.protocol.replies import ErrorReply, Reference
from turnstream.protocol.subjects import ERROR_CODE_HEADER, ERROR_HEADER, HASH_HEADER, Subjects
from turnstream.protocol.wire import JsonObject, Wire
from turnstream.schemas.definitions import PROTOCOL_VERSION, Definitions, summary

_SUBJECTS = Subjects()
_SESSION_ID = {"sessionId": {"description": "The id that `create` or `fork` gave."}}

_TRAITS = {
    "request": {tools.TRACEPARENT_HEADER: "The caller's W3C trace context."},
    "refusal": {ERROR_HEADER: "The code and the message, on one line.", ERROR_CODE_HEADER: "The HTTP status."},
    "feed": {
        HASH_HEADER: "The hash of the commit that holds the event.",
        "ce-specversion": "1.0: the headers are those of CloudEvents' binary mode.",
        "ce-id": "{seq}:{time}, which no other event of the session has, even after a restore.",
        "ce-source": "/{namespace}/sessions/{sessionId}",
        "ce-type": "turnstream.{type}",
        "ce-datacontenttype": "application/json",
    },
    "toolCall": {
        tools.DEADLINE_HEADER: "When the worker stops waiting, in Unix ms.",
        tools.CANCEL_HEADER: "The subject that gets a message if the worker stops waiting.",
        tools.CALLBACK_HEADER: "The prefix of the call's .progress, .call, .entry and .chunk subjects.",
        tools.TRACEPARENT_HEADER: "The run's W3C trace context, if it has one.",
    },
}


def asyncapi() -> JsonObject:
    document = _Document()
    for name, kind in (ROOT_COMMANDS | SESSION_COMMANDS).items():
        document.add_command(name, kind)
    document.add_events()
    document.add_tools()
    document.add_user_tokens()
    return {
        "asyncapi": "3.0.0",
        "info": {
            "title": "turnstream",
            "version": PROTOCOL_VERSION,
            "description": (
                f"The NATS subjects of the default namespace, `{_SUBJECTS.namespace}`. A session's command above the "
                'server\'s max_payload is uploaded with put_blob, and then sent as {"ref": …}.'
            ),
        },
        "defaultContentType": "application/json",
        "servers": {"nats": {"host": "127.0.0.1:4222", "protocol": "nats"}},
        "channels": document.channels,
        "operations": document.operations,
        "components": {
            "messageTraits": {name: _headers(headers) for name, headers in _TRAITS.items()},
            "schemas": document.types.all(),
        },
    }


class _Document:
    def __init__(self) -> None:
        self.types = Definitions("#/components/schemas/")
        self.channels: JsonObject = {
            "inbox": {"address": None, "description": "The reply subject of a request.", "messages": {}}
        }
        self.operations: JsonObject = {}

    def add_command(self, name: str, kind: type[Command]) -> None:
        of_session = name in SESSION_COMMANDS
        address = _SUBJECTS.api(name, "{sessionId}" if of_session else None)
        self._add(name, "receive", address, summary(kind), _SESSION_ID if of_session else {}, [kind], "request")
        self._add_replies(name, [*REPLIES[name], ErrorReply, *([Reference] if of_session else [])])

    def add_events(self) -> None:
        logged = {name: kind for name, kind in EVENT_TYPES.items() if issubclass(kind, LoggedEvent)}
        self._add(
            "feed",
            "send",
            _SUBJECTS.feed("{sessionId}", "{type}"),
            f"Every logged event, in the stream {_SUBJECTS.feed_stream}. At least once, and first in seq order.",
            _SESSION_ID | {"type": {"enum": list(logged)}},
            [*logged.values(), EventStub],
            "feed",
        )
        self._add(
            "live",
            "send",
            _SUBJECTS.live("{sessionId}", "{type}"),
            "Every event as it happens, deltas too. At most once.",
            _SESSION_ID | {"type": {"enum": list(EVENT_TYPES)}},
            [*EVENT_TYPES.values(), EventStub],
        )

    def add_tools(self) -> None:
        named = {"name": {"description": "The tool's name."}}
        description = "A call to a remote tool, which any NATS responder can serve."
        self._add("tool", "send", _SUBJECTS.tool("{name}"), description, named, [tools.ToolRequest], "toolCall")
        self._add_replies("tool", [tools.ToolReply])

    def add_user_tokens(self) -> None:
        self._add("user_token", "receive", _SUBJECTS.user_tokens, summary(MintUserToken), {}, [MintUserToken])
        self._add_replies("user_token", [Minted, ErrorReply])

    def _add(
        self,
        name: str,
        action: str,
        address: str,
        description: str,
        parameters: JsonObject,
        kinds: Iterable[type[Wire]],
        trait: str | None = None,
    ) -> None:
        messages = {kind.__name__: self._message(kind, trait) for kind in kinds}
        self.channels[name] = {"address": address, "messages": messages} | (
            {"parameters": parameters} if parameters else {}
        )
        self.operations[name] = {"action": action, "description": description, "channel": _channel(name)}

    def _add_replies(self, operation: str, kinds: list[type[Wire]]) -> None:
        for kind in kinds:
            trait = "refusal" if kind is ErrorReply else None
            self.channels["inbox"]["messages"][kind.__name__] = self._message(kind, trait)
        messages = [_channel(f"inbox/messages/{kind.__name__}") for kind in kinds]
        self.operations[operation]["reply"] = {"channel": _channel("inbox"), "messages": messages}

    def _message(self, kind: type[Wire], trait: str | None) -> JsonObject:
        traits = {"traits": [{"$ref": f"#/components/messageTraits/{trait}"}]} if trait else {}
        return {"payload": self.types.ref(kind), **traits}


def _channel(path: str) -> JsonObject:
    return {"$ref": f"#/channels/{path}"}


def _headers(descriptions: dict[str, str]) -> JsonObject:
    properties = {name: {"type": "string", "description": text} for name, text in descriptions.items()}
    return {"headers": {"type": "object", "properties": properties}}
