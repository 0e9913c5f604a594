"""What changes the context: compactions, rewinds, and what is withheld from a model."""

from turnstream.engine import notes
from turnstream.engine.fold.rules import entry_of, on, spend, summary_of
from turnstream.engine.state import (
    NO_USAGE,
    State,
    Summary,
)
from turnstream.protocol import events as ev


@on
def _compaction_started(state: State, record: ev.CompactionStart) -> None:
    state.summary = Summary(record.reason, in_run=state.run is not None)


@on
def _instructed(state: State, record: notes.CompactionInstructed) -> None:
    summary_of(state).instructions = record.text


@on
def _compaction_ended(state: State, record: ev.CompactionEnd) -> None:
    if run := state.active_run:
        run.compacted, run.compaction_failed = True, record.result is None
        run.recovering |= record.reason == "overflow"
    if result := record.result:
        request = run.request if run and run.request_seq < result.first_kept_seq else ""
        # The summary that this one replaces comes first, though its seq is past those that it kept.
        kept = [
            entry
            for entry in state.context
            if entry.seq >= result.first_kept_seq and entry.message.role != "compactionSummary"
        ]
        state.context, state.context_since = [entry_of(record, request), *kept], record.seq
        _forget_withheld_that_left(state)
        spend(state, result.usage)
    state.summary = None


@on
def _rewind_started(state: State, record: ev.RewindStarted) -> None:
    state.summary = Summary(None, to_seq=record.to_seq)


@on
def _restored(state: State, record: notes.ContextRestored) -> None:
    state.context = record.entries.copy()


@on
def _rewound(state: State, record: ev.SessionRewound) -> None:
    state.failed_run = None
    state.context = [entry for entry in state.context if entry.seq <= record.to_seq]
    if record.summary is not None:
        state.context.append(entry_of(record))
    spend(state, record.usage or NO_USAGE)
    state.summary, state.context_since, state.stuck = None, record.seq, False
    _forget_withheld_that_left(state)
    state.rewinds += ((record.seq, record.to_seq),)


@on
def _rewind_failed(state: State, record: ev.RewindFailed) -> None:
    state.summary = None


@on
def _summary_retry_scheduled(state: State, record: ev.SummarizationRetryScheduled) -> None:
    summary = summary_of(state)
    summary.failing_since = summary.failing_since if summary.attempt else record.time
    summary.attempt, summary.retry_at = record.attempt, record.time + record.delay_ms


@on
def _summary_retry_started(state: State, record: ev.SummarizationRetryAttemptStart) -> None:
    summary_of(state).retry_at = 0


@on
def _spent(state: State, record: notes.Spent) -> None:
    spend(state, record.usage)


@on
def _fixed_part_measured(state: State, record: notes.FixedPartMeasured) -> None:
    state.fixed_tokens = record.tokens


@on
def _withheld(state: State, record: ev.ContextWithheld) -> None:
    state.withheld += (record,)


@on
def _withheld_restored(state: State, record: ev.WithheldRestored) -> None:
    state.withheld = ()


def _forget_withheld_that_left(state: State) -> None:
    seqs = {entry.seq for entry in state.context}
    state.withheld = tuple(event for event in state.withheld if not seqs.isdisjoint(event.seqs))
