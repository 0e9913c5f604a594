"""The chore that forgets the sessions which were deleted long ago."""

import asyncio
import logging

from turnstream.protocol.errors import CommandError
from turnstream.store import Store
from turnstream.store.lifecycle.forget import forget_old_tombstones

logger = logging.getLogger(__name__)

INTERVAL_S = 600.0


async def keep_forgetting(store: Store) -> None:
    while True:
        try:
            await forget_old_tombstones(store)
        except Exception as error:
            logger.warning("Old tombstones are left for later: %s", error, exc_info=not isinstance(error, CommandError))
        await asyncio.sleep(INTERVAL_S)
