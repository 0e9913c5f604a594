"""Each tenant's and token's share of the store's free room, by the rule in `pools.py`.

What a holder *holds* here is what it has sent through this process lately. That needs no write, and it need not be
exact: the free room is the server's own figure, so it shrinks by all that is really stored, through any replica.
"""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any

from cachetools import TTLCache

from turnstream.bus.capacity import Capacity
from turnstream.bus.core import NoAnswer
from turnstream.pools import NOBODY, current_holder, share_reached
from turnstream.protocol.errors import CommandError

DAY_S = 86_400
TRANSFER_S = 900
MEASURE_EVERY_S = 0.5
ASSUMED_FREE_BYTES = 4 * 10**9
"""For a store that does not tell its size. One that holds more than this is taken to have as much again."""
_REMEMBERED_HOLDERS = 100_000


@dataclass
class _Sent:
    size_bytes: int = 0


class Room:
    def __init__(
        self, capacity: Capacity, background: Callable[[Coroutine[Any, Any, None]], "asyncio.Task[None]"]
    ) -> None:
        self._capacity, self._background = capacity, background
        self._kept: TTLCache[str, _Sent] = TTLCache(_REMEMBERED_HOLDERS, DAY_S)
        self._in_transfer: TTLCache[str, _Sent] = TTLCache(_REMEMBERED_HOLDERS, TRANSFER_S)
        self._free_bytes, self._taken_since_bytes = ASSUMED_FREE_BYTES, 0
        self._measure_at = 0.0
        self._measuring: asyncio.Task[None] | None = None

    def take(self, size_bytes: int, *, transfer: bool = False) -> None:
        """Count what the current holder is about to store, or refuse it. A `transfer` is stored only for minutes."""
        if (holder := current_holder()) == NOBODY:
            return
        if monotonic() >= self._measure_at and not (self._measuring and not self._measuring.done()):
            self._measuring = self._background(self._measure())
        ledger = self._in_transfer if transfer else self._kept
        tenant, token = (ledger.setdefault(name, _Sent()) if name else _Sent() for name in holder)
        free_bytes = self._free_bytes - self._taken_since_bytes
        limit = share_reached(free_bytes, of_tenant=tenant.size_bytes, of_token=token.size_bytes)
        if limit and self._free_bytes > 0:  # A store that is full says so itself.
            raise CommandError(
                "too_large",
                f"This {limit} has used its share of the store's free room, so nothing was written. "
                f"Try again {'in 15 minutes' if transfer else 'tomorrow'}, or have the operator make room.",
            )
        tenant.size_bytes += size_bytes
        token.size_bytes += size_bytes
        self._taken_since_bytes += size_bytes

    async def _measure(self) -> None:
        taken_bytes = self._taken_since_bytes
        with suppress(NoAnswer):
            used_bytes, size_bytes = await self._capacity.used_and_size()
            self._free_bytes = max(ASSUMED_FREE_BYTES, used_bytes) if size_bytes is None else size_bytes - used_bytes
            self._taken_since_bytes -= taken_bytes
        self._measure_at = monotonic() + MEASURE_EVERY_S
