"""Runs that share a worker with one that kills it. Each life of the worker is played in virtual time."""

import asyncio
import random
from types import SimpleNamespace

import pytest

from turnstream.engine.run.work import MAX_LOSSES
from turnstream.engine.state import Run, State
from turnstream.scheduling import suspects


class HurriedLoop(asyncio.SelectorEventLoop):
    """Jumps to its next timer where another loop would wait for it."""

    def __init__(self):
        super().__init__()
        self._now, self._selector.select = 0.0, self._jump

    def _jump(self, timeout):
        self._now += timeout
        return []

    def time(self):
        return self._now


async def one_life(runs, rng):
    """Every unfinished run comes back within a second. It ends when they have all finished, or one has killed it."""
    gate, loop, holding, died = suspects.Suspects(), asyncio.get_running_loop(), [], asyncio.Event()

    async def work(run):
        await asyncio.sleep(rng.random())
        async with gate.admitted(run, "turn"):
            if run.state.run.losses >= MAX_LOSSES:
                run.outcome = "failed"
                return
            holding.append(run)
            run.state.updated_at = loop.time()
            await asyncio.sleep(run.takes_s)
            if run.kills:
                died.set()
                await asyncio.Event().wait()
            holding.remove(run)
            run.outcome = "completed"

    working = asyncio.gather(*(work(run) for run in runs if not run.outcome))
    dying = asyncio.create_task(died.wait())
    await asyncio.wait([working, dying], return_when="FIRST_COMPLETED")
    for run in holding:
        run.state.run.losses += 1
    gate.close()
    working.cancel()
    dying.cancel()
    await asyncio.gather(working, dying, return_exceptions=True)


def play(monkeypatch, seed, healthy, killers_take_s):
    def run(takes_s, kills):
        return SimpleNamespace(state=State(run=Run("r", "default")), takes_s=takes_s, kills=kills, outcome=None)

    async def until_settled():
        monkeypatch.setattr(suspects, "monotonic", asyncio.get_running_loop().time)
        while not all(one.outcome for one in runs):
            await one_life(runs, rng)
        return asyncio.get_running_loop().time()

    rng, runs = random.Random(seed), [run(15, False) for _ in range(healthy)] + [run(s, True) for s in killers_take_s]
    with asyncio.Runner(loop_factory=HurriedLoop) as runner:
        took_s = runner.run(until_settled())
    assert [one.outcome for one in runs] == ["completed"] * healthy + ["failed"] * len(killers_take_s)
    return took_s


@pytest.mark.parametrize("killers_take_s", [[3], [14], [0.01, 0.01], [0.01, 5, 10]], ids=str)
def test_only_the_runs_that_kill_their_worker_fail(monkeypatch, killers_take_s):
    for seed in range(3):
        play(monkeypatch, seed, 20, killers_take_s)


def test_a_killer_that_strikes_at_once_is_found_without_running_its_neighbours_one_by_one(monkeypatch):
    assert max(play(monkeypatch, seed, 20, [0.01]) for seed in range(10)) < 60
