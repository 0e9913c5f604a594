"""What a customer's token is shown of each event, message and reply.

An event or a reply says what is shown where its type is defined:

    @shown("toSeq", log="usage")
    class SessionRewound(LoggedEvent, ...):

Only what is named is shown. So a type with no such mark, and a field that is added later, stay hidden.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from turnstream.protocol.messages import INCOMPLETE_WORDS
from turnstream.protocol.page_context import without_page_context
from turnstream.protocol.wire import JsonObject, Wire

HIDDEN = "hidden"
"""The type of what stands in for a hidden event or block, where its place has to be kept."""


@dataclass(frozen=True)
class View:
    """`chat` is the conversation alone, `log` is the log without the text of errors, and `full` hides nothing.

    `approves` is whether the token may answer approvals, and so has to see what it would approve. `actor` is the
    token's own.
    """

    kind: Literal["chat", "log", "full"] = "log"
    approves: bool = False
    actor: str | None = None

    def event(self, event: JsonObject) -> JsonObject | None:
        """A hidden event that is logged keeps its place, so that seqs have no gaps. For a live one this is None."""
        if self.kind == "full":
            return event
        part: JsonObject | None = _by("type", _EVENTS)(event, self)
        if part is None or any(name in event and name not in part for name in _MAIN_PARTS):
            return _PLACE(event, self) | {"type": HIDDEN} if "seq" in event else None
        return _ENVELOPE(event, self) | part

    def message(self, message: JsonObject) -> JsonObject | None:
        return message if self.kind == "full" else a_message(message, self)

    def reply(self, kinds: Iterable[type[Wire]], reply: JsonObject) -> JsonObject:
        """`kinds` are the types that the reply may have. The events of a page must be whole ones, and not stubs."""
        if self.kind == "full":
            return reply
        parts = [_REPLIES[base](reply, self) or {} for kind in kinds for base in kind.__mro__ if base in _REPLIES]
        return {name: value for part in parts for name, value in part.items()}


FULL = View("full")

Show = Callable[[Any, View], Any]
"""What a view shows of a value, or None for nothing."""

_Kind = TypeVar("_Kind", bound=type[Wire])
_EVENTS: dict[str, Show] = {}
_REPLIES: dict[type, Show] = {}


def shown(names: str = "", *, log: str = "", **nested: Show) -> Callable[[_Kind], _Kind]:
    """Mark an event or a reply as shown, with the fields that `only` lets through."""
    return shown_by(only(names, log=log, **nested))


def shown_in_log(names: str = "", **nested: Show) -> Callable[[_Kind], _Kind]:
    """As `shown`, but the chat view hides it whole."""
    return shown_by(in_log(names, **nested))


def shown_by(show: Show) -> Callable[[_Kind], _Kind]:
    """Mark an event or a reply as shown by a function of its own."""

    def mark(kind: _Kind) -> _Kind:
        if event_type := kind.__struct_config__.tag:
            _EVENTS[str(event_type)] = show
        else:
            _REPLIES[kind] = show
        return kind

    return mark


def only(names: str = "", *, log: str = "", **nested: Show) -> Callable[[JsonObject, View], JsonObject]:
    """Shows the fields in `names`, outside the chat view also those in `log`, and nested ones by their own function."""
    in_chat, in_log = frozenset(names.split()), frozenset(f"{names} {log}".split())

    def show(fields: JsonObject, view: View) -> JsonObject:
        part = {}
        for name, value in fields.items():
            if name in (in_chat if view.kind == "chat" else in_log):
                part[name] = value
            elif name in nested and value is not None and (inner := nested[name](value, view)) is not None:
                part[name] = inner
        return part

    return show


def not_in_chat(show: Show) -> Show:
    return lambda value, view: None if view.kind == "chat" else show(value, view)


def in_log(names: str = "", **nested: Show) -> Show:
    return not_in_chat(only(names, log="", **nested))


def if_own(show: Show) -> Show:
    """Only for the token whose actor the event names. What names nobody may be the backend's."""
    return lambda event, view: show(event, view) if view.actor and event.get("actor") == view.actor else None


def each(show: Show) -> Show:
    return lambda items, view: [part for item in items if (part := show(item, view)) is not None]


def _by(tag: str, table: dict[str, Show]) -> Show:
    return lambda value, view: table[value[tag]](value, view) if value[tag] in table else None


def an_event(event: JsonObject, view: View) -> JsonObject | None:
    return view.event(event)


def a_message(message: JsonObject, view: View) -> JsonObject | None:
    part = _by("role", _MESSAGES)(message, view)
    return None if part is None else only("role timestamp seq")(message, view) | part


def _user(message: JsonObject, view: View) -> JsonObject | None:
    """A sub-agent's report may be a provider's error, or an answer that the parent's hooks have yet to redact."""
    is_report = "childId" in message.get("metadata", {})
    if view.kind == "chat" and (is_report or message.get("byTimer")):
        return None
    part = only("inputId actor files", log="metadata", content=each(_block))(message, view)
    for block in part.get("content", ()):
        if "text" in block:
            block["text"] = without_page_context(block["text"], message.get("metadata"))
    return part | {"content": _text("A sub-agent has reported.")} if is_report else part


def a_partial_answer(message: JsonObject, view: View) -> JsonObject:
    """Each block keeps its place, since the deltas that follow name it by `contentIndex`."""
    content = [_block(block, view) or {"type": HIDDEN} for block in message["content"]]
    place = only("role timestamp after nextIndex", log="openArguments")(message, view)
    return place | _ANSWER(message, view) | {"content": content}


def _tool_result(message: JsonObject, view: View) -> JsonObject:
    part = only("toolCallId toolName isError")(message, view)
    return part | (
        {"content": []} if view.kind == "chat" else result_or_failure(message, message.get("isError", True), view)
    )


def result_or_failure(result: JsonObject, is_error: bool, view: View) -> JsonObject:
    """A failed call's result is often an exception's text."""
    return {"content": _text("The call failed.")} if is_error else a_result(as_written(result), view)


def as_written(result: JsonObject) -> JsonObject:
    """The result with a user's reply as they wrote it, without what the hooks added for the model."""
    return result | {"content": result["written"]} if "written" in result else result


def an_outcome(fields: JsonObject, view: View) -> JsonObject:
    """A provider's error may name its address or quote a bill. Only a hook's reason for a block is for the user."""
    names = "inputIds outcome text citations output errorCode incomplete"
    part = only(names, log="usage key metadata tenant agent agentVersion durationMs")(fields, view)
    if view.kind == "chat" or "errorMessage" not in fields:
        return part
    code = fields.get("errorCode", "")
    in_general = INCOMPLETE_WORDS.get(fields.get("incomplete", "")) or _FAILURES.get(code, _FAILED)
    return part | {"errorMessage": fields["errorMessage"] if code == "blocked" else in_general}


def _text(text: str) -> list[JsonObject]:
    return [{"type": "text", "text": text}]


_FAILED = "The agent could not answer."
_FAILURES = {
    "context_overflow": "The conversation is too long for the model.",
    "turn_limit": "The agent took too many steps.",
    "budget_exceeded": "A limit on usage has been reached.",
}
# Typed clients need the field, so it stays.
an_error = not_in_chat(lambda *_: "The token hides the text of this error.")
# A summary may retell errors, and a model writes it without passing `post_answer`.
a_summary = not_in_chat(lambda *_: "The token hides the text of this summary.")

_PLACE = only("sessionId seq time")
_ENVELOPE = only("type sessionId seq time runId after")

_BLOCKS: dict[str, Show] = {
    "text": only("type text citations commentary", log="textSignature"),
    "image": only("type data mimeType"),
    "toolCall": only("type id name", log="arguments invalidArguments thoughtSignature"),
    "thinking": in_log("type thinking thinkingSignature redacted"),
}
_block = _by("type", _BLOCKS)

a_result = only("details", content=each(_block))
_ANSWER = only(
    "agent stopReason incomplete paused",
    log="api model usage errorKind binding agentVersion requestHash",
    content=each(_block),
    providerSteps=each(only("name at callId resultOf", log="data")),
    errorMessage=an_error,
)

_MESSAGES: dict[str, Show] = {
    "user": _user,
    "assistant": _ANSWER,
    "toolResult": _tool_result,
    "compactionSummary": only(log="tokensBefore", summary=a_summary),
    "branchSummary": only(summary=a_summary),
    "bashExecution": in_log("command output cancelled truncated exitCode excludeFromContext"),
}

_MAIN_PARTS = ("message", "assistantMessageEvent")
"""An event is hidden whole if one of these fields is."""
