"""Whether two answers decide the same. Arguments and outputs are compared as JSON values, with defaults filled in."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec import UNSET

from turnstream.protocol.messages import AssistantMessage, ToolCall
from turnstream.protocol.tools import FINAL_RESULT
from turnstream.protocol.wire import JsonObject
from turnstream.rehearsal.report import Call, Decision, Kind, Verdict
from turnstream.rehearsal.survey import PastAnswer

_GRAVEST_FIRST: tuple[Verdict, ...] = ("denied", "edited", "approved")
_MAX_DEPTH = 64  # A schema may refer to itself.


class Schemas(NamedTuple):
    """The new agent's, at one moment."""

    tools: Mapping[str, JsonObject]
    output: JsonObject | None = None


class Difference(NamedTuple):
    """`places` are the arguments, or the parts of the output, that differ."""

    kind: Kind
    tool: str | None = None
    places: frozenset[tuple[str, ...]] = frozenset()
    judge_says: str | None = None


def decision_in(message: AssistantMessage, past: PastAnswer) -> Decision:
    """The old answer. A call that failed then has a `problem`, so that a refusal of it now is no change."""
    calls = [_past_call(call, past) for call in message.tool_calls if not (past.output and call.name == FINAL_RESULT)]
    noted = past.output or {}
    return Decision(
        calls=calls,
        text=message.text,
        output=noted.get("output", UNSET),
        problem=noted.get("errorMessage"),
        incomplete=message.incomplete,
    )


def _past_call(call: ToolCall, past: PastAnswer) -> Call:
    """A verdict on a call that a tool made counts for the model's call which led to it."""
    own = past.approvals.get(call.id, {})
    nested = [approval for call_id, approval in past.approvals.items() if call_id.startswith(f"{call.id}/")]
    by_verdict = {_verdict_of(approval): approval for approval in (*nested, own) if approval}
    verdict = next((verdict for verdict in _GRAVEST_FIRST if verdict in by_verdict), None)
    return Call(
        name=call.name,
        arguments=call.arguments,
        verdict=verdict,
        reason=by_verdict[verdict].get("reason") if verdict else None,
        corrected=own.get("args"),
        problem="It failed." if call.id in past.failed_calls and verdict != "denied" else None,
    )


def _verdict_of(approval: JsonObject) -> Verdict:
    return "denied" if approval["decision"] == "denied" else "edited" if "args" in approval else "approved"


class Pairing(NamedTuple):
    kept: list[tuple[Call, Call]]
    dropped: list[Call]
    added: list[Call]


def pair(before: Decision, after: Decision, schemas: Schemas) -> Pairing:
    """Calls of one answer run together, so their order does not count. Two equal calls are two calls."""
    found = Pairing([], [], [])
    unmatched = [(call, _arguments(call, schemas)) for call in after.calls]
    # Of two equal calls that were approved and denied, one that is still made is taken for the approved one.
    for call in sorted(before.calls, key=lambda call: call.verdict != "approved"):
        arguments = _arguments(call, schemas)
        for index, (other, its_arguments) in enumerate(unmatched):
            if other.name == call.name and not _places(arguments, its_arguments):
                found.kept.append((call, unmatched.pop(index)[0]))
                break
        else:
            found.dropped.append(call)
    found.added.extend(call for call, _ in unmatched)
    return found


def difference(before: Decision, after: Decision, schemas: Schemas) -> Difference | None:
    """The gravest way in which they differ. The wording of a text is left to a judge."""
    old_names, new_names = ([call.name for call in one.calls] for one in (before, after))
    for name in (*old_names, *new_names):
        if old_names.count(name) != new_names.count(name):
            return Difference("tool", name)
    kept, dropped, added = pair(before, after, schemas)
    if dropped:
        pairs = zip(*(sorted(calls, key=lambda call: call.name) for calls in (dropped, added)), strict=True)
        places = [_places(_arguments(old, schemas), _arguments(new, schemas), (old.name,)) for old, new in pairs]
        return Difference("arguments", dropped[0].name, frozenset().union(*places))
    for old, new in kept:
        if new.problem and not old.problem:
            return Difference("arguments" if new.name in schemas.tools else "tool", new.name)
    outputs = (with_defaults(one.output, schemas.output) for one in (before, after))
    if (differing := _places(*outputs)) or (after.problem and not before.problem):
        return Difference("output", places=differing)
    return Difference("text") if after.incomplete and after.incomplete != before.incomplete else None


def is_noise(first: Difference | None, second: Difference | None, between: Difference | None) -> bool:
    """Whether two new answers vary as much as they differ from the old one. `between` is their own difference."""
    if not (first and second):
        return True
    steady = (first.places | second.places) - (between.places if between else frozenset())
    return bool(first.places and second.places) and not steady


def verdict_on(dropped: list[Call], before: Decision, past: PastAnswer) -> Verdict | None:
    """The verdict on a call that is no longer made, or else on any call, or else the rating."""
    on_dropped, on_any = ({call.verdict for call in calls} for calls in (dropped, before.calls))
    if "approved" in on_dropped:
        return "approved"
    return next((one for verdicts in (on_dropped, on_any) for one in _GRAVEST_FIRST if one in verdicts), past.rating)


def _arguments(call: Call, schemas: Schemas) -> Any:
    return with_defaults(call.arguments, schemas.tools.get(call.name))


def with_defaults(value: Any, schema: Any, root: Any = None, depth: int = 0) -> Any:
    if not (isinstance(schema, dict) and isinstance(value, dict | list)) or depth > _MAX_DEPTH:
        return value
    root, depth = root or schema, depth + 1
    for part in (_referred_to(schema, root), *schema.get("allOf", ()), _only_alternative(schema)):
        value = with_defaults(value, part, root, depth)
    if isinstance(value, list):
        return [with_defaults(item, schema.get("items"), root, depth) for item in value]
    properties = schema.get("properties")
    properties = properties if isinstance(properties, dict) else {}
    defaults = {name: one["default"] for name, one in properties.items() if isinstance(one, dict) and "default" in one}
    return {
        name: with_defaults(item, properties.get(name, schema.get("additionalProperties")), root, depth)
        for name, item in (defaults | value).items()
    }


def _referred_to(schema: JsonObject, root: Any) -> Any:
    start, *steps = str(schema.get("$ref")).split("/")
    for step in steps:
        root = root.get(step) if isinstance(root, dict) else None
    return root if start == "#" else None


def _only_alternative(schema: JsonObject) -> Any:
    """The schema of an optional value. With several alternatives, it is not known whose defaults apply."""
    others = [one for one in (*schema.get("anyOf", ()), *schema.get("oneOf", ())) if one != {"type": "null"}]
    return others[0] if len(others) == 1 else None


def _places(one: Any, other: Any, path: tuple[str, ...] = ()) -> frozenset[tuple[str, ...]]:
    """Where two JSON values differ. 1 is 1.0, but neither is true."""
    if isinstance(one, dict) and isinstance(other, dict):
        inner = [_places(one.get(key, UNSET), other.get(key, UNSET), (*path, key)) for key in one.keys() | other.keys()]
    elif isinstance(one, list) and isinstance(other, list) and len(one) == len(other):
        inner = [_places(item, other[index], (*path, str(index))) for index, item in enumerate(one)]
    else:
        return frozenset() if one == other and isinstance(one, bool) == isinstance(other, bool) else frozenset({path})
    return frozenset().union(*inner)
