"""The conversation as callers read it: the messages of the log, less those that a rewind left behind."""

from turnstream.protocol import events as ev
from turnstream.protocol.messages import BranchSummaryMessage, CompactionSummaryMessage, Message

WITH_MESSAGES = frozenset({"message_end", "message_added", "message_imported", "compaction_end", "session_rewound"})


def message_of(event: ev.AnyEvent) -> Message | None:
    """The message that an event adds to the conversation."""
    match event:
        case ev.MessageEnd() | ev.MessageAdded() | ev.MessageImported():
            return event.message
        case ev.CompactionEnd(result=ev.CompactionResult() as result):
            return CompactionSummaryMessage(
                summary=result.summary, tokens_before=result.tokens_before, timestamp=event.time
            )
        case ev.SessionRewound(summary=str(summary)):
            return BranchSummaryMessage(summary=summary, timestamp=event.time)
    return None


def visible_ranges(rewinds: tuple[tuple[int, int], ...], seq: int) -> list[range]:
    """The seqs whose messages make up the conversation at `seq`, in order."""
    ranges = []
    for rewound_at, target in reversed(rewinds):
        if rewound_at <= seq:
            ranges.append(range(rewound_at, seq + 1))
            seq = target
    return [range(1, seq + 1), *reversed(ranges)]
