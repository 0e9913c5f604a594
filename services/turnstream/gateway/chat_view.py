"""What a token with `view: "chat"` is shown.

Everything here lists what is shown, so an event, a field or a command that is added later stays hidden.
"""

from collections.abc import Callable, Mapping
from typing import Any

from turnstream.protocol.wire import JsonObject

HIDDEN = "hidden"
"""The type of what stands in for a hidden event or block, where its place has to be kept."""

_Show = Callable[[Any], Any]


def chat_event(event: JsonObject) -> JsonObject | None:
    """A hidden event that is logged keeps its place, so that seqs have no gaps. For a live one this is None."""
    kind = event["type"]
    if kind == "message_update" and event["assistantMessageEvent"]["type"] not in _UPDATES:
        return None
    show = _EVENTS.get(kind)
    shown = show(event) if show else None
    if shown is None or ("message" in event and "message" not in shown):
        return _PLACE(event) | {"type": HIDDEN} if "seq" in event else None
    return _ENVELOPE(event) | shown


def chat_message(message: JsonObject) -> JsonObject | None:
    show = _MESSAGES.get(message["role"])
    return _only("role timestamp seq")(message) | show(message) if show else None


def chat_reply(command: str, reply: JsonObject) -> JsonObject:
    """The events of a page must be whole ones, and not stubs."""
    return _REPLIES.get(command, _OUTCOME)(reply)


def _only(names: str = "", **nested: _Show) -> Callable[[JsonObject], JsonObject]:
    """Shows the named fields as they are, and the nested ones as their own function shows them."""
    plain = names.split()

    def show(fields: JsonObject) -> JsonObject:
        inner = {name: part(fields[name]) for name, part in nested.items() if fields.get(name) is not None}
        return {name: fields[name] for name in plain if name in fields} | {
            name: value for name, value in inner.items() if value is not None
        }

    return show


def _each(show: _Show) -> _Show:
    return lambda items: [shown for item in items if (shown := show(item)) is not None]


def _block(block: JsonObject) -> JsonObject | None:
    show = _BLOCKS.get(block["type"])
    return show(block) if show else None


def _partial(message: JsonObject) -> JsonObject:
    """Each block keeps its place, since the deltas that follow name it by `contentIndex`."""
    content = [_block(block) or {"type": HIDDEN} for block in message["content"]]
    return _only("role timestamp agent stopReason after nextIndex")(message) | {"content": content}


def _wait(event: JsonObject) -> JsonObject:
    """A question is put to the user, so it is a part of the conversation."""
    asked = {"args": _only("question options")} if event["kind"] == "question" else {}
    return _only("waitId kind toolCallId toolName expiresAt childId", **asked)(event)


_PLACE = _only("sessionId seq time")
_ENVELOPE = _only("type sessionId seq time runId after")
_UPDATES = {"text_start", "text_delta", "text_end", "toolcall_start", "toolcall_end"}

_BLOCKS = {"text": _only("type text"), "image": _only("type data mimeType"), "toolCall": _only("type id name")}

# A summary retells what tools gave, so only its place is shown.
_MESSAGES = {
    "user": _only("inputId actor files", content=_each(_block)),
    "assistant": _only("agent stopReason", content=_each(_block)),
    "toolResult": _only("toolCallId toolName isError", content=lambda _: []),
    "compactionSummary": _only(),
    "branchSummary": _only(),
}

# A provider's error may quote the request, so a failure is shown by its code alone.
_FINISHED = "inputIds outcome text output errorCode"

_EVENTS: Mapping[str, Callable[[JsonObject], JsonObject]] = {
    "session_created": _only("agent name"),
    "session_info_changed": _only("name"),
    "session_rewound": _only("toSeq"),
    "session_closed": _only(),
    "session_deleted": _only(),
    "input_accepted": _only("queue", message=chat_message),
    "input_edited": _only(message=chat_message),
    "input_finished": _only(_FINISHED),
    "queue_update": _only("steering followUp inputIds"),
    "agent_start": _only(),
    "agent_end": _only("willRetry", messages=_each(chat_message)),
    "agent_settled": _only("aborted outcome"),
    "run_retried": _only("failedRunId inputIds"),
    "turn_start": _only(),
    "turn_end": _only(message=chat_message, toolResults=_each(chat_message)),
    "message_start": _only(message=chat_message),
    "message_update": _only("index", assistantMessageEvent=_only("type contentIndex delta id toolName")),
    "message_partial": _only(message=_partial),
    "message_end": _only(message=chat_message),
    "message_imported": _only(message=chat_message),
    "tool_execution_start": _only("toolCallId toolName parentToolCallId"),
    "tool_execution_end": _only("toolCallId toolName parentToolCallId isError"),
    "approval_requested": _only("approvalId toolCallId toolName expiresAt childId"),
    "approval_resolved": _only("approvalId decision childId"),
    "wait_started": _wait,
    "wait_ended": _only("waitId reason childId"),
    "auto_retry_start": _only("attempt maxAttempts delayMs"),
    "auto_retry_end": _only("success attempt"),
    "compaction_start": _only("reason"),
    "compaction_end": _only("reason aborted willRetry"),
}

_OUTCOME = _only(f"seq inputId runId disposition pending dueAt {_FINISHED}")

_REPLIES: Mapping[str, Callable[[JsonObject], JsonObject]] = {
    "get_state": _only(
        "sessionId agent name seq status closed boundary runId steering followUp inputIds",
        partial=_partial,
        pendingApprovals=_each(chat_event),
        waits=_each(chat_event),
    ),
    "get_messages": _only("seq next", messages=_each(chat_message)),
    "get_events": _only("head", events=_each(chat_event)),
    "get_commands": _only(commands=_each(_only("name description"))),
    "execute_command": _only("output"),
    "clear_queue": _only("steering followUp"),
}
