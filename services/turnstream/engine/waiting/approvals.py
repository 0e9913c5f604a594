"""A call that a person must allow before it runs."""

from collections.abc import Collection
from typing import Any, NamedTuple

from turnstream.engine import notes
from turnstream.engine.fold import fingerprint
from turnstream.engine.state import Call, Meaning, State
from turnstream.engine.step import Step
from turnstream.engine.waiting import waits
from turnstream.protocol import commands as cmd
from turnstream.protocol import events as ev
from turnstream.protocol.errors import CommandError
from turnstream.protocol.tools import ToolSpec
from turnstream.protocol.wire import JsonObject, clip, encode


class Request(NamedTuple):
    """Says that a call must be approved first: why, within what time, and what its tool means now."""

    reason: str | None = None
    timeout_s: float | None = None
    meaning: Meaning | None = None


def required(call: Call, args: JsonObject, spec: ToolSpec, by_hook: Request | None) -> Request | None:
    """The approval that the call still needs before it runs with these arguments.

    An approval binds what was shown. So it is asked for again if the arguments or their meaning have changed since.
    """
    if not (call.approved or by_hook or spec.approval):
        return None
    meaning, request = meaning_of(spec.schema), by_hook or Request()
    request = request._replace(timeout_s=request.timeout_s or spec.approval_timeout_s, meaning=meaning)
    if not call.approved:
        return request
    if fingerprint(args) != fingerprint(call.args):
        return request._replace(reason="A hook changed the arguments that were approved.")
    if has_changed(call, args, spec):
        defaults = {name: value for name, value in _defaults(spec.schema).items() if name not in args}
        also = f" It would also use the defaults {clip(encode(defaults).decode(), 2_000)}." if defaults else ""
        return request._replace(reason=f"The tool has changed since this call was shown.{also}")
    return None


def has_changed(call: Call, args: JsonObject, spec: ToolSpec) -> bool:
    """Whether the tool makes something else of these arguments than when the approval was asked for."""
    return call.meaning is not None and _applied(call.meaning, args) != _applied(meaning_of(spec.schema), args)


def meaning_of(schema: JsonObject) -> Meaning:
    defaults = {name: fingerprint(value) for name, value in _defaults(schema).items()}
    rules = _without_prose(schema)
    for name in defaults:
        del rules["properties"][name]["default"]
    return Meaning(fingerprint(rules), defaults)


def _applied(meaning: Meaning, args: JsonObject) -> tuple[str, dict[str, str]]:
    """The default of a parameter that the call gives makes no difference to it."""
    return meaning.rules, {name: default for name, default in meaning.defaults.items() if name not in args}


def _defaults(schema: JsonObject) -> JsonObject:
    properties = schema.get("properties")
    parameters = properties.items() if isinstance(properties, dict) else ()
    return {name: inner["default"] for name, inner in parameters if isinstance(inner, dict) and "default" in inner}


def _without_prose(schema: Any) -> Any:
    """A reworded description asks nobody again. A parameter that is named `description` has a schema, and not text."""
    if isinstance(schema, list):
        return [_without_prose(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: _without_prose(value)
        for key, value in schema.items()
        if not (key in ("description", "title") and isinstance(value, str))
    }


def ask(step: Step, call_id: str, args: JsonObject, request: Request) -> None:
    step.emit(
        ev.ApprovalRequested(
            approval_id=step.mint("a"),
            tool_call_id=call_id,
            tool_name=step.run.calls[call_id].name,
            args=args,
            reason=request.reason,
            expires_at=step.time_after(request.timeout_s),
        )
    )
    if request.meaning:
        step.note(notes.ApprovalBound(tool_call_id=call_id, meaning=request.meaning))


def pending(state: State, approval_id: str) -> Call | None:
    call = waits.find(state, approval_id)
    return call if call and call.awaits_approval else None


def to_check(state: State, command: cmd.Approve) -> tuple[str, JsonObject] | None:
    """The tool and arguments that this answer would run, if the agent's worker can say whether they still fit."""
    call, run = pending(state, command.approval_id), state.run
    if not (command.allow and call and run) or run.guest_token:
        return None
    if any(tool.name == call.name for tool in run.client_tools):
        return None
    return call.name, call.args if command.args is None else command.args


def answer(step: Step, command: cmd.Approve, hooks: Collection[str] = ()) -> None:
    """`hooks` are those that the run's agent has now."""
    waits.expire(step)
    decision: ev.Decision = "approved" if command.allow else "denied"
    if earlier := step.state.ended_waits.get(command.approval_id):
        if earlier.outcome != decision or fingerprint(command.args) not in earlier.same_answers:
            how = f"{decision} with other arguments" if earlier.outcome == decision else earlier.outcome
            raise CommandError("conflict", f"This approval is settled: it was {how}. Prompt the agent to ask anew.")
        return
    if not (call := pending(step.state, command.approval_id)):
        raise CommandError(
            "not_found", f"No approval {command.approval_id[:80]!r} is pending. get_state lists those that are."
        )
    args = None if fingerprint(command.args) == fingerprint(call.args) else command.args
    waits.end_approval(step, call, decision, command.actor, command.reason, args, hooks)
