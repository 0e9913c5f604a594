"""Search and retention when the store is in trouble: damaged, full, or restored."""

from tests.store.test_damage import add_garbage
from tests.store.test_full_store import fill, small
from tests.support.waiting import until
from turnstream.api.listing import projection
from turnstream.bus.core import Bus

__all__ = ["small"]


async def found(rig, **filters):
    return [info["sessionId"] for info in await rig.listed(**filters)]


async def test_a_damaged_session_is_still_its_tenants_and_hides_no_other(rig):
    healthy, damaged, _ = [await rig.session("one", tenant=tenant) for tenant in ("acme", "acme", "other")]
    await add_garbage(rig, damaged)
    await rig.start()

    listed = await rig.listed(tenant="acme")

    assert [(info["sessionId"], "unreadable" in info) for info in listed] == [(healthy, False), (damaged, True)]
    assert await found(rig, tenant="acme", lastOutcome="completed") == [healthy]


async def test_a_full_store_is_searched_and_retention_frees_it(small):
    kept, filler = await small.session("one"), await small.session(name="Filler")
    await small.api.call(kept, "schedule", timerId="t", message="Later.", afterS=3_600)
    await small.start(only=["api"])
    await fill(small, filler)
    assert await found(small, search="filler") == [filler]

    await small.start(delete_after_s=0.2)

    async def freed():
        return await found(small) == [kept]

    await until(freed, what="retention")


async def test_a_search_goes_back_with_a_restore(rig):
    earlier = await rig.session("one", tenant="acme")
    backup = await rig.back_up()
    await rig.api.call(earlier, "delete", wait=True)
    later = await rig.session("two", tenant="acme")
    assert await found(rig, tenant="acme") == [later]

    await rig.restore(backup, replace=True)

    async def is_back():
        return await found(rig, tenant="acme", lastOutcome="completed") == [earlier]

    await until(is_back, what="the restored session")


async def test_a_session_that_a_replaced_leader_denied_having_is_listed_after_all(rig, monkeypatch):
    session = await rig.session("one")
    await rig.feed(session)
    await rig.start()
    with monkeypatch.context() as old_leader:
        old_leader.setattr(projection.Projection, "_apply", lambda *_: None)
        assert await found(rig) == []

    monkeypatch.setattr(Bus, "clustered", True)
    monkeypatch.setattr(projection, "RETRY_FOR_S", 0)

    assert await until(lambda: found(rig)) == [session]
