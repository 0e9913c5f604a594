"""`storage.delete_after_s`."""

from tests.api.test_search import ids, serve
from tests.support.desk import refusal
from tests.support.waiting import until
from turnstream import Storage
from turnstream.api.upkeep import retention
from turnstream.clock import system_clock
from turnstream.store.lifecycle import delete

DAY_S = 86_400


class Clock:
    ahead_s = 0

    def __call__(self):
        return system_clock() + self.ahead_s * 1000


async def keeping_for_a_day(desk, monkeypatch, **storage):
    monkeypatch.setattr(retention, "INTERVAL_S", 0)
    await serve(desk, clock=(clock := Clock()), storage=Storage(delete_after_s=DAY_S, **storage))
    return clock


async def left(desk, *sessions):
    async def only_these():
        return set(await ids(desk)) == {session.id for session in sessions}

    await until(only_these, what="retention")


async def test_idle_sessions_are_erased_and_those_with_a_timer_a_wait_or_recent_use_are_not(desk, monkeypatch):
    clock = await keeping_for_a_day(desk, monkeypatch, archive_after_s=0.1)
    timed, asking, used = await desk.session(), await desk.session(agent="curious"), await desk.session()
    await timed.schedule(timerId="t", message="Later.", afterS=30 * DAY_S)
    await asking.prompt(message="Go.")
    await asking.logged("wait_started")
    idle = await desk.session(key="k")
    await idle.run("A secret.")
    await until(lambda: ids(desk, key="k", archived=True))
    clock.ahead_s = DAY_S // 2
    await used.run()

    clock.ahead_s = DAY_S + 1
    await left(desk, timed, asking, used)

    async def only_its_end_is_on_the_feed():
        feed = f"{desk.namespace.upper()}_EVENTS"
        info = await desk.nc.jetstream().stream_info(feed, subjects_filter=f"{desk.namespace}.events.{idle.id}.*")
        return list(info.state.subjects or ()) == [f"{desk.namespace}.events.{idle.id}.session_deleted"]

    await until(only_its_end_is_on_the_feed)
    assert "was deleted" in await refusal(idle.get_state())
    await timed.unschedule(timerId="t")
    clock.ahead_s = 3 * DAY_S
    await left(desk, asking)


async def test_a_session_that_is_used_just_before_its_erasure_is_kept(desk, monkeypatch):
    clock, real_delete = await keeping_for_a_day(desk, monkeypatch), delete.delete
    revived = await desk.session()
    await desk.session()

    async def overtaken(store, log, check):
        if log.session_id == revived.id:
            await revived.run()
        return await real_delete(store, log, check)

    monkeypatch.setattr(delete, "delete", overtaken)
    clock.ahead_s = DAY_S + 1

    await left(desk, revived)
    assert await revived.texts() == ["Go.", "Done."]


async def test_a_sub_agent_that_is_in_use_outlives_its_parent(desk, monkeypatch):
    clock = await keeping_for_a_day(desk, monkeypatch)
    boss = await desk.session(agent="boss")
    await boss.run()
    child = type(boss)(desk, (await boss.logged("wait_started"))["childId"])
    await child.schedule(timerId="t", message="Later.", afterS=30 * DAY_S)

    clock.ahead_s = DAY_S + 1

    await left(desk, child)
