"""Which on-demand tools a session has found, and which of those its model is offered.

They are no part of the context, so a compaction leaves them. A rewind forgets them with the messages that it leaves.
"""

from collections.abc import Container, Sequence

from turnstream.engine import notes
from turnstream.engine.fold.history import visible_ranges
from turnstream.engine.state import State
from turnstream.engine.step import Step

MAX_OFFERED = 128
"""OpenAI refuses a request with more tools."""
MIN_ROOM = 20
"""So many found tools are offered, however many others the agent has."""


def record(step: Step, call_id: str, names: Sequence[str]) -> None:
    """Log what a call has found, just after its end. If a hook or an abort made it fail, it has found nothing."""
    call = step.run.calls.get(call_id)
    if names and call and call.result and not call.is_error:  # A nested call is gone, as the model sees none.
        step.note(notes.ToolsFound(names=tuple(names)))


def found(state: State) -> list[str]:
    """The names in the order of the searches, and so with repeats. The model may call each of them."""
    visible = visible_ranges(state.rewinds, state.seq)
    return [name for search in state.searches if any(search.seq in seqs for seqs in visible) for name in search.names]


def offered(state: State, available: Container[str], others: int) -> list[str]:
    """The found tools that follow `others` tools in a request.

    Each keeps the place that it first had, so a search only appends. When there is no room left, those that no search
    has found for the longest give way.
    """
    names = [name for name in found(state) if name in available]
    latest = set(list(dict.fromkeys(reversed(names)))[: max(MAX_OFFERED - others, MIN_ROOM)])
    return [name for name in dict.fromkeys(names) if name in latest]
