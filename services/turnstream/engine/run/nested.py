"""The calls that a tool makes, and what it is given when it runs again.

Any tool runs again after a crash, and is then given back the calls that it had made. A *durable* tool also runs again
after a wait, so its calls may wait. In return it must ask for the same calls each time. Three rules make that possible,
and safe when it does not:

1. Results reach it one at a time, in the order in which the log has them, on the first execution as on any other.
2. Nothing starts or goes on until it has asked again for every call that the log has.
3. If it cannot go on, or ends, before it has, it fails with the difference.
"""

from collections import defaultdict, deque
from collections.abc import Sequence

from turnstream.engine import notes
from turnstream.engine.fold import fingerprint
from turnstream.engine.fold.calls import in_words, request_of
from turnstream.engine.run import calls
from turnstream.engine.state import Call, EndedCall, MemoryLook, Run, ValueForm
from turnstream.engine.step import Step
from turnstream.protocol import events as ev
from turnstream.protocol.limits import MAX_CALL_DEPTH, MAX_NESTED_BYTES, MAX_NESTED_CALLS
from turnstream.protocol.wire import JsonObject

MAX_OPEN = 250
"""How many calls of one durable tool are open at once. Further ones start as these end."""


class Recall:
    """The calls that earlier executions of a tool made, and that this one has not yet asked for."""

    def __init__(self, run: Run, caller: Call) -> None:
        made: list[Call | EndedCall] = [*caller.ended, *calls.open_within(run, caller)]
        made.sort(key=lambda call: int(call.id.rpartition("/")[2]))
        self._missing = {call.id: call for call in made}
        self._by_request = defaultdict[str, deque[str]](deque)
        for call in made:
            request = call.request if isinstance(call, EndedCall) else request_of(call.name, call.model_args)
            self._by_request[request].append(call.id)

    @property
    def is_complete(self) -> bool:
        return not self._missing

    def take(self, name: str, args: JsonObject) -> Call | EndedCall | None:
        """The earliest such call, as it was when this execution began."""
        equal = self._by_request.get(request_of(name, args)) if self._missing else None
        return self._missing.pop(equal.popleft()) if equal else None

    def difference(self, instead: tuple[str, JsonObject] | None) -> str:
        """Why a durable tool fails. `instead` is the first call that it asked for and the log does not have."""
        first = next(iter(self._missing.values()))
        logged = first.shown if isinstance(first, EndedCall) else in_words(first.name, first.model_args)
        now = f"it asked for {in_words(*instead)}" if instead else "it did not ask for that"
        return (
            f"The tool ran again, and made other calls than before. Its call {first.id} was {logged}, but now {now}. "
            "Its code has changed, or it depends on more than its arguments and the results of its calls."
        )


def start(step: Step, caller_id: str, name: str, args: JsonObject) -> Call | str:
    """Log the call that a tool makes, or say why it may not make it."""
    run = step.run
    if not (caller := run.calls.get(caller_id)) or caller.result:
        return "Not run: the calling tool has already finished."
    if run.nested_calls >= MAX_NESTED_CALLS or run.nested_bytes >= MAX_NESTED_BYTES:
        return (
            f"Not run: the tools of one turn may make {MAX_NESTED_CALLS:,} calls, with {MAX_NESTED_BYTES:,} bytes of "
            "arguments and results. Do the rest in another turn."
        )
    if caller_id.count("/") >= MAX_CALL_DEPTH:
        return f"Not run: calls may be nested {MAX_CALL_DEPTH} deep."
    if len(run.calls) >= 4 * calls.MAX_CALLS:
        return f"Not run: {4 * calls.MAX_CALLS:,} calls are open. Make fewer at once."
    call_id = f"{caller_id}/{caller.nested + 1}"
    step.emit(ev.ToolExecutionStart(tool_call_id=call_id, tool_name=name, args=args, parent_tool_call_id=caller_id))
    return run.calls[call_id]


def begin_durable(step: Step, call_id: str, args: JsonObject) -> None:
    """This goes with the first nested call, so a durable tool that makes none costs no more than any other."""
    if not (call := step.run.calls[call_id]).durable:
        changed = fingerprint(args) != fingerprint(call.args)
        step.note(notes.DurableBegun(tool_call_id=call_id, args=args if changed else None))


def note_looks(step: Step, call_id: str, looks: Sequence[MemoryLook]) -> None:
    """This goes with nested calls, which may depend on what was seen. `looks` begins with those that the log has."""
    if new := looks[len(step.run.calls[call_id].memory_looks) :]:
        step.note(notes.MemoryLooked(tool_call_id=call_id, looks=tuple(new)))


def room(caller: Call) -> int:
    """How many more calls a durable tool may start now."""
    return MAX_OPEN - (caller.nested - len(caller.ended))


def may_wait(run: Run, call: Call) -> bool:
    """A tool that is not durable cannot be stopped and run again, so nothing beneath it may wait."""
    caller = run.calls.get(call.parent or "")
    return not call.parent or bool(caller and caller.durable and may_wait(run, caller))


def cannot_wait(call: Call, *, for_approval: bool) -> str:
    why = f"Not run: {call.name} needs an approval" if for_approval else f"{call.name} waits for its result"
    return f"{why}, so only the model may call it, or a tool with durable=True."


def note_form(step: Step, call_id: str, form: ValueForm | None) -> None:
    """Call this just before the call ends."""
    call = step.run.calls.get(call_id)
    if form and call and call.parent and step.run.calls[call.parent].durable:
        step.note(notes.ValueGiven(tool_call_id=call_id, form=form))


def only_waits(run: Run, caller: Call, delivered: int) -> bool:
    """Whether a durable tool has been `delivered` all the results that there are, and each of its open calls waits."""
    if delivered < len(caller.ended):
        return False
    within = calls.open_within(run, caller)
    return bool(within) and all(call.is_idle for call in within)


def park(step: Step, call_id: str, delivered: int) -> None:
    """The tool has been stopped. If one of its calls has gone on meanwhile, it stays runnable, and so runs again."""
    if (call := step.run.calls.get(call_id)) and only_waits(step.run, call, delivered):
        step.note(notes.Parked(tool_call_id=call_id))


def ending_of(run: Run, caller_id: str, call_id: str) -> EndedCall | None:
    """The record of how this nested call has just ended."""
    ended = caller.ended if (caller := run.calls.get(caller_id)) else ()
    return next((ended[at] for at in reversed(range(len(ended))) if ended[at].id == call_id), None)


def work_done(caller: Call) -> str:
    """For the model, after a failure: it must not take the calls that have had their effect for undone."""
    done = [call.shown for call in caller.ended if not call.is_error]
    if not done:
        return ""
    which = "They were" if len(done) <= 10 else "The last were"
    return f"\n[{len(done):,} of its calls had succeeded, and are not undone. {which}: {'; '.join(done[-10:])}]"
