"""When a compaction is due, and which part of the context it replaces."""

from turnstream.engine.policy import Policy
from turnstream.engine.prompt.size import measure
from turnstream.engine.prompt.tokens import estimate
from turnstream.engine.state import State
from turnstream.protocol.events import CompactionReason
from turnstream.protocol.messages import CompactionSummaryMessage, ToolResultMessage, UserMessage


def over_threshold(state: State, policy: Policy) -> bool:
    """Whether to compact before going on. It is tried once per answer, and only if there is something to replace."""
    run = state.run
    if not policy.compacts or not run or run.compacted or run.compaction_failed:
        return False
    size = measure(state, policy)
    joining = sum([estimate(item.message) for item in (run.prompt, *state.steering, *state.follow_up[:1]) if item])
    if size.total + size.scale * joining <= size.fixed + size.room:
        return False
    # With no room, the compaction ends at once, and its error says why.
    return bool(cut(state, policy, "threshold")) or size.cramped


def cut(state: State, policy: Policy, reason: CompactionReason) -> int:
    """How many of the context's first entries to replace: 0 if no cut would make progress."""
    context, size = state.context, measure(state, policy)
    edges = [index for index, entry in enumerate(context) if not isinstance(entry.message, ToolResultMessage)]
    if not edges:
        return 0
    newest = max(index for index in edges if size.entries[index] or index == 0)
    awaited = state.run and state.run.unanswered and isinstance(context[newest].message, UserMessage)
    # The input that awaits its answer is never summarised: better to fail than to answer something else.
    last = newest if awaited else len(context)
    if reason == "overflow" and state.stuck:
        return last

    # The cut keeps the recent tokens that the agent asks for, unless they would soon bring the next compaction.
    tails, sent = [0] * (len(context) + 1), [0.0] * (len(context) + 1)
    for index in reversed(range(len(context))):
        tails[index] = tails[index + 1] + size.entries[index]
        sent[index] = sent[index + 1] + size.as_sent(size.entries[index : index + 1])
    enough = [index for index in edges if tails[index] >= policy.keep_recent_tokens or sent[index] >= size.room * 0.4]
    first_kept = max((index for index in enough if index <= last), default=0)
    most = max(size.room * 2 // 3, (policy.context_window - size.fixed) // 4)
    first_kept = next((index for index in edges if first_kept <= index <= last and sent[index] <= most), last)

    # An overflow shows that the estimates or the configured window are wrong, so it goes on to keep less.
    for candidate in (first_kept, newest, last) if reason == "overflow" else (first_kept,):
        if any(
            entry.tokens and not isinstance(entry.message, CompactionSummaryMessage) for entry in context[:candidate]
        ):
            return candidate
    return 0
