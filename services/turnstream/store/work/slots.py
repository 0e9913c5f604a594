"""How many work items a process handles at once, over all the consumers that share the limit."""

import asyncio
from collections import deque
from math import ceil

HEAD_START_S = 0.02
"""How long a freed slot is left to the consumer that is first in line, whose queue may be empty."""


class Slots:
    """While slots are free, every consumer keeps a pull open. When none is, the consumers take turns.

    An open pull reserves no slot, or an agent with nothing to do would keep it from one that has. So an item may arrive
    and find no slot, and its consumer then hands it back.
    """

    def __init__(self, limit: int) -> None:
        self._free = limit
        self._consumers = 0
        self._line: deque[asyncio.Future[None]] = deque()
        self._head_start: asyncio.TimerHandle | None = None

    def join(self) -> None:
        self._consumers += 1

    async def wait_for_share(self, *, first_in_line: bool) -> int:
        """How many items the consumer may ask for."""
        if self._line or not self._free:
            turn = asyncio.get_running_loop().create_future()
            (self._line.appendleft if first_in_line else self._line.append)(turn)
            await turn
        return max(1, ceil(self._free / self._consumers))

    def take(self) -> bool:
        if not self._free:
            return False
        self._free -= 1
        return True

    def give_back(self) -> None:
        self._free += 1
        self._call_next()
        if self._line and not self._head_start:
            self._head_start = asyncio.get_running_loop().call_later(HEAD_START_S, self._call_everyone)

    def _call_next(self) -> None:
        if self._line and not (turn := self._line.popleft()).cancelled():
            turn.set_result(None)

    def _call_everyone(self) -> None:
        self._head_start = None
        while self._line and self._free:
            self._call_next()
