"""How many work items a process handles at once, over all the consumers that share the limit."""

import asyncio
from collections import deque
from collections.abc import Callable
from math import ceil

HEAD_START_S = 0.02
"""How long a freed slot is left to the consumer that is first in line, whose queue may be empty."""
BACKLOG_RESERVE_S = 0.25
"""How long a freed slot is kept from tenants for a consumer that is known to have more items."""
HELD_PER_FREE_SLOT = 9
"""A run may last for hours, so one tenant leaves a tenth of the slots free for those that come later."""


class Slots:
    """While slots are free, every consumer keeps a pull open. When none is, the consumers take turns.

    An open pull reserves no slot, or an agent with nothing to do would keep it from one that has. So an item may arrive
    and find no slot, and its consumer then hands it back.

    The consumers bring the sessions that have no tenant, and together they count as one tenant. A tenant's work is
    known beforehand and theirs is not, so when it is their turn a slot is reserved for as long as a pull takes.
    """

    def __init__(self, limit: int) -> None:
        self._limit = self._free = limit
        self._consumers = 0
        self._line: deque[asyncio.Future[None]] = deque()
        self._head_start: asyncio.TimerHandle | None = None
        self._consumers_hold = 0
        self._has_backlog = self._tenant_took_last = False
        self._reserved: asyncio.TimerHandle | None = None
        self.on_free: Callable[[], None] = lambda: None
        """Called when a tenant may be able to take a slot."""

    def has_spare(self) -> bool:
        """Whether so many are free that one may be held for a wait."""
        return 2 * self._free > self._limit

    def join(self) -> None:
        self._consumers += 1

    async def wait_for_share(self, *, first_in_line: bool) -> int:
        """How many items the consumer may ask for."""
        if self._line or not self._free:
            turn = asyncio.get_running_loop().create_future()
            (self._line.appendleft if first_in_line else self._line.append)(turn)
            await turn
        return max(1, ceil(self._free / self._consumers))

    def take(self, *, more_queued: bool = False) -> bool:
        """For an item of a consumer."""
        self._has_backlog = more_queued or not self._free
        if not self._free:
            return False
        self._free -= 1
        self._consumers_hold += 1
        self._tenant_took_last = False
        self._reserve(BACKLOG_RESERVE_S if more_queued else 0)
        return True

    def give_back(self) -> None:
        self._consumers_hold -= 1
        self._offer()

    def take_for_tenant(self, holds: int) -> bool:
        """For a tenant that `holds` so many. While slots are reserved, it leaves the consumers enough to draw level."""
        owed = holds - self._consumers_hold + self._tenant_took_last if self._reserved else 0
        if self._free <= max(0, owed) or holds > HELD_PER_FREE_SLOT * self._free:
            return False
        self._free -= 1
        self._tenant_took_last = True
        return True

    def give_back_for_tenant(self) -> None:
        self._offer()

    def _offer(self) -> None:
        self._free += 1
        if self._line and not self._reserved:
            self._reserve(BACKLOG_RESERVE_S if self._has_backlog else HEAD_START_S)
        self.on_free()
        if self._free:
            self._call_next()
            if self._line and not self._head_start:
                self._head_start = asyncio.get_running_loop().call_later(HEAD_START_S, self._call_everyone)

    def _reserve(self, for_s: float) -> None:
        if self._reserved:
            self._reserved.cancel()
        if self._reserved or for_s:
            self._reserved = asyncio.get_running_loop().call_later(for_s, self._end_reserve)

    def _end_reserve(self) -> None:
        self._reserved = None
        # The consumers left a reserved slot unused, so another process must have taken their backlog.
        self._has_backlog &= not self._free
        self.on_free()

    def _call_next(self) -> None:
        if self._line and not (turn := self._line.popleft()).cancelled():
            turn.set_result(None)

    def _call_everyone(self) -> None:
        self._head_start = None
        while self._line and self._free:
            self._call_next()
