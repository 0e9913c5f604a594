"""An exchange as UI message chunks. It has no I/O."""

from collections.abc import Iterable, Iterator

from turnstream.gateway.adapters import cursor
from turnstream.gateway.adapters.ai_sdk import messages
from turnstream.gateway.adapters.exchange import Call, Exchange, Wait
from turnstream.gateway.adapters.from_user import Attachment, present
from turnstream.protocol.ai_sdk import PostedMessage
from turnstream.protocol.wire import JsonObject

_PROSE = {"text": "text", "thinking": "reasoning"}
_INCOMPLETE_REASONS = {"length": "length", "refused": "content-filter"}
_BY_SERVER = {"providerExecuted": True}
_FINAL_STATES = ("output-available", "output-error", "output-denied")


class Chunks:
    """`posted` is the client's copy of the answer, if the chunks will be added to that and do not replace it.

    Every call is sent as `providerExecuted` unless it waits for the client right now. Otherwise `onToolCall` would run
    the server's tools, and run the client's again on a replay, and `sendAutomaticallyWhen` would resend for ever.
    """

    def __init__(self, exchange: Exchange, version: float, posted: PostedMessage | None = None) -> None:
        self._exchange, self._version, self._posted = exchange, version, posted
        parts = posted.calls if posted else {}
        self._cursor = cursor.Cursor(exchange, parts)
        self._in_step = False
        self._files = {_without_token(part.url) for part in (posted.parts if posted else ()) if part.type == "file"}
        self._settled = {call_id for call_id, p in parts.items() if p.provider_executed and p.state in _FINAL_STATES}
        self._asked = {
            call_id for call_id, part in parts.items() if part.state == "input-available" and not part.provider_executed
        }
        # The client's own answer to each approval that it has been shown, or None if it has given none.
        self._approvals = {part.approval.id: part.approval.approved for part in parts.values() if part.approval}

    def start(self) -> Iterator[JsonObject]:
        yield {"type": "start", "messageId": self._exchange.answer_id}
        parts = self._posted.parts if self._posted else []
        last_step = parts[max((at for at, part in enumerate(parts) if part.type == "step-start"), default=0) :]
        if any(part.tool_call_id for part in last_step) or not any(part.text for part in last_step):
            return
        # The client has text past its last call, from an earlier response to the same request.
        text, steps = "".join(part.text for part in last_step if part.type == "text"), self._exchange.steps
        if self._exchange.ending and steps and steps[-1].text == text:
            self._cursor.skip_steps()
        else:
            yield from self._withdraw()

    def advance(self) -> Iterator[JsonObject]:
        for change in self._cursor.advance():
            yield from self._chunks_for(change)

    def finish(self) -> Iterator[JsonObject]:
        exchange = self._exchange
        yield from self._new_files(output.file for output in exchange.closing_outputs)
        yield from messages.ending_parts(exchange)
        yield from self._end_step()
        reason = {None: "tool-calls", "completed": "stop", "failed": "error"}.get(exchange.outcome, "other")
        if reason == "other":
            yield {"type": "abort"}
        yield {"type": "finish", "finishReason": _INCOMPLETE_REASONS.get(exchange.incomplete or "", reason)}

    def _chunks_for(self, change: cursor.Change) -> Iterator[JsonObject]:
        match change:
            case cursor.Began(step) if messages.begins_ui_step(self._exchange, step):
                yield from self._begin_step()
            case cursor.Opened(piece) if piece.kind == "call":
                yield {"type": "tool-input-start", "toolCallId": piece.id, "toolName": piece.name, **_BY_SERVER}
            case cursor.Opened(piece):
                yield {"type": f"{_PROSE[piece.kind]}-start", "id": piece.id}
            case cursor.Grew(piece, delta) if piece.kind == "call":
                yield {"type": "tool-input-delta", "toolCallId": piece.id, "inputTextDelta": delta}
            case cursor.Grew(piece, delta):
                yield {"type": f"{_PROSE[piece.kind]}-delta", "id": piece.id, "delta": delta}
            case cursor.Restated(Call(wait=Wait(id=wait_id))) if wait_id in self._approvals:
                pass  # The client's copy shows this approval, and new input would take its buttons away.
            case cursor.Closed(_, Call() as call) | cursor.Restated(call):
                yield _input(call) | _BY_SERVER
            case cursor.Closed(piece) if piece.kind == "call":
                error = {"input": {}, "errorText": "The model did not finish this call.", **_BY_SERVER}
                yield {"type": "tool-input-error", "toolCallId": piece.id, "toolName": piece.name, **error}
            case cursor.Closed(piece):
                yield {"type": f"{_PROSE[piece.kind]}-end", "id": piece.id}
            case cursor.Cited(step):
                yield from messages.source_parts(step)
            case cursor.Withdrawn():
                yield from self._withdraw()
                if self._version < 7.1:
                    yield from self._begin_step()
            case cursor.Steered(user_input) if self._version >= 7.1:
                yield {"type": "steering-message", "id": user_input.id, "parts": messages.user_parts(user_input)}
            case cursor.Progressed(call) if call.id not in self._settled:
                yield from self._approval(call)
                yield from self._outcome(call)
                yield from self._new_files(self._exchange.files_of(call))

    def _new_files(self, files: Iterable[Attachment]) -> Iterator[JsonObject]:
        """A chunk has no field for a file's name, and the client would show a repeated one twice."""
        for file in files:
            if _without_token(file.url) not in self._files:
                named = {"turnstream": {"filename": file.name}}
                yield {"type": "file", "mediaType": file.mime_type, "url": file.url, "providerMetadata": named}

    def _approval(self, call: Call) -> Iterator[JsonObject]:
        if not (approval := call.approval):
            return
        # Version 6 cannot be told of a decision, and a part that shows a request with no decision is not valid.
        tells = self._version >= 7 and approval.decision is not None
        if approval.id not in self._approvals and (tells or not approval.decision):
            self._approvals[approval.id] = None
            why = approval.why if self._version >= 7.1 else None
            yield present(type="tool-approval-request", approvalId=approval.id, toolCallId=call.id, reason=why)
        if tells and self._approvals[approval.id] != (approved := not approval.refused):
            self._approvals[approval.id] = approved
            yield present(
                type="tool-approval-response", approvalId=approval.id, approved=approved, reason=approval.explanation
            )

    def _outcome(self, call: Call) -> Iterator[JsonObject]:
        if call.asks in ("client", "question") and call.id not in self._asked:
            self._asked.add(call.id)
            yield _input(call) | {"providerExecuted": False}
        elif not (result := call.result):
            return
        elif call.approval and call.approval.refused and self._approvals.get(call.approval.id) is False:
            yield {"type": "tool-output-denied", "toolCallId": call.id}
        elif result.is_error:
            yield {
                "type": "tool-output-error",
                "toolCallId": call.id,
                "errorText": messages.error_of(result),
                **_BY_SERVER,
            }
        else:
            yield {
                "type": "tool-output-available",
                "toolCallId": call.id,
                "output": messages.output_of(result),
                **_BY_SERVER,
            }

    def _withdraw(self) -> Iterator[JsonObject]:
        yield {"type": "reset-step"} if self._version >= 7.1 else messages.STALE

    def _begin_step(self) -> Iterator[JsonObject]:
        yield from self._end_step()
        self._in_step = True
        yield {"type": "start-step"}

    def _end_step(self) -> Iterator[JsonObject]:
        if self._in_step:
            self._in_step = False
            yield {"type": "finish-step"}


def _without_token(link: str) -> str:
    return link.partition("&token=")[0]


def _input(call: Call) -> JsonObject:
    return {"type": "tool-input-available", "toolCallId": call.id, "toolName": call.name, "input": call.args}
