"""What `redact` accepts, and what it logs."""

from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from turnstream.engine import notes
from turnstream.engine.redaction.erasers import Eraser
from turnstream.engine.redaction.finder import Finder
from turnstream.engine.redaction.traces import LogEraser
from turnstream.engine.run import work
from turnstream.engine.run.recording import NO_DIGEST
from turnstream.engine.state import Lane, State
from turnstream.engine.step import Step
from turnstream.protocol import commands as cmd
from turnstream.protocol import events as ev
from turnstream.protocol.errors import CommandError
from turnstream.protocol.limits import MAX_NAME_CHARS
from turnstream.protocol.replies import RedactedSession

MIN_TEXT_CHARS = 3
MAX_TEXT_CHARS = 10_000
HOLD_MS = 5_000
"""How long other writers leave a sealed log to its redaction, before they take it for dead."""


def check(command: cmd.Redact) -> None:
    if [command.text, command.seq, command.path].count(None) != 2:
        raise CommandError("invalid_request", "Give exactly one of `text`, `seq` and `path`.")
    if len(command.replacement) > MAX_NAME_CHARS:
        raise CommandError("too_large", f"The `replacement` may have {MAX_NAME_CHARS} characters. Shorten it.")
    if command.text is None:
        return
    if len(command.text) > MAX_TEXT_CHARS:
        raise CommandError("too_large", f"`text` may have {MAX_TEXT_CHARS:,} characters. Give the message's `seq`.")
    if len(command.text.strip()) < MIN_TEXT_CHARS:
        raise CommandError(
            "invalid_request", f"So short a `text` would be erased all over. Give {MIN_TEXT_CHARS} characters or more."
        )
    if Finder([command.text], "").is_in(command.replacement):
        raise CommandError("invalid_request", "The `replacement` holds the `text`. Choose another.")


def seal(step: Step) -> None:
    """Close the session's stream, whatever is in progress, so that the log can be rewritten to its end."""
    if not step.state.archived:
        step.note(notes.Archived(held_until=step.now_ms + HOLD_MS))


class Rewriting(NamedTuple):
    """What was changed in one log. `erased_until` is when the latest of the blobs that it no longer names was begun."""

    seqs: list[int]
    commits: list[ev.RewrittenCommit]
    files: int
    erased_until: int


def conclude(
    step: Step, command: cmd.Redact, rewriting: Rewriting, before: State, unwarned: list[Lane]
) -> RedactedSession:
    """The step begins at the rewritten log's end. `before` is the state there as it was.

    The workers of the lanes `unwarned` could log what they still hold, so they lose their claims.
    """
    finder = Finder([command.text] if command.text else [], command.replacement)
    actor, reason = (text and finder.replaced(text) for text in (command.actor, command.reason))
    event = step.emit(ev.Redacted(seqs=rewriting.seqs, commits=rewriting.commits, actor=actor, reason=reason))
    if rewriting.erased_until:  # A command that found its bytes in one of those blobs must not name it now.
        step.note(notes.BlobsDropped(uploads_until=rewriting.erased_until))
    for lane in unwarned:
        work.release(step, lane, "handover")
    if before.run and step.state.run:
        for call in step.state.run.calls.values():
            if call.result is None and call.args != before.run.calls[call.id].args:
                _withdraw_approval(step, call.id)
    done = RedactedSession(session_id=event.session_id, seq=event.seq, events=len(event.seqs), files=rewriting.files)
    if command.request_id and not finder.is_in(command.request_id):
        step.note(notes.Answered(request_id=command.request_id, digest=NO_DIGEST, reply=msgspec.to_builtins(done)))
    return done


def earlier_reply(state: State, command: cmd.Redact) -> RedactedSession | None:
    """What an earlier copy of this request did to the session."""
    if not (first := state.requests.get(command.request_id or "")):
        return None
    try:
        return msgspec.convert(first.reply, RedactedSession)
    except msgspec.ValidationError:
        raise CommandError("conflict", "This `requestId` was used for another request. Give each its own.") from None


class StillThere(CommandError):
    """No digest of a redaction is kept, as it would let anyone guess the text. So a repeat is told by what it finds."""

    def __init__(self, session_id: str) -> None:
        super().__init__(
            "conflict",
            f"This `requestId` has already redacted {session_id}, which holds what is now asked for: "
            "that is something else, or has come since. Send the request with a new `requestId` to erase it.",
        )


def _withdraw_approval(step: Step, call_id: str) -> None:
    """An approval binds what was shown, and the call's arguments have changed."""
    call = step.run.calls[call_id]
    if isinstance(asked := call.wait, ev.ApprovalRequested):
        reason = "Its arguments were redacted."
        step.emit(ev.ApprovalResolved(approval_id=asked.approval_id, decision="aborted", reason=reason))
        step.emit(replace(asked, approval_id=step.mint("a"), session_id=""))
    elif call.approved:
        step.note(notes.ApprovalWithdrawn(tool_call_id=call_id))


class Caution(Struct, frozen=True):
    """Tells a worker what was erased, since the model call or the tool that it awaits began with that. Never stored."""

    texts: list[str]
    replacement: str
    call_ids: tuple[str, ...]
    short_texts: frozenset[str] = frozenset()

    @classmethod
    def of(cls, eraser: Eraser) -> "Caution":
        return cls(eraser.finder.texts, eraser.replacement, eraser.call_ids, eraser.short_texts)

    def heed(self, step: Step) -> None:
        eraser = LogEraser(Eraser(self.texts, self.replacement, self.call_ids, self.short_texts), has_erased=True)
        # The request held what was erased, so it is not recorded.
        records = [
            notes.RequestRecorded(edits=[]) if isinstance(one, notes.RequestRecorded) else one for one in step.records
        ]
        erased = iter(eraser.erase(msgspec.json.decode(msgspec.json.encode(records))))
        step.rewrite(lambda record: msgspec.convert(next(erased), type(record)))
