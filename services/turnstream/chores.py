"""Background loops that must run for as long as their owner does.

A bare task that raises ends in silence, and its process goes on looking healthy without timers, sweeps or leases. A
chore that raises is logged and started again.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

logger = logging.getLogger(__name__)

RESTART_AFTER_S = 1.0

Loop = Callable[[], Awaitable[object]]


def start_chore(loop: Loop) -> "asyncio.Task[None]":
    """Run `loop` until it returns, or the task is cancelled."""
    return asyncio.create_task(_keep_running(loop))


@asynccontextmanager
async def chore(loop: Loop) -> AsyncIterator[None]:
    """Run `loop` for the length of the block."""
    task = start_chore(loop)
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])


async def _keep_running(loop: Loop) -> None:
    task = asyncio.current_task()
    assert task
    while not task.cancelling():
        try:
            await loop()
            return
        except (Exception, asyncio.CancelledError):
            # A loop also gets a CancelledError by awaiting something that was cancelled. That must not end it.
            if task.cancelling():
                raise
            logger.exception("The task %s failed, and will be started again.", getattr(loop, "__qualname__", loop))
        await asyncio.sleep(RESTART_AFTER_S)
