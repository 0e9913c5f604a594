"""Whether what this process has read from the store can still be relied on.

A sequence number names one message only while the store never goes back, and a restore takes it back. No
compare-and-set can see that. But a restore either stops the server, which ends this process's connection, or replaces
streams, which the server announces. Each such event is a *break*, and begins a new *epoch*. What was read in an earlier
epoch must be checked before anything is written because of it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from turnstream.protocol.errors import CommandError


class Interrupted(CommandError):
    def __init__(self) -> None:
        super().__init__(
            "unavailable",
            "The connection to NATS was lost, or the store was restored, while this was under way. "
            "Send the request again.",
        )


@dataclass
class Fence:
    """A task that is started inside a block inherits its fence, so the fence is lifted when the block ends."""

    epoch: int
    lifted: bool = False


class Continuity:
    def __init__(self, reconnects: Callable[[], int]) -> None:
        self._reconnects, self._other_breaks = reconnects, 0
        self._fence: ContextVar[Fence | None] = ContextVar("fence", default=None)

    @property
    def epoch(self) -> int:
        return self._reconnects() + self._other_breaks

    def note_break(self) -> None:
        self._other_breaks += 1

    @contextmanager
    def unbroken(self) -> Iterator[None]:
        """For a job whose writes rest on its earlier steps. After a break, its requests raise `Interrupted`."""
        token = self._fence.set(fence := Fence(self.epoch))
        try:
            yield
        finally:
            fence.lifted = True
            self._fence.reset(token)

    @property
    def required_epoch(self) -> int | None:
        """The epoch in which a request of the current task has to be sent, if it is inside `unbroken`."""
        fence = self._fence.get()
        return fence.epoch if fence and not fence.lifted else None
