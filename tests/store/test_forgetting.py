"""Nothing is left of a session that was deleted long ago."""

import pytest

from tests.api.test_retention import DAY_S, Clock
from tests.store.test_deletion import places_of
from tests.support.waiting import until
from turnstream.api.upkeep import forgetting
from turnstream.engine.fold.rules import month_of
from turnstream.store.lifecycle.forget import forget_old_tombstones


@pytest.fixture
async def rig(rig, monkeypatch):
    monkeypatch.setattr(forgetting, "INTERVAL_S", 0.05)
    rig.clock = Clock()
    await rig.start(archive_after_s=0.2)
    return rig


async def forgotten(rig, session):
    """The feed goes by the server's clock, so it still has the session's end."""

    async def only_on_the_feed():
        return not await rig.store.catalog.locations.get(session) and await places_of(rig, f".{session}") <= {
            "EVENTS",
            "INDEX",
        }

    await until(only_on_the_feed, what="the session to be forgotten")


async def test_a_deleted_session_is_forgotten_after_35_days_and_its_tenant_keeps_the_spend(rig):
    _, session = [await rig.session("one", tenant="acme") for _ in range(2)]
    month = {"tenant": "acme", "month": month_of(rig.clock())}
    spent = (await rig.api.request("get_tenant", month))["usage"]
    await rig.api.call(session, "delete", wait=True)

    async def erased():
        return "REGISTRY" not in await places_of(rig, session)

    rig.clock.ahead_s = 34 * DAY_S
    await until(erased)
    await forget_old_tombstones(rig.store)
    assert [event["type"] for event in await rig.events(session)] == ["session_deleted"]

    rig.clock.ahead_s = 36 * DAY_S
    await forgotten(rig, session)

    assert await places_of(rig, session) == {"EVENTS"}
    await rig.restore(await rig.back_up(), replace=True)
    await rig.start()
    assert spent["output"] and (await rig.api.request("get_tenant", month))["usage"] == spent


async def test_deleting_with_forks_reaches_past_forks_that_are_forgotten(rig):
    line = [await rig.session("one")]
    for _ in range(3):
        line.append(await rig.fork(line[-1]))
    for session in line[1:3]:
        await rig.api.call(session, "delete", wait=True)
    rig.clock.ahead_s = 36 * DAY_S
    for session in line[1:3]:
        await forgotten(rig, session)

    await rig.api.call(line[0], "delete", includeForks=True, wait=True)

    assert await rig.listed() == []
    rig.clock.ahead_s = 72 * DAY_S
    for session in line:
        await forgotten(rig, session)
    assert await rig.stored("INDEX") == []
