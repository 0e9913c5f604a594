import asyncio
import os
import time

import pytest

from turnstream.agents.calling.child_processes import PROCESSES, ChildProcesses, OverLimit
from turnstream.pools import Holder, on_behalf_of

pytestmark = pytest.mark.slow


async def test_a_call_that_passes_a_limit_fails_alone():
    children = ChildProcesses([])

    with pytest.raises(OverLimit):
        await children.call(time.sleep, 600, limit_s=0.1)
    with pytest.raises(OverLimit):
        await children.call(bytearray, 2**32, limit_s=60)
    with pytest.raises(ValueError, match="invalid literal"):
        await children.call(int, "seven", limit_s=60)
    assert await children.call(int, "7", limit_s=60) == 7


async def test_one_tenants_endless_calls_leave_processes_for_the_others_and_end_when_cancelled():
    children = ChildProcesses([])
    with on_behalf_of(Holder.of("acme")):
        endless = [asyncio.create_task(children.call(time.sleep, 600, limit_s=600)) for _ in range(PROCESSES)]
    await asyncio.sleep(0)

    other = await children.call(os.getpid, limit_s=60)

    assert not any(task.done() for task in endless)
    for task in endless:
        task.cancel()
    await asyncio.wait(endless)
    assert await children.call(os.getpid, limit_s=60) == other != os.getpid()
