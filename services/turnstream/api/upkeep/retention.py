"""Erases the sessions that have been idle for `storage.delete_after_s`. Any number of replicas may do so at once."""

import asyncio
import logging
from contextlib import suppress
from time import monotonic

from turnstream.api.listing.projection import Projection
from turnstream.engine.commands import lifecycle
from turnstream.protocol.errors import CommandError
from turnstream.store import Store
from turnstream.store.format.versions import Unreadable
from turnstream.store.lifecycle import delete
from turnstream.store.log.errors import Deleted, NotFound

logger = logging.getLogger(__name__)

INTERVAL_S = 60.0


class Retention:
    def __init__(self, store: Store, projection: Projection, delete_after_s: float) -> None:
        self._store, self._projection, self._after_s = store, projection, delete_after_s

    async def run(self) -> None:
        while True:
            with suppress(CommandError):  # The projection has logged why it cannot be loaded.
                await self.once()
            await asyncio.sleep(max(0.1, min(INTERVAL_S, self._after_s / 4)))

    async def once(self) -> None:
        if not (rows := await self._projection.current()):
            return
        before_ms = self._store.clock() - int(self._after_s * 1000)
        for session_id in rows.expired(before_ms):
            if session_id not in rows:
                continue  # Another replica has got there first.
            began = monotonic()
            try:
                await self._erase(session_id, before_ms)
            except Exception as error:
                logger.warning(
                    "Retention will try again: %s",
                    error,
                    exc_info=not isinstance(error, CommandError),
                    extra={"session_id": session_id},
                )
            # One at a time, and for half of the time at most. So the busier the store is, the more this gives way.
            await asyncio.sleep(min(1, monotonic() - began))

    async def _erase(self, session_id: str, before_ms: int) -> None:
        """A session that cannot be read is left alone, since nobody knows what it waits for."""
        store = self._store
        with suppress(NotFound, Deleted, Unreadable, lifecycle.InUse), store.bus.continuity.unbroken():
            log = await store.logs.current(session_id)
            tombstone = await delete.delete(store, log, lambda state: lifecycle.check_unused(state, before_ms))
            logger.info("Retention has deleted a session.", extra={"session_id": session_id})
            await delete.erase(store, tombstone)
