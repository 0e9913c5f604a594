"""Folds a session's events, logged and live, into exchanges. It has no I/O."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Literal

from turnstream.gateway.adapters.exchange import (
    Approval,
    Block,
    Call,
    CallOwners,
    Exchange,
    OutputFile,
    Prose,
    Result,
    Step,
    Wait,
)
from turnstream.gateway.adapters.from_user import Attachment, LinkTo, UserInput, marks_of, split_content
from turnstream.protocol.errors import CommandError
from turnstream.protocol.files import OUTPUTS
from turnstream.protocol.views import FULL, View, as_written
from turnstream.protocol.wire import JsonObject, encode, parse_object

MAX_SHOWN_OUTPUTS = 200

_UNKNOWN: JsonObject = {"role": "user", "content": [], "unknown": True}


class Transcript:
    """A chat's exchanges, from any run of the log on. `current` is the one that the agent last worked on.

    `written` are the inputs that were still queued at that point, as they were written, by their ids.
    """

    def __init__(
        self,
        view: View = FULL,
        written: Mapping[str, JsonObject] | None = None,
        call_owners: CallOwners | None = None,
        link_to: LinkTo | None = None,
    ) -> None:
        self._link_to = link_to
        self._call_owners = None if call_owners is None else dict(call_owners)
        self._view, self._written = view, dict(written or {})
        self.exchanges: list[Exchange] = []
        self.current: Exchange | None = None
        self.seq = 0
        self.run_id: str | None = None
        self._answer_seq = 0
        self._timer_input_id: str | None = None
        self._calls: dict[str, Call] = {}  # Those of the last answer, by the id that the log gives them.
        self._nested: dict[str, Call] = {}  # The open calls that tools have made.
        self._waiting: dict[str, Call] = {}  # By the id of the approval or the wait.
        self._held_back: list[Call] = []

    def by_message(self, message_id: str) -> Exchange | None:
        return next((one for one in reversed(self.exchanges) if one.user_input.id == message_id), None)

    def by_input(self, input_id: str) -> Exchange | None:
        return next((one for one in reversed(self.exchanges) if one.id == input_id), None)

    @property
    def asking(self) -> list[Call]:
        return [call for call in self._waiting.values() if call.asks]

    def apply(self, event: JsonObject) -> None:
        if event.get("seq", self.seq + 1) <= self.seq or event.get("after", self.seq) < self._answer_seq:
            return
        self.seq = event.get("seq", self.seq)
        if self._view.kind != "full":
            event = self._in_view(event)
        if event.get("type") == "message_imported":
            self._import(event)
        self._apply_to_inputs(event)
        if self.current:
            self._apply_to_answer(self.current, event)
            self._apply_to_calls(self.current, event)
            self._apply_to_outputs(self.current, event)

    def _in_view(self, event: JsonObject) -> JsonObject:
        """What the view shows, and the little more that it takes to make exchanges of it."""
        match event:
            case {"type": "tool_execution_start" | "tool_execution_end", "parentToolCallId": _}:
                return event  # It is used only to follow which calls are open.
            case {"type": "input_accepted" | "input_edited", "message": message}:
                input_id = message["inputId"]
                by_timer = input_id == self._timer_input_id or self._written.get(input_id, {}).get("byTimer")
                self._written[input_id] = message | {"byTimer": by_timer}
                return event  # Only the content is passed on, and only of a message that the user wrote.
            case {"type": "message_end", "message": {"role": "user", "inputId": input_id}}:
                return event | {"message": self._written.pop(input_id, {"inputId": input_id} | _UNKNOWN)}
            case {"type": "timer_fired"} | {"type": "message_imported", "message": {"role": "user"}}:
                return event
            case {"type": "tool_execution_end"} if self._view.kind == "log" and self._is_no_secret(event["toolCallId"]):
                return event | {"result": as_written(event["result"])}
            case {"type": "message_end", "message": {"role": "assistant"}}:
                # As a partial, each hidden block keeps its place, so the others keep the ids that they streamed under.
                return (self._view.event(event | {"type": "message_partial"}) or {}) | {"type": "message_end"}
        return self._view.event(event) or {}

    def _is_no_secret(self, call_id: str) -> bool:
        """Whether the call's result, even as an error, is only what the user or the approver said."""
        call = self._calls.get(call_id)
        return bool(call and (call.answered_by_user or (call.approval and call.approval.refused)))

    def _import(self, event: JsonObject) -> None:
        """A message of the history that the session was created with, which no run surrounds."""
        message = event["message"]
        if message["role"] == "user":
            self.current = self._add_exchange(event)
            self.current.boundary, self.current.ending = event["seq"] - 1, {"outcome": "completed"}
        elif self.current and message["role"] == "assistant":
            for kind in ("message_start", "message_end"):
                self._apply_to_answer(self.current, event | {"type": kind})
            self.current.ending = {"outcome": "completed", "text": self.current.steps[-1].text}
        elif self.current and message["role"] == "toolResult":
            self._apply_to_calls(self.current, message | {"type": "tool_execution_end", "result": message})

    def _apply_to_inputs(self, event: JsonObject) -> None:
        match event:
            case {"type": "timer_fired"}:
                self._timer_input_id = event["inputId"]
            case {"type": "input_accepted", "message": message, "queue": queue}:
                if queue != "steer" or marks_of(message):
                    self._add_exchange(event).queued = True
            case {"type": "input_edited", "message": message} if edited := self.by_input(message["inputId"]):
                edited.user_input = UserInput.from_log(message, link_to=self._link_to)
            case {"type": "input_accepted"}:
                self.current, self.run_id = self._add_exchange(event), event.get("runId")
                self.current.boundary = event["seq"] - 1
            case {"type": "message_end", "message": {"role": "user"} as message}:
                exchange = self.by_input(message["inputId"])
                if not exchange and self.current and not self.current.ending:
                    step = _add_step(self.current, state="done")
                    step.steer = (
                        UserInput.from_log(message, link_to=self._link_to) if self._is_spoken(message) else None
                    )
                else:
                    self.current = exchange or self._add_exchange(event)
                    self.current.queued, self.current.updated_at = False, event["time"]
            case {"type": "input_finished"} | {"type": "run_retried"}:
                for exchange in filter(None, map(self.by_input, event["inputIds"])):
                    exchange.ending = event if event["type"] == "input_finished" else None
                    exchange.queued, exchange.updated_at = False, event["time"]
                    exchange.steps = exchange.shown_steps
                self.run_id = event.get("runId")
                if self.current and self.current.ending:
                    for call in self._held_back:
                        _relay(self.current, call)
                    self._held_back = []
            case {"type": "agent_start"}:
                self.run_id = event.get("runId")
            case {"type": "agent_settled"}:
                self.run_id = None

    def _add_exchange(self, event: JsonObject) -> Exchange:
        message = event["message"]
        spoken = self._is_spoken(message)
        self.exchanges.append(
            Exchange(
                message["inputId"],
                UserInput.from_log(message, event["seq"] if event["type"] == "input_accepted" else None, self._link_to),
                event["time"],
                spoken=spoken,
                call_owners=self._call_owners,
            )
        )
        return self.exchanges[-1]

    def _is_spoken(self, message: JsonObject) -> bool:
        by_timer = message.get("byTimer") or message["inputId"] == self._timer_input_id
        return bool(not by_timer and "childId" not in message.get("metadata", {}) and not message.get("unknown"))

    def _apply_to_answer(self, exchange: Exchange, event: JsonObject) -> None:
        step = exchange.steps[-1] if exchange.steps and exchange.steps[-1].state == "streaming" else None
        match event:
            case {"type": "message_start", "message": {"role": "assistant"}}:
                self._answer_seq = event["seq"]
                _add_step(exchange, state="streaming")
            case {"type": "message_update", "assistantMessageEvent": update} if step:
                _extend(exchange, step, update)
            case {"type": "message_partial", "message": message} if step:
                _rewrite(exchange, step, message["content"])
                if step.blocks:
                    step.blocks[-1].done = False
                    step.blocks[-1].text = message.get("openArguments", step.blocks[-1].text)
            case {"type": "message_end", "message": {"role": "assistant"} as message} if step:
                broken = message["stopReason"] in ("error", "aborted")
                # The calls of a broken answer never run.
                content = [block for block in message["content"] if not (broken and block["type"] == "toolCall")]
                _rewrite(exchange, step, content)
                step.state = "broken" if broken else "done"
                step.incomplete = "length" if message["stopReason"] == "length" else message.get("incomplete")
                step.citations = [one for block in content for one in block.get("citations", ())]
                logged_ids = [block["id"] for block in content if block["type"] == "toolCall"]
                self._calls = dict(zip(logged_ids, step.calls, strict=True))
                for call in step.calls:
                    call.done = True

    def _apply_to_calls(self, exchange: Exchange, event: JsonObject) -> None:
        match event:
            case {"type": "tool_execution_start", "toolCallId": call_id, "parentToolCallId": caller_id}:
                if caller := self._calls.get(caller_id) or self._nested.get(caller_id):
                    caller.nested[call_id] = self._nested[call_id] = Call(call_id, event["toolName"])
            case {"type": "tool_execution_end", "toolCallId": call_id, "parentToolCallId": caller_id}:
                if caller := self._calls.get(caller_id) or self._nested.get(caller_id):
                    caller.nested.pop(call_id, None)
                self._nested.pop(call_id, None)
            case {"type": "approval_requested"}:
                if call := self._begin_wait(exchange, event, event["approvalId"], "approval"):
                    call.approval = Approval(event["approvalId"], why=event.get("reason"), again=bool(call.approval))
            case {"type": "wait_started"}:
                if call := self._begin_wait(exchange, event, event["waitId"], event["kind"]):
                    call.answered_by_user = call.asks is not None
            case {"type": "approval_resolved"} if call := self._end_wait(event["approvalId"]):
                assert call.approval
                call.approval.decision, call.approval.reason = event["decision"], event.get("reason")
                if "args" in event:
                    _set_arguments(call, event["args"])
                if call.id == event["approvalId"]:
                    call.result = Result(f"The call was {event['decision']}.", is_error=call.approval.refused)
            case {"type": "wait_ended"} if (call := self._end_wait(event["waitId"])) and call.id == event["waitId"]:
                call.result = Result(f"The wait was {event['reason']}.", is_error=event["reason"] != "resolved")
            case {"type": "tool_execution_end"} if call := self._calls.get(event["toolCallId"]):
                result = event.get("result", {})
                text, images = split_content(result.get("content", []))
                value = result.get("details") if call.answered_by_user else None
                call.result = Result(text, images, event["isError"], value)

    def _apply_to_outputs(self, exchange: Exchange, event: JsonObject) -> None:
        """A file comes with the next result, since a remote tool writes by commands, which name no call."""
        outputs = exchange.outputs
        match event:
            case {"type": "file_written", "path": path} if self._link_to and path.startswith(f"{OUTPUTS}/"):
                if path in outputs or len(outputs) < MAX_SHOWN_OUTPUTS:
                    name, link = path.rpartition("/")[2], self._link_to(path, event["seq"])
                    outputs[path] = OutputFile(path, Attachment(event["mimeType"], "", name, path, link))
            case {"type": "file_deleted", "path": path}:
                outputs.pop(path, None)
            case {"type": "tool_execution_end", "isError": False} if call := self._calls.get(event["toolCallId"]):
                for output in () if call.answered_by_user else outputs.values():
                    output.call = output.call or call

    def _begin_wait(self, exchange: Exchange, event: JsonObject, wait_id: str, kind: str) -> Call | None:
        nested = self._nested.get(event["toolCallId"])
        owner = nested or self._calls.get(event["toolCallId"])
        if owner and ("childId" not in event or kind == "agent"):
            call = owner
            if nested and kind in ("approval", "question", "client"):
                # No step has a call that a tool makes. It is shown as one of its own, under the id of its wait.
                call = Call(wait_id, event["toolName"], "{}", done=True)
                _relay(exchange, call)
            if nested:
                nested.nested = {} if call is nested else {wait_id: call}
        elif kind in ("approval", "question"):
            # The call is a sub-agent's, and no step has it. It is shown as one of its own, under the id of its wait.
            call = Call(wait_id, event["toolName"], "{}", done=True)
            if exchange.ending or (owner and owner.wait):
                _relay(exchange, call)
            else:  # A sub-agent in the background must not interrupt the answer in progress.
                self._held_back.append(call)
        else:
            return None
        if "args" in event:
            _set_arguments(call, event["args"])
        call.wait, call.child_id = Wait(wait_id, kind, event.get("expiresAt")), event.get("childId")
        self._waiting[wait_id], exchange.updated_at = call, event["time"]
        return call

    def _end_wait(self, wait_id: str) -> Call | None:
        if call := self._waiting.pop(wait_id, None):
            call.wait = None
        return call


def _add_step(exchange: Exchange, state: Literal["streaming", "done"]) -> Step:
    if exchange.steps and exchange.steps[-1].state == "broken":
        exchange.steps.pop()
    step = Step(f"{exchange.id}-{len(exchange.steps) + 1}", state=state)
    exchange.steps.append(step)
    return step


def _relay(exchange: Exchange, call: Call) -> None:
    exchange.steps.append(Step(f"{exchange.id}-{len(exchange.steps) + 1}", [call], "done", relayed=True))


def _extend(exchange: Exchange, step: Step, update: JsonObject) -> None:
    kind, _, edge = update["type"].partition("_")
    at = update["contentIndex"]
    if edge == "start" and at >= len(step.blocks):
        step.blocks += [Prose("thinking") for _ in range(at - len(step.blocks))]  # The view hides these.
        for block in step.blocks:
            block.done = isinstance(block, Prose)
        if kind == "toolcall":
            step.blocks.append(Call(_distinct_id(exchange, step, update.get("id", "")), update.get("toolName", "")))
        else:
            step.blocks.append(
                Prose("text" if kind == "text" else "thinking", commentary=update.get("commentary", False))
            )
    elif at < len(step.blocks):
        step.blocks[at].text += update.get("delta", "")
        # A call is final only when its whole answer is, since the answer may yet fail.
        step.blocks[at].done = edge == "end" and kind != "toolcall"


def _rewrite(exchange: Exchange, step: Step, content: list[JsonObject]) -> None:
    streamed, step.blocks = {call.id: call.text for call in step.calls}, []
    for block in content:
        made: Block
        if block["type"] == "toolCall":
            call_id = _distinct_id(exchange, step, block["id"])
            made = Call(call_id, block["name"], streamed.get(call_id, ""))
            _set_arguments(made, block.get("arguments", {}))
        elif block["type"] == "text":
            made = Prose("text", block["text"], done=True, commentary=block.get("commentary", False))
        else:
            made = Prose("thinking", block.get("thinking", ""), done=True)
        step.blocks.append(made)


def _set_arguments(call: Call, args: JsonObject) -> None:
    """The text stays as the model spelt it, if it means the same, because front ends have been sent that."""
    call.args = args
    with suppress(CommandError):
        if call.text and encode(parse_object(call.text)) == encode(args):
            return
    call.text = encode(args).decode()


def _distinct_id(exchange: Exchange, step: Step, call_id: str) -> str:
    """Some models use an id again in their next step or answer, and front ends would take the two calls for one.

    It is empty for an id that the log will replace when the answer ends. Such a call is not sent until then.
    """
    if not call_id or "/" in call_id or any(call.id == call_id for call in step.calls):
        return ""
    taken = any(call.id == call_id for call in exchange.calls)
    own_id = f"{step.id}-{len(step.blocks)}"
    if (owners := exchange.call_owners) is not None:
        holders = owners.setdefault(call_id, frozenset({exchange.id}))
        taken = taken or own_id in owners or holders.isdisjoint({exchange.id, exchange.user_input.id})
    return own_id if taken else call_id
