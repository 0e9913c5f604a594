"""The events that change what a model is sent: compactions, rewinds, and what is withheld."""

from typing import ClassVar, Literal

from turnstream.protocol.events.base import LoggedEvent
from turnstream.protocol.messages import Usage
from turnstream.protocol.views import a_summary, an_error, not_in_chat, only, shown, shown_by, shown_in_log
from turnstream.protocol.wire import Wire

CompactionReason = Literal["manual", "threshold", "overflow"]
SummarySource = Literal["compaction", "branchSummary"]
WithheldKind = Literal["messages", "images", "thinking", "files"]


_a_result = only(log="tokensBefore firstKeptSeq usage", summary=a_summary)


@shown_by(_a_result)
class CompactionResult(Wire, frozen=True, kw_only=True):
    summary: str
    tokens_before: int
    first_kept_seq: int
    usage: Usage


@shown("reason")
class CompactionStart(LoggedEvent, frozen=True, kw_only=True, tag="compaction_start"):
    """The session went to the compaction service."""

    reason: CompactionReason


@shown("reason aborted willRetry", result=not_in_chat(_a_result), errorMessage=an_error)
class CompactionEnd(LoggedEvent, frozen=True, kw_only=True, tag="compaction_end"):
    """A compaction ended. With `willRetry`, the interrupted turn is tried again."""

    reason: CompactionReason
    aborted: bool
    will_retry: bool
    result: CompactionResult | None = None
    error_message: str | None = None


@shown_in_log("attempt maxAttempts delayMs", errorMessage=an_error)
class SummarizationRetryScheduled(LoggedEvent, frozen=True, kw_only=True, tag="summarization_retry_scheduled"):
    """A failed summary will be tried again after a delay."""

    attempt: int
    max_attempts: int
    delay_ms: int
    error_message: str


@shown_in_log("source reason")
class SummarizationRetryAttemptStart(LoggedEvent, frozen=True, kw_only=True, tag="summarization_retry_attempt_start"):
    """A summary's retry began."""

    source: SummarySource
    reason: CompactionReason | None = None


@shown_in_log()
class SummarizationRetryFinished(LoggedEvent, frozen=True, kw_only=True, tag="summarization_retry_finished"):
    """A summary's retries are over, whatever their outcome."""


@shown("toSeq", log="usage", summary=a_summary)
class SessionRewound(LoggedEvent, frozen=True, kw_only=True, tag="session_rewound"):
    """The conversation went back to what it was at `toSeq`."""

    to_seq: int
    summary: str | None = None
    usage: Usage | None = None


@shown_in_log("toSeq")
class RewindStarted(LoggedEvent, frozen=True, kw_only=True, tag="rewind_started"):
    """A rewind waits for the summary of the branch that it leaves."""

    to_seq: int


@shown_in_log("toSeq aborted", errorMessage=an_error)
class RewindFailed(LoggedEvent, frozen=True, kw_only=True, tag="rewind_failed"):
    """A rewind's summary failed or was aborted, so the conversation stays as it is."""

    to_seq: int
    aborted: bool
    error_message: str


@shown_in_log("seqs what api model", errorMessage=an_error)
class ContextWithheld(LoggedEvent, frozen=True, kw_only=True, tag="context_withheld"):
    """This model refuses the messages with these seqs, or this part of them, and is no longer sent them."""

    since_format: ClassVar[int] = 2  # An older worker would send them again, and then cut the history by guesswork.

    seqs: list[int]
    what: WithheldKind
    error_message: str
    api: str
    model: str


@shown_in_log()
class WithheldRestored(LoggedEvent, frozen=True, kw_only=True, tag="withheld_restored"):
    """Every model is again sent all that was withheld from it."""

    since_format: ClassVar[int] = 2


class MemoryShown(LoggedEvent, frozen=True, kw_only=True, tag="memory_shown"):
    """The model is sent this text about `MEMORY.md`, together with the latest message, from the open answer on."""

    since_format: ClassVar[int] = 3

    text: str


AnyContextEvent = (
    CompactionStart
    | CompactionEnd
    | SummarizationRetryScheduled
    | SummarizationRetryAttemptStart
    | SummarizationRetryFinished
    | SessionRewound
    | RewindStarted
    | RewindFailed
    | ContextWithheld
    | WithheldRestored
    | MemoryShown
)
