"""What the engine needs to know of an agent and its model. None of it is logged."""

from msgspec import Struct

from turnstream.engine.state import State
from turnstream.protocol.messages import QueueMode, ThinkingLevel

DEFAULT_RESERVE_TOKENS = 16_384


class Policy(Struct, frozen=True, kw_only=True):
    """`fault` says why the model cannot be called, if it cannot. `guest_token` is that of the guest in hand."""

    api: str
    model: str
    context_window: int
    images: bool
    fault: str | None
    guest_token: str | None
    hooks: frozenset[str]
    thinking_level: ThinkingLevel
    steering_mode: QueueMode
    follow_up_mode: QueueMode
    max_turns: int
    run_tokens: int | None
    session_tokens: int | None
    fallbacks: int
    max_retries: int
    base_delay_ms: int
    max_delay_ms: int
    jitter: float
    compacts: bool
    reserve_tokens: int
    keep_recent_tokens: int

    @property
    def context_limit(self) -> int:
        """The size past which a compaction is due. The default reserve would take most of a small model's window."""
        return self._limit_in(self.context_window)

    def _limit_in(self, window: int) -> int:
        reserve = self.reserve_tokens
        too_much = reserve >= window or (reserve == DEFAULT_RESERVE_TOKENS and 2 * reserve > window)
        return window - (window // 4 if too_much else reserve)

    @property
    def result_limit(self) -> int:
        """The most tokens that a model is shown of one tool result or shell output."""
        return self.result_limit_in(self.context_window)

    def result_limit_in(self, window: int) -> int:
        return max(self._limit_in(window) // 2, window // 8)

    @property
    def summary_limit(self) -> int:
        """The most tokens of a summary, which has to leave room in this window whichever model writes it."""
        return min(self.context_window // 4, 8_192)

    def retry_delay_ms(self, attempt: int, retry_after_ms: int | None, chance: float) -> int | None:
        """The wait before this attempt, or None if there is to be no such attempt."""
        if attempt > self.max_retries or (retry_after_ms or 0) > self.max_delay_ms:
            return None
        backoff_ms = min(self.base_delay_ms * 2 ** (attempt - 1), self.max_delay_ms)
        return max(round(backoff_ms * (1 + self.jitter * (2 * chance - 1))), retry_after_ms or 0)


def chosen_model(state: State, agent_model: str, guest_model: str | None = None) -> str:
    """The name of the model to call: the run's, else a guest's own, else the session's, else the agent's."""
    run = state.run
    if run and run.model:
        return run.model
    if run and run.agent != state.agent and not run.guest_token:
        return agent_model
    return guest_model or state.model or agent_model


def chosen_thinking_level(state: State, policy: Policy) -> ThinkingLevel:
    return (state.run and state.run.thinking_level) or state.thinking_level or policy.thinking_level
