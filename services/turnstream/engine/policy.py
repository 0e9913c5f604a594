"""What the engine needs to know of an agent and its model. None of it is logged."""

from collections.abc import Callable
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from turnstream.engine.state import State
from turnstream.protocol.messages import QueueMode, ThinkingLevel, Usage

DEFAULT_RESERVE_TOKENS = 16_384
GUARDS = frozenset({"before_log", "post_answer"})
"""The hooks that every process has to heed, and not only the agent's own workers."""

_Model = TypeVar("_Model")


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
    run_cost: float | None
    session_tokens: int | None
    max_tokens: int  # The longest answer of any model that the run may ask.
    rates: tuple[float, float] | None  # The highest price of a token in and of a token out. None if a model has none.
    fallbacks: int
    max_retries: int
    retry_for_ms: int | None
    base_delay_ms: int
    max_delay_ms: int
    jitter: float
    compacts: bool
    reserve_tokens: int
    keep_recent_tokens: int
    awaits_choice: bool = False  # The model is a function, which has yet to be called for this run.
    agent_version: str | None = None
    # The usage of a lost worker's call, by its prompt's tokens. None if such a call may never have been sent.
    lost_call_usage: Callable[[int], Usage] | None = None
    allows_incomplete: bool = False
    workspace: bool = False

    def room_in(self, tokens: int) -> int:
        """How many of these tokens may be used before a compaction is due. The default reserve shrinks to fit."""
        reserve = self.reserve_tokens
        too_much = reserve >= tokens or (reserve == DEFAULT_RESERVE_TOKENS and 2 * reserve > tokens)
        return tokens - (tokens // 4 if too_much else reserve)

    @property
    def result_limit(self) -> int:
        return self.result_limit_in(self.context_window)

    def result_limit_in(self, window: int) -> int:
        """The most tokens that a model is shown of one tool result or shell output."""
        return max(self.room_in(window) // 2, window // 8)

    def retry_delay_ms(
        self, attempt: int, retry_after_ms: int | None, chance: float, failing_ms: int | None = None
    ) -> int | None:
        """The wait before this attempt, or None if there is to be no such attempt.

        `failing_ms` is the time since the first failure, if it is of a kind that time may mend.
        """
        asked_ms = retry_after_ms or 0
        backoff_ms = min(self.base_delay_ms * 2 ** min(attempt - 1, 40), self.max_delay_ms)
        delay_ms = round(backoff_ms * (1 + self.jitter * (2 * chance - 1)))
        if self.retry_for_ms is None or failing_ms is None:
            return None if attempt > self.max_retries or asked_ms > self.max_delay_ms else max(delay_ms, asked_ms)
        if (left_ms := self.retry_for_ms - failing_ms) <= 0 or asked_ms > left_ms:
            return None
        # Each attempt is logged, so a backoff of zero must not go on for long.
        return max(min(max(delay_ms, attempt), left_ms), asked_ms)


def chosen_model(state: State, agent_model: str, guest_model: str | None = None) -> str:
    """The name of the model to call: the run's, else a guest's own, else the session's, else the agent's."""
    run = state.run
    if run and run.model:
        return run.model
    if run and run.agent != state.agent and not run.guest_token:
        return agent_model
    return guest_model or state.model or agent_model


def in_asking_order(state: State, choices: list[tuple[Policy, _Model]]) -> list[tuple[Policy, _Model]]:
    """The chosen model and its fallbacks, with the one to ask first in front. A model is None if it is not configured.

    A run that has moved to a fallback stays there, which keeps its prompt cache and its signed thinking. The
    conversation is compacted to fit a smaller fallback only after an overflow, when no larger model has answered.
    """
    if len(choices) == 1:
        return choices
    chosen, is_configured = choices[0][0], choices[0][1] is not None
    if not (is_configured and state.run and (last := state.run.answer)) or last.error_kind in ("transient", "final"):
        return choices
    (policy, model), *others = sorted(choices, key=lambda one: (one[0].api, one[0].model) != (last.api, last.model))
    if policy.context_window < chosen.context_window and last.error_kind != "overflow":
        policy = replace(policy, context_window=chosen.context_window)
    return [(policy, model), *others]


def chosen_thinking_level(state: State, policy: Policy) -> ThinkingLevel:
    return (state.run and state.run.thinking_level) or state.thinking_level or policy.thinking_level
