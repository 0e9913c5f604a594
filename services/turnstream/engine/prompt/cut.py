"""When a compaction is due, and which part of the context it replaces."""

from turnstream.engine.policy import Policy
from turnstream.engine.prompt.tokens import estimate, failed
from turnstream.engine.state import Entry, State
from turnstream.protocol.events import CompactionReason
from turnstream.protocol.messages import (
    AssistantMessage,
    BashExecutionMessage,
    CompactionSummaryMessage,
    ToolResultMessage,
    UserMessage,
)


def context_tokens(state: State, policy: Policy) -> int:
    """The last reported usage, plus an estimate for what came after it."""
    limit, later = policy.result_limit, 0
    for entry in reversed(state.context):
        message = entry.message
        if entry.seq <= state.context_since:
            break  # That figure counted a context that is gone.
        if isinstance(message, AssistantMessage) and not failed(message) and message.usage.total_tokens:
            reported = message.usage.total_tokens + later
            # Ollama cuts a long prompt silently, and counts only what it kept.
            if sum([entry.tokens for entry in state.context]) <= 2 * reported:
                return reported
            return max(reported, sum(_sizes(state.context, policy)))
        later += _size(entry, limit)
    return sum(_sizes(state.context, policy))


def over_threshold(state: State, policy: Policy) -> bool:
    """Whether to compact before going on. It is tried once per answer, and only if there is something to replace."""
    run = state.run
    if not policy.compacts or not run or run.compacted or run.compaction_failed:
        return False
    joining = sum([estimate(item.message) for item in (run.prompt, *state.steering, *state.follow_up[:1]) if item])
    return context_tokens(state, policy) + joining > policy.context_limit and bool(cut(state, policy, "threshold"))


def cut(state: State, policy: Policy, reason: CompactionReason) -> int:
    """How many of the context's first entries to replace: 0 if no cut would make progress."""
    context, sizes = state.context, _sizes(state.context, policy)
    edges = [index for index, entry in enumerate(context) if not isinstance(entry.message, ToolResultMessage)]
    if not edges:
        return 0
    newest = max(index for index in edges if sizes[index] or index == 0)
    awaited = state.run and state.run.unanswered and isinstance(context[newest].message, UserMessage)
    # The input that awaits its answer is never summarised: better to fail than to answer something else.
    last = newest if awaited else len(context)
    if reason == "overflow" and state.stuck:
        return last

    tails = [0] * (len(context) + 1)
    for index in reversed(range(len(context))):
        tails[index] = tails[index + 1] + sizes[index]
    keep = min(policy.keep_recent_tokens, policy.context_limit // 2)
    first_kept = max((index for index in edges if tails[index] >= keep and index <= last), default=0)
    room = max(policy.context_limit * 3 // 4, policy.context_window // 4)
    first_kept = next((index for index in edges if first_kept <= index <= last and tails[index] <= room), last)

    # An overflow shows that the estimates or the configured window are wrong, so it goes on to keep less.
    for candidate in (first_kept, newest, last) if reason == "overflow" else (first_kept,):
        if any(
            entry.tokens and not isinstance(entry.message, CompactionSummaryMessage) for entry in context[:candidate]
        ):
            return candidate
    return 0


def _sizes(context: list[Entry], policy: Policy) -> list[int]:
    limit = policy.result_limit
    return [_size(entry, limit) for entry in context]


def _size(entry: Entry, result_limit: int) -> int:
    """The entry's tokens as it is sent."""
    if entry.tokens > result_limit and isinstance(entry.message, ToolResultMessage | BashExecutionMessage):
        return result_limit
    return entry.tokens
