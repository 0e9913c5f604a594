"""Compactions and rewinds: how they begin, are retried, and end."""

from msgspec import Struct

from turnstream.engine import notes
from turnstream.engine.fold import summary_of
from turnstream.engine.policy import Policy
from turnstream.engine.prompt.cut import cut
from turnstream.engine.prompt.size import Size, measure
from turnstream.engine.prompt.suspects import withheld_from
from turnstream.engine.prompt.transcript import excerpt, transcript
from turnstream.engine.run import files, inputs, work
from turnstream.engine.state import Entry, State
from turnstream.engine.step import Step
from turnstream.protocol import events as ev
from turnstream.protocol.messages import ErrorKind, Usage


class Job(Struct, frozen=True):
    """The entries to summarise. With `to_seq`, they are the branch that a rewind leaves."""

    entries: list[Entry]
    max_tokens: int
    to_seq: int | None = None
    first_kept_seq: int = 0


def recover_from_overflow(step: Step, policy: Policy, error: str) -> None:
    if not policy.compacts:
        inputs.finish(step, "failed", error, "context_overflow")
    elif step.run.recovering:
        _end_compaction(step, "overflow", error=f"The context overflowed again after a compaction. {error}")
    else:
        step.emit(ev.CompactionStart(reason="overflow"))


def begin(step: Step, policy: Policy) -> Job | None:
    """What the worker that has just claimed the summary is to do. None if it has ended the summary instead."""
    state, summary, size = step.state, summary_of(step.state), measure(step.state, policy)
    if summary.retry_at:
        source: ev.SummarySource = "compaction" if summary.reason else "branchSummary"
        step.emit(ev.SummarizationRetryAttemptStart(source=source, reason=summary.reason))
    if summary.losses >= work.MAX_LOSSES:
        _give_up(step, f"{summary.losses} workers died while writing this summary.")
    elif not summary.reason:
        return Job(
            _sendable(state, policy, left_behind(state, summary.to_seq)), size.summary_limit, to_seq=summary.to_seq
        )
    elif _is_futile(state, size, summary.reason):
        _give_up(
            step,
            f"The instructions and tools take about {size.fixed:,} of the model's {size.window:,} tokens, which leaves "
            "no room for a conversation. Shorten them, offer fewer tools, or use a model with a larger context_window.",
        )
    elif count := cut(state, policy, summary.reason):
        first_kept_seq = state.context[count].seq if count < len(state.context) else state.seq + 1
        entries = _sendable(state, policy, state.context[:count])
        return Job(entries, size.summary_limit, first_kept_seq=first_kept_seq)
    elif summary.reason == "overflow":
        _give_up(step, "The newest input alone is too long for the model. Send a shorter one.")
    else:
        _give_up(step, "There is nothing to compact: all of the conversation is recent.")
    return None


def _is_futile(state: State, size: Size, reason: ev.CompactionReason) -> bool:
    """Whether the instructions and tools leave so little room that a compaction would not help.

    Once a run has failed and said so, the session compacts anyway, for as long as anything fits.
    """
    last_resort = reason == "overflow" and state.stuck and size.room > 0
    return size.cramped and reason != "manual" and not last_resort


def _sendable(state: State, policy: Policy, entries: list[Entry]) -> list[Entry]:
    """A message that the model refuses would have the summary's request refused too, or get into the summary."""
    withheld = withheld_from(state, policy.api, policy.model)
    return [entry for entry in entries if ("messages", entry.seq) not in withheld]


def _excerpt(step: Step, policy: Policy, job: Job) -> str:
    return excerpt(job.entries, max_chars=max(measure(step.state, policy).room, job.max_tokens))


def succeed(step: Step, policy: Policy, job: Job, text: str, usage: Usage, past: State | None) -> None:
    """End the compaction or rewind with this summary. `past` is the state at a rewind's target."""
    reason = summary_of(step.state).reason
    _release_summary_lane(step)
    if reason == "overflow" and step.state.stuck and len(text) > len(transcript(job.entries)) // 2:
        text = _excerpt(step, policy, job)  # The last summary did not fit either, so this one has to be shorter.
    if reason:
        result = ev.CompactionResult(
            summary=text,
            tokens_before=measure(step.state, policy).total,
            first_kept_seq=job.first_kept_seq,
            usage=usage,
        )
        step.emit(ev.CompactionEnd(reason=reason, result=result, aborted=False, will_retry=reason == "overflow"))
    else:
        assert past
        rewind(step, past, text, usage)


def fail(
    step: Step,
    policy: Policy,
    job: Job,
    error: str,
    usage: Usage,
    kind: ErrorKind | None = None,
    retry_after_ms: int | None = None,
) -> None:
    """Retry or give up. With no `kind`, the model answered, but not with a whole summary."""
    summary = summary_of(step.state)
    overflowed = summary.reason == "overflow"
    if overflowed and step.state.stuck and kind != "transient":
        # A run has already failed this way. Without a last resort, so would every later one.
        succeed(step, policy, job, _excerpt(step, policy, job), usage, None)
        return
    if usage.total_tokens:
        step.note(notes.Spent(usage=usage))
    attempt, failing_ms = summary.attempt + 1, step.now_ms - summary.failing_since if summary.attempt else 0
    delay_ms = policy.retry_delay_ms(attempt, retry_after_ms, step.chance, failing_ms if kind == "transient" else None)
    if delay_ms is None or not (kind == "transient" or (kind is None and overflowed)):
        _give_up(step, error)
        return
    step.emit(
        ev.SummarizationRetryScheduled(
            attempt=attempt, max_attempts=max(attempt, policy.max_retries), delay_ms=delay_ms, error_message=error
        )
    )
    work.release(step, "summary")


def refuse(step: Step, error: str, usage: Usage, code: ev.FailureCode = "budget_exceeded") -> None:
    """End the summary unwritten, since a cap, a budget or a hook forbids its next call."""
    if usage.total_tokens:
        step.note(notes.Spent(usage=usage))
    _give_up(step, error, code)


def abort(step: Step) -> None:
    """End the summary at once. Its worker has nothing worth keeping, and finds its claim gone."""
    summary = summary_of(step.state)
    _release_summary_lane(step)
    if summary.reason:
        step.emit(ev.CompactionEnd(reason=summary.reason, aborted=True, will_retry=False))
    else:
        step.emit(ev.RewindFailed(to_seq=summary.to_seq, aborted=True, error_message="Aborted."))


def left_behind(state: State, to_seq: int) -> list[Entry]:
    return [entry for entry in state.context if entry.seq > to_seq and entry.tokens]


def rewind(step: Step, past: State, summary: str | None = None, usage: Usage | None = None) -> None:
    files.restore(step, past.files)
    if past.seq < step.state.context_since:
        step.note(notes.ContextRestored(entries=past.context))
    step.emit(ev.SessionRewound(to_seq=past.seq, summary=summary, usage=usage))


def _give_up(step: Step, error: str, code: ev.FailureCode = "context_overflow") -> None:
    summary = summary_of(step.state)
    _release_summary_lane(step)
    if summary.reason:
        _end_compaction(step, summary.reason, error, code)
    else:
        step.emit(ev.RewindFailed(to_seq=summary.to_seq, aborted=False, error_message=error))


def _end_compaction(
    step: Step, reason: ev.CompactionReason, error: str, code: ev.FailureCode = "context_overflow"
) -> None:
    step.emit(ev.CompactionEnd(reason=reason, aborted=False, will_retry=False, error_message=error))
    if reason == "overflow":
        inputs.finish(step, "failed", error, code)


def _release_summary_lane(step: Step) -> None:
    if summary_of(step.state).attempt:
        step.emit(ev.SummarizationRetryFinished())
    work.release(step, "summary")
