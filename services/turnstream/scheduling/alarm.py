"""Turns each reminder into a work item when its time comes. It holds only those of the next two minutes.

Every api replica runs one. They race to forward the same reminders, and the server keeps one item of each.
"""

import asyncio
import heapq
import logging

from turnstream.protocol.errors import CommandError
from turnstream.store import Store
from turnstream.store.tables.reminders import Reminder

logger = logging.getLogger(__name__)

POLL_S = 0.25
RELIST_MS = 60_000
_AT_ONCE = 32


class Alarm:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._soon: list[Reminder] = []  # A heap.
        self._spare: list[tuple[Reminder, Reminder]] = []
        self._listed_at = self._position = self._epoch = 0

    async def run(self) -> None:
        while True:
            try:
                await self._read()
                await self._forward_due()
                await self._remove_spare()
            except Exception as error:
                logger.warning("Timers will be read again: %s", error, exc_info=not isinstance(error, CommandError))
                self._listed_at = 0
                await asyncio.sleep(1)
            next_in_s = (self._soon[0].at_ms - self._store.clock()) / 1000 if self._soon else POLL_S
            await asyncio.sleep(min(POLL_S, next_in_s))

    async def _read(self) -> None:
        reminders, now = self._store.reminders, self._store.clock()
        epoch = self._store.bus.continuity.epoch  # A restore takes the stream back to before our position.
        if abs(now - self._listed_at) >= RELIST_MS or epoch != self._epoch:
            self._soon, self._spare, self._position = await reminders.listing(now + 2 * RELIST_MS)
            self._listed_at, self._epoch = now, epoch
        async for reminder, position in reminders.added_after(self._position):
            self._position = position
            if reminder.at_ms <= self._listed_at + 2 * RELIST_MS:
                heapq.heappush(self._soon, reminder)
            if self._store.clock() > now + POLL_S * 1000:
                break  # A flood of new reminders must not hold up those that are due.

    async def _forward_due(self) -> None:
        due: list[Reminder] = []
        while self._soon and self._soon[0].at_ms <= self._store.clock() and len(due) < _AT_ONCE:
            due.append(heapq.heappop(self._soon))
        await asyncio.gather(*map(self._forward, due))

    async def _remove_spare(self) -> None:
        """Each change of a timer leaves a reminder behind, which would otherwise stay until its time."""
        some, self._spare[-_AT_ONCE:] = self._spare[-_AT_ONCE:], []
        await asyncio.gather(*(self._store.reminders.remove_spare(*pair) for pair in some))

    async def _forward(self, reminder: Reminder) -> None:
        store = self._store
        if stored := await store.reminders.get(reminder):
            await store.queues.add_deadline(reminder.session_id, message_id=f"{stored.subject}.{stored.seq}")
            await store.reminders.remove(stored)
