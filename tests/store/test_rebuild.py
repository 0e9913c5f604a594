import pytest

from tests.store import raw
from tests.support.stack import Refused
from turnstream.api.upkeep.sweep import Sweep
from turnstream.clock import system_clock
from turnstream.store.lifecycle.create import ABANDONED_AFTER_MS
from turnstream.store.lifecycle.rebuild import rebuild_catalog


async def lose_the_catalog(rig, *also):
    await rig.stop()
    for shared in ("CATALOG", "INDEX", *also):
        await rig.drop_stream(shared)


@pytest.mark.parametrize("also", [[], ["REGISTRY", "REQUESTS"]], ids=["catalog", "every-record"])
async def test_the_catalog_is_rebuilt_from_streams_segments_and_tombstones(rig, also):
    live, archived, woken, deleted = [await rig.session("one", key=f"k{number}") for number in range(4)]
    waiting = await rig.session()
    approval = await rig.ask_for_refund(waiting)
    live_fork, archived_fork = await rig.fork(deleted), await rig.fork(woken)
    copy = await rig.import_(await rig.export(live))
    await rig.archive(archived, woken, archived_fork, waiting)
    await rig.run(woken, "two")
    await rig.api.call(deleted, "delete", wait=True)
    sessions = [live, archived, woken, waiting, live_fork, archived_fork, copy]
    listed, logs = await rig.listed(), [await rig.events(session) for session in [*sessions, deleted]]
    await lose_the_catalog(rig, *also)

    await rig.start(only=["compaction"])
    assert await rebuild_catalog(rig.store, lambda _: None) == len(sessions)
    await rig.start()

    assert sorted(await rig.listed(), key=str) == sorted(listed, key=str)
    assert [await rig.events(session) for session in [*sessions, deleted]] == logs
    assert [await rig.api.create(key=f"k{number}") for number in range(3)] == [live, archived, woken]
    assert [info["sessionId"] for info in await rig.listed(status="awaiting_approval")] == [waiting]
    with pytest.raises(Refused, match="was deleted"):
        await rig.state(deleted)
    await rig.api.call(waiting, "approve", approvalId=approval, allow=True)
    await rig.settled(waiting)
    for session in sessions:
        await rig.run(session, "more")
        own = [event for event in await rig.events(session) if event["sessionId"] == session]
        assert raw.first_appearances(await rig.feed(session)) == own
        await rig.archive(session)
        await rig.verify(session)


async def test_rebuilding_a_sound_catalog_changes_nothing(rig):
    live, archived = await rig.session("one", key="a"), await rig.session("one", key="b")
    await rig.archive(archived)
    await rig.feed(live)
    await rig.start()
    before = await rig.stored("CATALOG"), await rig.stored("INDEX")

    assert await rebuild_catalog(rig.store, lambda _: None) == 2
    assert (await rig.stored("CATALOG"), await rig.stored("INDEX")) == before


async def test_a_session_of_many_segments_is_rebuilt_whole(rig):
    session = await rig.session()
    for number in range(4):
        await rig.run(session, f"{number}" * 300_000)
        await rig.archive(session)
    events = await rig.events(session)
    await lose_the_catalog(rig)

    await rig.start()
    await rebuild_catalog(rig.store, lambda _: None)

    assert await rig.events(session) == events
    assert await rig.run(session, "more") == "Heard 9 messages."


async def test_the_sweep_does_not_take_a_fork_for_abandoned_because_the_catalog_is_lost(rig, monkeypatch):
    fork = await rig.fork(await rig.session("one"))
    events = await rig.events(fork)
    await lose_the_catalog(rig)

    await rig.start(only=["compaction"])
    with monkeypatch.context() as later:
        later.setattr(rig.store, "clock", lambda: system_clock() + 2 * ABANDONED_AFTER_MS)
        later.setattr(
            "turnstream.api.upkeep.sweep.ORPHAN_AFTER_MS", 3 * ABANDONED_AFTER_MS
        )  # Or it would restore the fork.
        await Sweep(rig.store, archive_after_s=3_600).once()
    await rebuild_catalog(rig.store, lambda _: None)
    await rig.start()

    assert await rig.events(fork) == events
