"""What a token is shown of each event, message and reply. It has no I/O.

The tables list what is shown, so an event, a field or a command that is added later stays hidden until it is listed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from turnstream.protocol.messages import INCOMPLETE_WORDS
from turnstream.protocol.page_context import without_page_context
from turnstream.protocol.wire import JsonObject

HIDDEN = "hidden"
"""The type of what stands in for a hidden event or block, where its place has to be kept."""


@dataclass(frozen=True)
class View:
    """`chat` is the conversation alone, `log` is the log without the text of errors, and `full` hides nothing.

    `approves` is whether the token may answer approvals, and so has to see what it would approve.
    """

    kind: Literal["chat", "log", "full"] = "log"
    approves: bool = False

    def event(self, event: JsonObject) -> JsonObject | None:
        """A hidden event that is logged keeps its place, so that seqs have no gaps. For a live one this is None."""
        if self.kind == "full":
            return event
        shown: JsonObject | None = _by("type", _EVENTS)(event, self)
        if shown is None or any(name in event and name not in shown for name in _MAIN_PARTS):
            return _PLACE(event, self) | {"type": HIDDEN} if "seq" in event else None
        return _ENVELOPE(event, self) | shown

    def message(self, message: JsonObject) -> JsonObject | None:
        return message if self.kind == "full" else _message(message, self)

    def reply(self, command: str, reply: JsonObject) -> JsonObject:
        """The events of a page must be whole ones, and not stubs."""
        return reply if self.kind == "full" else _REPLIES.get(command, _outcome)(reply, self)


FULL = View("full")

_Show = Callable[[Any, View], Any]
"""What a view shows of a value, or None for nothing."""


def _only(names: str = "", *, log: str = "", **nested: _Show) -> Callable[[JsonObject, View], JsonObject]:
    """Shows the fields in `names`, outside the chat view also those in `log`, and nested ones by their own function."""
    in_chat, in_log = frozenset(names.split()), frozenset(f"{names} {log}".split())

    def show(fields: JsonObject, view: View) -> JsonObject:
        shown = {}
        for name, value in fields.items():
            if name in (in_chat if view.kind == "chat" else in_log):
                shown[name] = value
            elif name in nested and value is not None and (part := nested[name](value, view)) is not None:
                shown[name] = part
        return shown

    return show


def _not_in_chat(show: _Show) -> _Show:
    return lambda value, view: None if view.kind == "chat" else show(value, view)


def _in_log(names: str = "", **nested: _Show) -> _Show:
    return _not_in_chat(_only(names, log="", **nested))


def _each(show: _Show) -> _Show:
    return lambda items, view: [shown for item in items if (shown := show(item, view)) is not None]


def _by(tag: str, table: dict[str, _Show]) -> _Show:
    return lambda value, view: table[value[tag]](value, view) if value[tag] in table else None


def _event(event: JsonObject, view: View) -> JsonObject | None:
    return view.event(event)


def _message(message: JsonObject, view: View) -> JsonObject | None:
    shown = _by("role", _MESSAGES)(message, view)
    return None if shown is None else _only("role timestamp seq")(message, view) | shown


def _user(message: JsonObject, view: View) -> JsonObject | None:
    """A sub-agent's report may be a provider's error, or an answer that the parent's hooks have yet to redact."""
    is_report = "childId" in message.get("metadata", {})
    if view.kind == "chat" and (is_report or message.get("byTimer")):
        return None
    shown = _only("inputId actor files", log="metadata", content=_each(_block))(message, view)
    for block in shown.get("content", ()):
        if "text" in block:
            block["text"] = without_page_context(block["text"], message.get("metadata"))
    return shown | {"content": _text("A sub-agent has reported.")} if is_report else shown


def _partial(message: JsonObject, view: View) -> JsonObject:
    """Each block keeps its place, since the deltas that follow name it by `contentIndex`."""
    content = [_block(block, view) or {"type": HIDDEN} for block in message["content"]]
    place = _only("role timestamp after nextIndex", log="openArguments")(message, view)
    return place | _ANSWER(message, view) | {"content": content}


def _update(update: JsonObject, view: View) -> JsonObject | None:
    is_shown = update["type"] in (_CHAT_UPDATES if view.kind == "chat" else _LOG_UPDATES)
    return _only("type contentIndex delta id toolName commentary")(update, view) if is_shown else None


def _tool_result(message: JsonObject, view: View) -> JsonObject:
    shown = _only("toolCallId toolName isError")(message, view)
    return shown | ({"content": []} if view.kind == "chat" else _result(message, message.get("isError", True), view))


def _tool_end(event: JsonObject, view: View) -> JsonObject:
    shown = _only("toolCallId toolName parentToolCallId isError", log="durationMs args")(event, view)
    return shown if view.kind == "chat" else shown | {"result": _result(event["result"], event["isError"], view)}


def _result(result: JsonObject, is_error: bool, view: View) -> JsonObject:
    """A failed call's result is often an exception's text."""
    return {"content": _text("The call failed.")} if is_error else _RESULT(result, view)


def _approval(event: JsonObject, view: View) -> JsonObject:
    names = "approvalId toolCallId toolName expiresAt childId"
    return _only(f"{names} args" if view.approves else names, log="args reason")(event, view)


def _wait(event: JsonObject, view: View) -> JsonObject:
    """A question is put to the user, and a page needs the arguments of a tool that it runs itself."""
    names = "waitId kind toolCallId toolName expiresAt childId"
    asked = {"args": _only("question options")} if event["kind"] == "question" else {}
    return _only(f"{names} args" if event["kind"] == "client" else names, log="args data", **asked)(event, view)


def _finished(fields: JsonObject, view: View) -> JsonObject:
    """A provider's error may name its address or quote a bill. Only a hook's reason for a block is for the user."""
    names = "inputIds outcome text citations output errorCode incomplete"
    shown = _only(names, log="usage key metadata tenant")(fields, view)
    if view.kind == "chat" or "errorMessage" not in fields:
        return shown
    code = fields.get("errorCode", "")
    in_general = INCOMPLETE_WORDS.get(fields.get("incomplete", "")) or _FAILURES.get(code, _FAILED)
    return shown | {"errorMessage": fields["errorMessage"] if code == "blocked" else in_general}


def _text(text: str) -> list[JsonObject]:
    return [{"type": "text", "text": text}]


_FAILED = "The agent could not answer."
_FAILURES = {
    "context_overflow": "The conversation is too long for the model.",
    "turn_limit": "The agent took too many steps.",
    "budget_exceeded": "A limit on usage has been reached.",
}
# Typed clients need the field, so it stays.
_error = _not_in_chat(lambda *_: "The token hides the text of this error.")

_PLACE = _only("sessionId seq time")
_ENVELOPE = _only("type sessionId seq time runId after")
_CHAT_UPDATES = {"text_start", "text_delta", "text_end", "toolcall_start", "toolcall_end"}
_LOG_UPDATES = _CHAT_UPDATES | {"thinking_start", "thinking_delta", "thinking_end", "toolcall_delta"}

_BLOCKS: dict[str, _Show] = {
    "text": _only("type text citations commentary", log="textSignature"),
    "image": _only("type data mimeType"),
    "toolCall": _only("type id name", log="arguments invalidArguments thoughtSignature"),
    "thinking": _in_log("type thinking thinkingSignature redacted"),
}
_block = _by("type", _BLOCKS)

_RESULT = _only("details", content=_each(_block))
_ANSWER = _only(
    "agent stopReason incomplete paused",
    log="api model usage errorKind binding agentVersion requestHash",
    content=_each(_block),
    providerSteps=_each(_only("name at callId resultOf", log="data")),
    errorMessage=_error,
)

# A summary retells what tools gave, so the chat view shows only its place.
_MESSAGES: dict[str, _Show] = {
    "user": _user,
    "assistant": _ANSWER,
    "toolResult": _tool_result,
    "compactionSummary": _only(log="summary tokensBefore"),
    "branchSummary": _only(log="summary"),
    "bashExecution": _in_log("command output cancelled truncated exitCode excludeFromContext"),
}

_EVENTS: dict[str, _Show] = {
    "session_created": _only("agent name", log="key metadata spawnedBy tenant instructions"),
    "session_info_changed": _only("name"),
    "session_rewound": _only("toSeq", log="summary usage"),
    "session_closed": _only(),
    "session_deleted": _only(log="head hash"),
    "input_accepted": _only("queue", log="outputSchema instructions", message=_message),
    "input_edited": _only(log="actor", message=_message),
    "input_finished": _finished,
    "queue_update": _only("steering followUp inputIds"),
    "agent_start": _only(),
    "agent_end": _only("willRetry", messages=_each(_message)),
    "agent_settled": _only("aborted outcome"),
    "run_retried": _only("failedRunId inputIds"),
    "turn_start": _only(),
    "turn_end": _only(message=_message, toolResults=_each(_message)),
    "message_start": _only(message=_message),
    "message_update": _only("index", assistantMessageEvent=_update),
    "message_partial": _only(message=_partial),
    "message_end": _only(message=_message),
    "message_imported": _only(message=_message),
    "tool_execution_start": _only("toolCallId toolName parentToolCallId", log="args"),
    "tool_execution_end": _tool_end,
    "approval_requested": _approval,
    "approval_resolved": _only("approvalId decision childId", log="actor reason args"),
    "wait_started": _wait,
    "wait_ended": _only("waitId reason childId", log="actor timerId"),
    "auto_retry_start": _only("attempt maxAttempts delayMs", errorMessage=_error),
    "auto_retry_end": _only("success attempt", finalError=_error),
    "compaction_start": _only("reason"),
    "compaction_end": _only("reason aborted willRetry", log="result", errorMessage=_error),
    "tool_execution_update": _in_log("toolCallId toolName args parentToolCallId", partialResult=_RESULT),
    "output_refused": _in_log("willRetry toolCallId", errorMessage=_error),
    "run_resumed": _in_log(),
    "run_suspended": _in_log("agent"),
    "summarization_retry_scheduled": _in_log("attempt maxAttempts delayMs", errorMessage=_error),
    "summarization_retry_attempt_start": _in_log("source reason"),
    "summarization_retry_finished": _in_log(),
    "rewind_started": _in_log("toSeq"),
    "rewind_failed": _in_log("toSeq aborted", errorMessage=_error),
    "context_withheld": _in_log("seqs what api model", errorMessage=_error),
    "withheld_restored": _in_log(),
    "entry_appended": _in_log("entry"),
    "thinking_level_changed": _in_log("level"),
    "model_changed": _in_log("model"),
    "instructions_changed": _in_log("instructions"),
    "metadata_changed": _in_log("metadata"),
    "agent_changed": _in_log("agent"),
    "session_forked": _in_log("parent"),
    "session_imported": _in_log("source"),
    "bash_started": _in_log("command id excludeFromContext"),
    "bash_execution_update": _in_log("delta id"),
    "bash_finished": _in_log("id", message=_message),
    "message_added": _in_log(message=_message),
    "timer_set": _in_log("timerId dueAt message cron timezone cancelOnInput actor metadata"),
    "timer_fired": _in_log("timerId inputId"),
    "chain_slowed": _in_log("until timerId childId"),
    "timer_cancelled": _in_log("timerId reason"),
}

_MAIN_PARTS = ("message", "assistantMessageEvent")
"""An event is hidden whole if one of these fields is."""


def _outcome(reply: JsonObject, view: View) -> JsonObject:
    accepted = _only("seq inputId runId disposition pending dueAt", log="summary tokensBefore firstKeptSeq")
    return accepted(reply, view) | _finished(reply, view)


_REPLIES: dict[str, Callable[[JsonObject, View], JsonObject]] = {
    "get_state": _only(
        "sessionId agent name seq status closed boundary runId steering followUp inputIds",
        log="hash usage key metadata tenant parent model thinkingLevel spawnedBy instructions",
        partial=_partial,
        pendingApprovals=_each(_event),
        waits=_each(_event),
        timers=_not_in_chat(_each(_event)),
        withheld=_not_in_chat(_each(_event)),
        failure=_not_in_chat(_event),
    ),
    "get_messages": _only("seq next", messages=_each(_message)),
    "get_events": _only("head", events=_each(_event)),
    "get_commands": _only(commands=_each(_only("name description"))),
    "execute_command": _only("output"),
    "clear_queue": _only("steering followUp"),
    "get_commits": _only(log="commits total"),
    "get_blob": _only(log="data size"),
}
