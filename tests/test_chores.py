import asyncio

import pytest

from turnstream import chores


@pytest.mark.parametrize("error", [KeyError("a bug"), asyncio.CancelledError()])
async def test_a_chore_that_fails_is_logged_and_started_again(error, monkeypatch, caplog):
    monkeypatch.setattr(chores, "RESTART_AFTER_S", 0)
    tasks, is_back = [], asyncio.Event()

    async def sweep():
        tasks.append(asyncio.current_task())
        if len(tasks) == 1:
            raise error
        is_back.set()
        await asyncio.Event().wait()

    async with chores.chore(sweep):
        await is_back.wait()

    [record] = caplog.records
    assert "sweep failed" in record.message and record.exc_info[1] is error
    assert len(tasks) == 2 and tasks[1].cancelled()
