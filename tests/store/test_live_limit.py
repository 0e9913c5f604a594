import asyncio

import pytest

from turnstream.pools import Exhausted, Holder, on_behalf_of
from turnstream.protocol.errors import CommandError
from turnstream.store.lifecycle import live_limit
from turnstream.store.lifecycle.live_limit import LiveStreamLimit


class Archive:
    """Stands in for the store. The sessions in `refusing` will not go, and those in `stuck` never answer."""

    def __init__(self, limit, *live, refusing=(), stuck=()):
        self.asked, self.refusing, self.stuck = [], refusing, stuck
        self.limit = LiveStreamLimit(limit, self)
        self.count(*live)

    async def __call__(self, session_id):
        self.asked.append(session_id)
        if session_id in self.stuck:
            await asyncio.Event().wait()
        if session_id == "damaged":
            raise CommandError("failed", "The log is damaged.")
        return session_id not in self.refusing

    def count(self, *session_ids):
        self.limit.begin_count()
        self.limit.counted(list(session_ids))


async def test_a_session_whose_stream_is_still_being_made_takes_up_room_for_one_listing():
    archive = Archive(2, "a")
    await archive.limit.admit("b")
    archive.count("a")
    await archive.limit.admit("c")
    assert archive.asked == ["a"]

    archive.count("c")
    archive.count("c")
    await archive.limit.admit("d")
    assert archive.asked == ["a"]


async def test_a_session_that_will_not_go_is_asked_once_until_it_is_seen_to_be_idle():
    archive = Archive(1, "running", "working", refusing={"working"})
    archive.limit.touched("running", busy=True)
    newcomers = [f"new-{number}" for number in range(50)]

    await asyncio.gather(*map(archive.limit.admit, newcomers))
    archive.count("running", "working", *newcomers)
    await archive.limit.shrink()
    assert archive.asked == ["working"]

    archive.limit.seen("running", busy=False)
    await archive.limit.shrink()
    assert archive.asked == ["working", "running"]


async def test_a_session_that_is_damaged_or_stuck_keeps_no_other_from_its_stream(monkeypatch):
    monkeypatch.setattr(live_limit, "WAIT_FOR_ROOM_S", 0.01)
    archive = Archive(1, "damaged", "huge", stuck={"huge"})

    await archive.limit.admit("new")

    assert archive.asked == ["damaged", "huge"] and "new" in archive.limit
    await archive.limit.close()


async def test_a_burst_of_wakes_is_bounded_and_makes_room_only_at_the_ceiling_or_afterwards():
    archive = Archive(100, *(f"old-{number}" for number in range(100)))
    limit, waking, most_at_once, most_live = archive.limit, set(), 0, 0

    async def wake(session_id):
        nonlocal most_at_once, most_live
        async with limit.wakes.turn():
            waking.add(session_id)
            await asyncio.sleep(0)
            await limit.admit(session_id)
            most_at_once, most_live = max(most_at_once, len(waking)), max(most_live, len(limit))
            limit.touched(session_id, busy=False)
            waking.remove(session_id)

    await asyncio.gather(*(wake(f"new-{number}") for number in range(1_000)))
    await limit.shrink()

    assert (most_at_once, most_live, len(limit)) == (live_limit.WAKES_AT_ONCE, 300, 100)
    assert len(archive.asked) == len(set(archive.asked)) == 1_000


async def test_a_tenant_whose_sessions_are_all_busy_leaves_streams_for_another():
    limit = Archive(100).limit
    limit.never_exceed(10)
    with on_behalf_of(Holder.of("noisy")):
        for number in range(5):
            await limit.admit(f"noisy-{number}")
        with pytest.raises(Exhausted, match="tenant has its share"):
            await limit.admit("noisy-5")
        limit.seen("noisy-0", busy=False)
        await limit.admit("noisy-5")
    with on_behalf_of(Holder.of("quiet")):
        await limit.admit("quiet")

    assert "quiet" in limit
