"""Waiting on a condition instead of on the clock."""

import asyncio
import inspect
import time

POLL_INTERVAL_S = 0.01


async def until(condition, *, what="the condition", timeout_s=15.0):
    """Call `condition`, sync or async, until it returns something true, and return that."""
    deadline = time.monotonic() + timeout_s
    while True:
        value = condition()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        if time.monotonic() > deadline:
            raise AssertionError(f"Waited {timeout_s:g} s for {what}; the last value was {value!r}.")
        await asyncio.sleep(POLL_INTERVAL_S)
