"""When a command sent with `wait` is finished, and what its caller is then told.

The outcome is read from the events after the command's own, so a resent request finds it however late it comes.
"""

from typing import Any

import msgspec

from turnstream.engine.state import NO_USAGE, State
from turnstream.protocol import commands as cmd
from turnstream.protocol import events as ev
from turnstream.protocol import replies
from turnstream.protocol.errors import CommandError
from turnstream.protocol.wire import JsonObject, Wire

ENDINGS = frozenset({"input_finished", "compaction_end", "session_rewound", "rewind_failed", "bash_finished"})


class Waiting:
    """Show it each of the `ENDINGS` from `reply["seq"]` on, then ask for the outcome in the state that they led to."""

    def __init__(self, command: cmd.Waitable, reply: JsonObject) -> None:
        self._command, self._reply = command, reply
        self._ending: ev.AnyEvent | None = None

    def see(self, event: ev.AnyEvent) -> None:
        if not self._ending and self._ends(event):
            self._ending = event

    def outcome(self, state: State) -> Wire | None:
        """The final reply, or None while there is none yet."""
        match self._command, self._ending:
            case cmd.Prompt() | cmd.ResumePending() | cmd.Retry() | cmd.RunInput(), _:
                return self._input_outcome(state)
            case cmd.Abort(), _:
                return None if state.run and state.run.abort else replies.Done(seq=state.seq)
            case cmd.Close() | cmd.Delete(), _:
                return replies.Done(seq=state.seq) if state.closed and not (state.hooks or state.claims) else None
            case _, ev.CompactionEnd(result=None, error_message=error) | ev.RewindFailed(error_message=error):
                raise CommandError("failed", error or "Aborted.")
            case _, ev.CompactionEnd(result=result):
                return result
            case _, ev.SessionRewound(seq=seq):
                return replies.Done(seq=seq)
            case _, ev.BashFinished(message=done):
                return replies.BashResult(
                    output=done.output, exit_code=done.exit_code, cancelled=done.cancelled, truncated=done.truncated
                )
        return None

    def _ends(self, event: ev.AnyEvent) -> bool:
        match self._command:
            case cmd.Compact():
                return isinstance(event, ev.CompactionEnd)
            case cmd.Rewind():
                return isinstance(event, ev.SessionRewound | ev.RewindFailed)
            case cmd.Bash():
                return isinstance(event, ev.BashFinished)
        return isinstance(event, ev.InputFinished) and self._reply.get("inputId") in event.input_ids

    def _input_outcome(self, state: State) -> Wire | None:
        run, ending, input_id = state.run, self._ending, self._reply["inputId"]
        fields: dict[str, Any]
        if isinstance(ending, ev.InputFinished):
            # If only a compaction is left of the run, wait for it, so that the caller's next prompt is not `busy`.
            if run and run.id == ending.run_id and not (run.prompt or run.unanswered or state.queued):
                return None
            fields = msgspec.structs.asdict(ending)
            del fields["session_id"], fields["time"]
        elif not run:
            fields = {"input_ids": [input_id], "outcome": "deferred", "usage": NO_USAGE, "seq": state.seq}
            fields |= {"key": state.key, "metadata": state.metadata, "tenant": state.tenant}
        else:
            return None
        if isinstance(self._command, cmd.ResumePending):
            return replies.ResumedAndFinished(pending=True, input_id=input_id, **fields)
        return replies.Finished(input_id=input_id, **fields)
