"""A cluster's replaced leader answers reads with what it had. No effect may be given up because of such an answer."""

from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from tests.simulation.stories import STORIES
from tests.simulation.test_simulation import assert_holds
from tests.simulation.world import Crash, simulate
from turnstream.api.upkeep.attendant import LOOK_AGAIN_MS, Attendant
from turnstream.engine.state import Effect, SendCommand
from turnstream.protocol.errors import CommandError

LACKING = {
    "the agent of a new child": Crash(b'"name":"helper","model"', "depose", "children"),
    "the child that reports": Crash(b'"type":"_child"', "depose", "children"),
}


@pytest.mark.slow
@pytest.mark.parametrize("crash", LACKING.values(), ids=LACKING)
def test_a_child_does_its_work_while_an_old_leader_lacks_what_it_needs(monkeypatch, crash):
    with monkeypatch.context() as planted:
        planted.setattr("turnstream.api.upkeep.attendant.LOOK_AGAIN_MS", -60_000)
        seed = next(seed for seed in range(40) if simulate(seed, crash).violations)
    assert_holds(seed, crash)


async def test_an_answer_for_a_wait_that_is_not_found_is_kept_until_an_old_leader_must_have_stepped_down():
    store = SimpleNamespace(bus=SimpleNamespace(clustered=True), clock=lambda: LOOK_AGAIN_MS)
    attendant = Attendant(store, AsyncMock(side_effect=CommandError("not_found", "No wait is open.")))
    answer = SendCommand("resolve", {"waitId": "wait", "content": "Yes."})

    with pytest.raises(CommandError, match="changed its leader"):
        await attendant._deliver(None, Effect("recent", "child", answer, owed_at=1))
    await attendant._deliver(None, Effect("old", "child", answer, owed_at=0))


@pytest.mark.slow
def test_a_delete_reaches_a_child_that_an_old_leader_of_the_catalog_lacks(monkeypatch):
    async def soon_deleted(caller):
        session_id = (await caller.write("", "create", name="parent"))["sessionId"]
        await caller.write(session_id, "prompt", message="label-first: helper+look", wait=True)
        await caller.write(session_id, "delete")

    monkeypatch.setitem(STORIES, "children", STORIES["children"]._replace(tell=soon_deleted))
    crash = Crash(b'"token":', "depose", "children")
    with monkeypatch.context() as planted:
        planted.setattr("turnstream.store.lifecycle.rebuild.check_absent", AsyncMock())
        seed = next(seed for seed in range(40) if "is gone" in str(simulate(seed, crash).violations))
    assert_holds(seed, crash)
