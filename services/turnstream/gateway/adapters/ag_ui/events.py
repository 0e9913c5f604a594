"""An exchange as the events of one AG-UI run. It has no I/O."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from ag_ui import core as ag

from turnstream.gateway.adapters import cursor
from turnstream.gateway.adapters.ag_ui import messages
from turnstream.gateway.adapters.exchange import Call, Exchange
from turnstream.protocol.wire import JsonObject

_DECISION_SCHEMA = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "reason": {"type": "string"}, "editedArgs": {"type": "object"}},
    "required": ["approved"],
}


class Events:
    """`posted` is the client's copy of the answer. A snapshot from here holds this exchange alone."""

    def __init__(self, exchange: Exchange, posted: Sequence[ag.Message]) -> None:
        self._exchange = exchange
        calls = [call.id for one in posted if isinstance(one, ag.AssistantMessage) for call in one.tool_calls or ()]
        self._cursor = cursor.Cursor(exchange, calls)
        self._results = {one.tool_call_id for one in posted if isinstance(one, ag.ToolMessage)}
        self._reasoning_ids = [one.id for one in posted if one.role == "reasoning" and one.id.startswith(exchange.id)]
        self._subagents: dict[str, Call] = {}
        known = {one.id for one in messages.messages_of(exchange, exchange.steps[: self._cursor.steps_sent])}
        self.follows_on = all(one.id in known for one in posted if one.role in ("assistant", "reasoning"))
        """Whether the events can simply be added to the client's copy. If not, `restart` must come first."""

    def restart(self, *, replay: bool) -> ag.MessagesSnapshotEvent:
        """Replace the client's copy: with nothing if the answer is to be replayed, or else with the finished answer."""
        self._cursor, self._results = cursor.Cursor(self._exchange), set()
        if not replay:
            self._cursor.skip_steps()
        return self._snapshot(self._reasoning_ids)

    def advance(self) -> Iterator[ag.BaseEvent]:
        for change in self._cursor.advance():
            yield from self._events_for(change)

    def finish(self, thread_id: str, run_id: str) -> Iterator[ag.BaseEvent]:
        exchange, ending = self._exchange, self._exchange.ending or {}
        interrupts = [_interrupt(call) for call in exchange.asking if call.asks != "client"]
        for file in (messages.activity_of(exchange, output) for output in exchange.closing_outputs):
            yield ag.ActivitySnapshotEvent(message_id=file.id, activity_type=file.activity_type, content=file.content)
        for child_id in self._subagents:
            ids = [call.wait.id for call in exchange.asking if call.wait and call.child_id == child_id]
            suspended = ag.SubagentFinishedSuspendedOutcome(interrupt_ids=ids or None)
            yield ag.SubagentFinishedEvent(subagent_run_id=child_id, outcome=suspended)
        usage = [_usage(ending["usage"])] if "usage" in ending else None
        metadata = {"incomplete": exchange.incomplete} if exchange.incomplete else None
        outcome: ag.RunFinishedOutcome
        if exchange.outcome == "failed":
            yield ag.RunErrorEvent(message=exchange.error, code=ending.get("errorCode"), usage=usage, metadata=metadata)
            return
        if interrupts:
            outcome = ag.RunFinishedInterruptOutcome(interrupts=interrupts)
        elif exchange.outcome in (None, "completed"):
            outcome = ag.RunFinishedSuccessOutcome(pending_tool_call_ids=[call.id for call in exchange.asking] or None)
        else:
            outcome = ag.RunFinishedCancelledOutcome()
        result = ending.get("output")
        yield ag.RunFinishedEvent(
            thread_id=thread_id, run_id=run_id, outcome=outcome, result=result, usage=usage, metadata=metadata
        )

    def _events_for(self, change: cursor.Change) -> Iterator[ag.BaseEvent]:
        match change:
            case cursor.Opened(piece):
                yield from _open(piece)
            case cursor.Grew(piece, delta):
                yield _grow(piece, delta)
            case cursor.Closed(piece, call):
                yield from _close(piece)
                if call and call.text != piece.text:  # Starting a call again replaces its arguments.
                    yield from (*_open(piece), _grow(piece, call.text), *_close(piece))
            case cursor.Cited(step):
                yield ag.CustomEvent(name="citations", value={"messageId": step.id, "citations": step.citations})
            case cursor.Withdrawn(_, pieces):
                yield self._snapshot([piece.id for piece in pieces if piece.kind == "thinking"])
            case cursor.Steered(user_input):
                yield ag.TextMessageStartEvent(message_id=user_input.id, role="user")
                yield ag.TextMessageContentEvent(message_id=user_input.id, delta=user_input.text or " ")
                yield ag.TextMessageEndEvent(message_id=user_input.id)
            case cursor.Restated(call):
                step = next(step for step in self._exchange.steps if any(one is call for one in step.calls))
                piece = cursor.Piece(call.id, step.id, call.kind, call.name)
                yield from (*_open(piece), _grow(piece, call.text), *_close(piece))
            case cursor.Progressed(call):
                yield from self._progress(call)

    def _progress(self, call: Call) -> Iterator[ag.BaseEvent]:
        child_id, result = call.child_id or "", call.result
        if call.wait and call.wait.kind == "agent" and child_id not in self._subagents:
            self._subagents[child_id] = call
            yield ag.SubagentStartedEvent(subagent_run_id=child_id, name=call.name, parent_tool_call_id=call.id)
        if not result:
            return
        if self._subagents.get(child_id) is call:
            del self._subagents[child_id]
            if result.is_error:
                yield ag.SubagentErrorEvent(subagent_run_id=child_id, message=result.text)
            else:
                yield ag.SubagentFinishedEvent(subagent_run_id=child_id, result=result.text)
        if call.id not in self._results:
            message_id, content = (
                messages.result_id(self._exchange, call),
                messages.result_content(self._exchange, call),
            )
            yield ag.ToolCallResultEvent(message_id=message_id, tool_call_id=call.id, content=content, role="tool")

    def _snapshot(self, void_reasoning_ids: list[str]) -> ag.MessagesSnapshotEvent:
        kept = list(messages.messages_of(self._exchange, self._exchange.steps[: self._cursor.steps_sent]))
        # The client keeps all its reasoning unless the snapshot has some, so an empty message stands in.
        if void_reasoning_ids and not any(message.role == "reasoning" for message in kept):
            kept.append(ag.ReasoningMessage(id=void_reasoning_ids[0], content=""))
        return ag.MessagesSnapshotEvent(messages=kept)


def _message_id(text: cursor.Piece) -> str:
    """A step's texts make one message, except that commentary is not joined to the answer."""
    return text.id if text.commentary else text.step_id


def _open(piece: cursor.Piece) -> Iterator[ag.BaseEvent]:
    if piece.kind == "call":
        yield ag.ToolCallStartEvent(tool_call_id=piece.id, tool_call_name=piece.name, parent_message_id=piece.step_id)
    elif piece.kind == "text":
        yield ag.TextMessageStartEvent(message_id=_message_id(piece), role="assistant")
    else:
        yield ag.ReasoningStartEvent(message_id=piece.id)
        yield ag.ReasoningMessageStartEvent(message_id=piece.id, role="reasoning")


def _grow(piece: cursor.Piece, delta: str) -> ag.BaseEvent:
    if piece.kind == "call":
        return ag.ToolCallArgsEvent(tool_call_id=piece.id, delta=delta)
    if piece.kind == "text":
        return ag.TextMessageContentEvent(message_id=_message_id(piece), delta=delta)
    return ag.ReasoningMessageContentEvent(message_id=piece.id, delta=delta)


def _close(piece: cursor.Piece) -> Iterator[ag.BaseEvent]:
    if piece.kind == "call":
        yield ag.ToolCallEndEvent(tool_call_id=piece.id)
    elif piece.kind == "text":
        yield ag.TextMessageEndEvent(message_id=_message_id(piece))
    else:
        yield ag.ReasoningMessageEndEvent(message_id=piece.id)
        yield ag.ReasoningEndEvent(message_id=piece.id)


def _interrupt(call: Call) -> ag.Interrupt:
    assert call.wait
    expires_at = call.wait.expires_at and datetime.fromtimestamp(call.wait.expires_at / 1000, UTC).isoformat()
    schema: JsonObject = _DECISION_SCHEMA
    if call.asks == "question":
        answer = {"type": "string"} | ({"examples": call.args["options"]} if "options" in call.args else {})
        schema = {"type": "object", "properties": {"answer": answer}, "required": ["answer"]}
    return ag.Interrupt(
        id=call.wait.id,
        reason="input_required" if call.asks == "question" else "tool_call",
        message=call.request,
        tool_call_id=call.id,
        response_schema=schema,
        expires_at=expires_at or None,
    )


def _usage(usage: JsonObject) -> ag.TokenUsage:
    return ag.TokenUsage(
        input_tokens=usage["input"] + usage["cacheRead"] + usage["cacheWrite"],
        output_tokens=usage["output"],
        total_tokens=usage["totalTokens"],
        cached_input_tokens=usage["cacheRead"],
        cache_write_input_tokens=usage["cacheWrite"],
    )
