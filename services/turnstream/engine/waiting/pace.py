"""Slows down a chain of runs that no caller started, such as a timer whose run sets the timer again.

Each timer and each background sub-agent that such a run leaves behind is a link. A session may make a burst of links,
and then one a minute. A caller's message gives it the whole burst again.
"""

from turnstream.engine import notes
from turnstream.engine.step import Step

INTERVAL_MS = 60_000
BURST = 64
CHILD_BURST = 8
"""A sub-agent has fewer, since a run may have many. One that a chain itself has started has none."""


def add_link(step: Step) -> int:
    """Count a link that the run is making. Returns the time before which it must not begin, or 0."""
    state = step.state
    if not step.run.unattended:
        return 0
    burst = BURST if not state.task else 0 if state.task.unattended else CHILD_BURST
    step.note(notes.ChainLinked(paid_until=max(state.chain_paid_until, step.now_ms) + INTERVAL_MS))
    begins_at = state.chain_paid_until - burst * INTERVAL_MS
    return begins_at if begins_at > step.now_ms else 0
