"""What follows a provider's refusal: which trial requests are sent, and whether the model is then asked again."""

from collections.abc import Generator

from msgspec.structs import replace

from turnstream.engine.fold import run_of
from turnstream.engine.prompt import suspects
from turnstream.engine.run.answers import Failure
from turnstream.engine.state import State
from turnstream.protocol.messages import ThinkingLevel

# A trial's answer is thrown away, so it is kept short. Thinking needs room, or the request would have another form.
TRIAL_TOKENS = 16
THINKING_TRIAL_TOKENS = 2_048


def answer_limit(state: State, level: ThinkingLevel, max_tokens: int, *, had_begun: bool) -> int:
    """The longest answer of a trial. `had_begun` is whether the refused call had written anything."""
    # Short trials miss a filter that stops the answer itself, and a limit that counts the output allowance.
    if had_begun or run_of(state).retry_attempt:
        return max_tokens
    return min(TRIAL_TOKENS if level == "off" else THINKING_TRIAL_TOKENS, max_tokens)


def examine(state: State, refusal: Failure, api: str, model: str) -> Generator[suspects.Trial, bool, Failure]:
    """Yields each trial, and is sent whether it was taken. Returns the refusal, with what the trials show."""
    culprits = yield from suspects.search_files(state, api, model)
    if culprits is None and suspects.has_refused(state, api, model):
        culprits = yield from suspects.search(state, api, model)
    # If the trials show that the provider has stopped refusing, ask again, but only on the first attempt.
    passed = culprits is not None and not run_of(state).retry_attempt
    return replace(refusal, culprits=culprits or frozenset(), ask_again=bool(culprits) or passed)
