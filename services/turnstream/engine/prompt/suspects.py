"""Finds the part of a conversation for which a provider refuses every request.

Nothing is blamed without evidence: a request must be taken without it, and still be refused with it. The search only
chooses the trial requests. Whoever runs it sends each one, and says whether it was taken.
"""

from collections import deque
from collections.abc import Generator
from typing import NamedTuple

from turnstream.engine.prompt.request import Part, images_of, pdfs_of
from turnstream.engine.prompt.tokens import failed
from turnstream.engine.state import Entry, State
from turnstream.protocol.events import WithheldKind
from turnstream.protocol.messages import AssistantMessage, ThinkingContent, UserMessage

# The trials for each kind, in the order in which the kinds are given back. Thinking is tried only as a whole, since
# signed thinking is void once any before it has gone.
TRIALS: dict[WithheldKind, int] = {"messages": 20, "images": 8, "thinking": 1}

CONFIRMATIONS = 4
"""How often in a row the whole request must be refused at the end. A gateway that fails at times seldom passes."""


class Trial(NamedTuple):
    """A request without these parts, beyond those withheld already. With `guess_form`, any form of it will do."""

    left_out: frozenset[Part] = frozenset()
    guess_form: bool = False


def withheld_from(state: State, api: str, model: str) -> frozenset[Part]:
    own = [event for event in state.withheld if (event.api, event.model) == (api, model)]
    return frozenset(Part(event.what, seq) for event in own for seq in event.seqs)


def refusals(state: State) -> list[AssistantMessage]:
    answers = [entry.message for entry in state.context if isinstance(entry.message, AssistantMessage)]
    return [answer for answer in answers if answer.error_kind == "rejected"]


def has_refused(state: State, api: str, model: str) -> bool:
    """A model's first refusal starts no search. It mostly concerns the new input, whose sender should hear of it."""
    refusers = {(refusal.api, refusal.model) for refusal in refusals(state)}
    return (api, model) in refusers or bool(withheld_from(state, api, model))


def search(state: State, api: str, model: str) -> Generator[Trial, bool, frozenset[Part] | None]:
    """Yields each trial, and is sent whether it was taken.

    Returns the parts at fault. They are none if the refusals have stopped, and None if the history is not the cause.
    """
    suspects = frozenset(_suspects(state, api, model)) - withheld_from(state, api, model)
    if not suspects or not (yield Trial(suspects)):
        return None
    if (yield Trial()):
        return frozenset()
    culprits = yield from _narrowed(suspects, _last_taken_seq(state))
    culprits = yield from _oldest_instead(culprits, suspects, state)
    for number in range(1, CONFIRMATIONS + 1):
        # A form that is taken is remembered, so it is guessed only once the refusal is known to last.
        if (yield Trial(guess_form=number == CONFIRMATIONS)):
            return frozenset()
    return culprits if (yield Trial(culprits)) else None


def search_files(state: State, api: str, model: str) -> Generator[Trial, bool, frozenset[Part] | None]:
    """As `search`, among the PDFs alone. Many servers take none, so they are suspected at once, even if new."""
    pdfs = frozenset(Part("files", entry.seq) for entry in state.context if pdfs_of(entry))
    if not (suspects := pdfs - withheld_from(state, api, model)) or not (yield Trial(suspects)):
        return None
    for _ in range(CONFIRMATIONS):
        if (yield Trial()):
            return frozenset()
    return (yield from _narrowed(suspects, _last_taken_seq(state), {"files": TRIALS["images"]}))


def _narrowed(
    left_out: frozenset[Part], last_taken_seq: int, allowed: dict[WithheldKind, int] = TRIALS
) -> Generator[Trial, bool, frozenset[Part]]:
    """Give back ever smaller groups, for as long as the request is taken with them."""
    refused: list[frozenset[Part]] = [frozenset()]
    for kind, trials in allowed.items():
        parts = sorted(part for part in left_out if part.what == kind)
        groups = deque([parts] if parts else [])
        while groups and trials:
            group = groups.popleft()
            trial = left_out.difference(group)
            if not any(trial <= known for known in refused):
                trials -= 1
                if (yield Trial(trial)):
                    left_out = trial
                    continue
                refused.append(trial)
            if len(group) > 1 and kind != "thinking":
                # What the provider has taken before is most likely innocent, so it makes a group of its own.
                edge = sum(part.seq < last_taken_seq for part in group) % len(group) or len(group) // 2
                groups += [group[:edge], group[edge:]]
        # A message that stays out takes its images and its thinking with it.
        left_out = frozenset(
            part for part in left_out if part.what == "messages" or Part("messages", part.seq) not in left_out
        )
    return left_out


def _oldest_instead(
    culprits: frozenset[Part], suspects: frozenset[Part], state: State
) -> Generator[Trial, bool, frozenset[Part]]:
    """If leaving out as much of the oldest does as well, the provider has a limit on the amount.

    The older half then goes, since the recent parts matter more, and a small step would be repeated at every turn.
    """
    tokens, kinds = {entry.seq: entry.tokens for entry in state.context}, {part.what for part in culprits}
    peers = sorted(part for part in suspects if {part.what} == kinds)
    older_half = peers[: len(peers) // 2]
    missing = sum(tokens[part.seq] for part in culprits)
    for count, part in enumerate(older_half, 1):
        if part in culprits:
            break
        missing -= tokens[part.seq]
        if count >= len(culprits) and missing <= 0:
            return frozenset(older_half) if (yield Trial(frozenset(older_half[:count]))) else culprits
    return culprits


def _suspects(state: State, api: str, model: str) -> Generator[Part]:
    """The parts that may be withheld. Unanswered inputs may not: it is better to fail than to answer without them."""
    awaited = state.run.unanswered if state.run else ()
    for entry in state.context:
        message = entry.message
        if not _is_sent(entry) or (isinstance(message, UserMessage) and message.input_id in awaited):
            continue
        yield Part("messages", entry.seq)
        if images_of(entry):
            yield Part("images", entry.seq)
        if (
            isinstance(message, AssistantMessage)
            and (message.api, message.model) == (api, model)
            and (message.provider_steps or any(isinstance(block, ThinkingContent) for block in message.content))
        ):
            yield Part("thinking", entry.seq)


def _is_sent(entry: Entry) -> bool:
    """An empty result and an answer whose thinking is hidden are sent, although they have no text to count."""
    if isinstance(entry.message, AssistantMessage):
        return bool(entry.message.content or entry.message.provider_steps) and not failed(entry.message)
    return bool(entry.tokens) or entry.message.role == "toolResult"


def _last_taken_seq(state: State) -> int:
    """The seq of the last good answer, whose request held all that came before it."""
    return max((entry.seq for entry in state.context if entry.message.role == "assistant" and entry.tokens), default=0)
