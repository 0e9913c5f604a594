"""Telling a function that only waits for its calls from one that is busy."""

import asyncio

import pytest

from turnstream.agents.calling.stillness import TaskFamily


async def awaiting(future):
    await future


async def in_a_group(future):
    async with asyncio.TaskGroup() as group:
        group.create_task(awaiting(future))


async def behind_a_semaphore(future):
    one = asyncio.Semaphore()

    async def guarded():
        async with one:
            await future

    await asyncio.gather(guarded(), guarded())


WAYS = {
    "directly": lambda future: future,
    "gather": lambda future: asyncio.gather(future, asyncio.sleep(0)),
    "gather of coroutines": lambda future: asyncio.gather(awaiting(future)),
    "wait_for": lambda future: asyncio.wait_for(future, 60),
    "wait_for a coroutine": lambda future: asyncio.wait_for(awaiting(future), 60),
    "task group": in_a_group,
    "semaphore": behind_a_semaphore,
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("is_a_call", [True, False])
async def test_a_function_is_still_only_if_what_it_waits_for_is_a_call(way, is_a_call):
    family, future = TaskFamily(), asyncio.get_running_loop().create_future()

    async def wait():
        await WAYS[way](future)

    function = family.start(wait())
    for _ in range(20):
        await asyncio.sleep(0)

    assert family.is_still(lambda awaited: is_a_call and awaited is future) == is_a_call
    future.set_result(None)
    await function
