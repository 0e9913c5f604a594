"""How much of the window the next request takes: estimates, corrected by the last figure that a provider gave."""

from msgspec import Struct
from msgspec.structs import replace

from turnstream.engine.policy import Policy
from turnstream.engine.prompt.tokens import estimate, failed, files_limit, thinking_goes_back
from turnstream.engine.state import Entry, State
from turnstream.protocol.messages import AssistantMessage, ThinkingContent, UserMessage

FRAME_TOKENS = 6
"""What a message costs beyond its content: its role, its ids and the chat template's marks."""

# Tokenizers differ from the estimate by no more than this. A lower figure comes from a server that cuts a long prompt
# silently and counts only what it kept, as Ollama does. A higher one counts something that no message accounts for.
MIN_SCALE, MAX_SCALE = 0.4, 4.0
MAX_FIXED_SCALE = 1.5  # Instructions and schemas are plainer than what tools return.

MAX_SUMMARY_TOKENS = 8_192
_ENOUGH_FOR_A_SUMMARY = 1_024
_ENOUGH_FOR_TURNS = 8_192
_LONG_THINKING = 1_024
_CLIPPED_ROLES = ("toolResult", "bashExecution")


class Size(Struct, frozen=True):
    """All in the provider's tokens, except `entries`."""

    window: int
    total: int
    fixed: int  # The instructions and the tools, which no compaction can free.
    room: int  # What the messages may take before a compaction is due.
    entries: list[int]  # The estimate for each entry of the context, as it is shown to the model.
    scale: float  # The provider's tokens for each estimated one.

    def as_sent(self, entries: list[int]) -> float:
        return self.scale * _framed(entries)

    @property
    def cramped(self) -> bool:
        """Whether the fixed part leaves so little that nearly every turn would need a compaction."""
        return self.window - self.fixed < min(self.window // 4, _ENOUGH_FOR_TURNS)

    @property
    def summary_limit(self) -> int:
        """The most tokens of a summary, which has to leave room in this window whichever model writes it."""
        return min(max(self.room // 3, _ENOUGH_FOR_A_SUMMARY), self.window // 4, MAX_SUMMARY_TOKENS)


def measure(state: State, policy: Policy) -> Size:
    limit, window = policy.result_limit, policy.context_window
    entries = [_as_shown(entry, limit) if entry.tokens > limit else entry.tokens for entry in state.context]
    counted, reported = _last_figure(state)
    fixed, scale, estimated = state.fixed_tokens, 1.0, _framed(entries[:counted])
    if not reported or reported < MIN_SCALE * (fixed + estimated):
        reported = fixed + estimated
    elif reported <= MAX_SCALE * (fixed + estimated):
        fixed = round(fixed * min(reported / (fixed + estimated), MAX_FIXED_SCALE))
        weight = window / 16 + 1  # A few short messages say little about the next long one.
        scale = (reported - fixed + weight) / (estimated + weight)
    total = round(reported + scale * _framed(entries[counted:]))
    return Size(window, total, fixed, policy.room_in(max(window - fixed, 0)), entries, scale)


def _as_shown(entry: Entry, result_limit: int) -> int:
    if isinstance(message := entry.message, UserMessage) and message.files:
        return min(entry.tokens, estimate(replace(message, files=None)) + files_limit(result_limit))
    return result_limit if message.role in _CLIPPED_ROLES else entry.tokens


def _last_figure(state: State) -> tuple[int, int]:
    """How many of the context's entries a provider last counted, and its figure. Both are 0 if there is none."""
    for index in reversed(range(len(state.context))):
        entry = state.context[index]
        if entry.seq <= state.context_since:
            break  # That figure counted a context that is gone.
        if isinstance(answer := entry.message, AssistantMessage) and _counts_the_context(answer):
            return index + 1, answer.usage.total_tokens - _thinking_left_behind(answer, entry.tokens)
    return 0, 0


def _counts_the_context(answer: AssistantMessage) -> bool:
    """A provider that runs its own tools reads the context once for each, and adds it all up."""
    searched = answer.provider_steps or answer.citations
    return bool(answer.usage.total_tokens) and not (failed(answer) or searched or answer.usage.estimated)


def _thinking_left_behind(answer: AssistantMessage, estimate: int) -> int:
    """Output that the answer's words cannot account for was thinking, which counts only if it is sent again."""
    if thinking_goes_back(answer) and any(isinstance(block, ThinkingContent) for block in answer.content):
        return 0
    unexplained = answer.usage.output - estimate
    return unexplained if unexplained > max(_LONG_THINKING, (MAX_SCALE - 1) * estimate) else 0


def _framed(entries: list[int]) -> int:
    return sum(entries) + FRAME_TOKENS * (len(entries) - entries.count(0))
