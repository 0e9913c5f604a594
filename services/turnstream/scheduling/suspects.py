"""Finding the run that kills its worker, so that the runs beside it are not failed with it.

A death counts against every run that the worker held, and the fifth in a row fails a run. So work that has lost
several workers is a *suspect*, and each further try is more careful than the last:

- After two losses, suspects start one after another. One that kills at once is then the last to have started.
- After three, the last to have started goes first, where it harms no other. Only a few run together.
- After four, a suspect runs with no other beside it. A fifth death is therefore its own.

A suspect is cleared as soon as it makes progress. Work that is no suspect never waits here.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from time import monotonic

from turnstream.chores import start_chore
from turnstream.engine.run import work
from turnstream.engine.state import Lane
from turnstream.store.log.session_log import SessionLog

SUSPECT_FROM = 2
AT_ONCE = {work.MAX_LOSSES - 2: 32, work.MAX_LOSSES - 1: 1}
"""By losses, how many suspects may run together."""
GATHER_S = 1.5
"""A dead worker's leases end within a second of each other. The order is chosen once all its items have come back."""
FIRST_GAP_S = 2.0
"""The nth suspect to start has 1/n of this before the next does, so 2,000 of them are under way in 16 s."""
LONGEST_TRIAL_S = 300.0
"""A suspect that neither dies nor progresses in this time no longer holds the others up."""
_LOOK_S = 0.05


@dataclass(eq=False)
class _Suspect:
    log: SessionLog
    lane: Lane
    losses: int
    started_at: float = 0.0
    may_start: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def cleared(self) -> bool:
        return work.losses(self.log.state, self.lane) < self.losses or monotonic() - self.started_at > LONGEST_TRIAL_S


class Suspects:
    def __init__(self) -> None:
        self._waiting: list[_Suspect] = []
        self._running: list[_Suspect] = []
        self._admitter: asyncio.Task[None] | None = None

    @asynccontextmanager
    async def admitted(self, log: SessionLog, lane: Lane) -> AsyncIterator[None]:
        """Wait until this work may be tried, and try it inside the block."""
        losses = work.losses(log.state, lane)
        if not SUSPECT_FROM <= losses < work.MAX_LOSSES:  # At the limit, all that is left is to log the failure.
            yield
            return
        self._waiting.append(suspect := _Suspect(log, lane, losses))
        self._admitter = self._admitter or start_chore(self._admit_in_order)
        try:
            await suspect.may_start.wait()
            yield
        finally:
            with suppress(ValueError):
                (self._running if suspect.may_start.is_set() else self._waiting).remove(suspect)

    def close(self) -> None:
        if self._admitter:
            self._admitter.cancel()

    async def _admit_in_order(self) -> None:
        await asyncio.sleep(GATHER_S)
        started = 0
        while self._waiting:
            # Taking a run over logs an event, so the one that was updated last is the one that started last.
            suspect = max(self._waiting, key=lambda one: (one.losses, one.log.state.updated_at))
            self._running = [one for one in self._running if not one.cleared]
            together = [*self._running, suspect]
            if len(together) > AT_ONCE.get(max(one.losses for one in together), len(together)):
                await asyncio.sleep(_LOOK_S)
                continue
            self._waiting.remove(suspect)
            self._running.append(suspect)
            suspect.started_at, started = monotonic(), started + 1
            suspect.may_start.set()
            await asyncio.sleep(FIRST_GAP_S / started)
        self._admitter = None
