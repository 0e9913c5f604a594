"""Waits, timers and sub-agents outlive a backup, an export and a rebuild, and then end exactly once."""

import asyncio

import pytest

from tests.store import raw
from tests.store.rig import Rig, call, repeat, rigged
from tests.support.waiting import until
from turnstream import Agent, Defer
from turnstream.api.upkeep.sweep import Sweep
from turnstream.engine.run import work
from turnstream.engine.waiting import children
from turnstream.store.lifecycle import delete
from turnstream.store.lifecycle.rebuild import rebuild_catalog
from turnstream.store.tables.catalog import SweepMark
from turnstream.store.tables.reminders import Reminder
from turnstream.testing import MovableClock

DERIVED = ("CATALOG", "INDEX", "REGISTRY", "REMINDERS", "DUE", "TURNS", "COMPACTION", "FANOUT")
HOUR_S = 3_600


async def ship(timeout_s: float | None = None) -> Defer:
    """Ship an order, which takes a while."""
    return Defer(timeout_s=timeout_s)


class Family(Rig):
    """The agent `default` hands tasks to `middle` and `helper`, and `middle` to `helper`."""

    def agents(self, tools):
        below = {"default": ("middle", "helper"), "middle": ("helper",), "helper": ()}
        return [Agent(name=name, model=self.model, tools=[ship, repeat], subagents=below[name]) for name in below]

    async def of_type(self, session, kind):
        return [event for event in await self.events(session) if event["type"] == kind]

    async def waiting(self, message, session=None):
        """Returns the session and its `wait_started`."""
        session = session or await self.session()
        await self.api.call(session, "prompt", message=message)
        return session, await self.wait_of(session)

    async def wait_of(self, session):
        return (await until(lambda: self.of_type(session, "wait_started"), what="a wait"))[-1]

    async def child_of(self, parent):
        child = (await self.wait_of(parent))["childId"]
        await until(lambda: self.store.catalog.locations.get(child), what="the child")
        return child

    async def with_child(self, session=None):
        """A parent that waits for its child, which waits for a caller."""
        parent, _ = await self.waiting(call("helper", task=call("ship")), session)
        await self.wait_of(child := await self.child_of(parent))
        await self.delivered(parent, child)
        return parent, child

    async def delivered(self, *sessions):
        async def nothing_owed():
            return not any([(await self.store.logs.current(one)).state.effects for one in sessions])

        await until(nothing_owed, what="the effects to be delivered")

    async def resolve(self, session):
        await self.api.call(session, "resolve", waitId=(await self.wait_of(session))["waitId"], content="shipped")

    async def ended_once(self, session, reason="resolved"):
        await until(lambda: self.of_type(session, "input_finished"), what="the run to end")
        assert [event["outcome"] for event in await self.of_type(session, "input_finished")] == ["completed"]
        assert [event["reason"] for event in await self.of_type(session, "wait_ended")] == [reason]
        assert (await self.of_type(session, "tool_execution_end"))[-1]["isError"] == (reason != "resolved")
        await self.verify(session)


@pytest.fixture
async def rig(nats_url, namespace):
    async with rigged(nats_url, namespace, kind=Family, clock=MovableClock()) as started:
        yield started


@pytest.fixture
async def spare(nats_url, namespace, rig):
    async with rigged(nats_url, f"{namespace}-spare", kind=Family, clock=rig.clock) as started:
        yield started


async def by_backup(rig, spare, sessions):
    await spare.restore(await rig.back_up())
    return spare


async def by_export(rig, spare, sessions):
    assert [await spare.import_(await rig.export(session)) for session in sessions] == sessions
    return spare


async def by_rebuild(rig, spare, sessions):
    await rig.stop()
    for stream in DERIVED:
        await rig.drop_stream(stream)
    await rig.start()
    await rebuild_catalog(rig.store, lambda _: None)
    return rig


@pytest.mark.parametrize("archived", [False, True], ids=["live", "archived"])
@pytest.mark.parametrize("move", [by_backup, by_export, by_rebuild])
async def test_a_wait_a_timer_and_a_child_each_end_once_afterwards(rig, spare, move, archived):
    (resolved, _), (expiring, _) = await rig.waiting(call("ship")), await rig.waiting(call("ship", timeout_s=HOUR_S))
    timed, (parent, child) = await rig.session(), await rig.with_child()
    await rig.api.call(timed, "schedule", timerId="t", message="Wake up.", afterS=HOUR_S)
    sessions = [resolved, expiring, timed, parent, child]
    await rig.archive(*sessions if archived else ())

    there = await move(rig, spare, sessions)

    assert {one["sessionId"] for one in await there.listed(status="running")} == {*sessions} - {timed}
    await there.resolve(resolved)
    await there.resolve(child)
    for session in (resolved, child, parent):
        await there.ended_once(session)
    assert not await there.of_type(timed, "timer_fired") + await there.of_type(expiring, "wait_ended")
    rig.clock.advance(HOUR_S)
    await there.ended_once(expiring, "expired")
    await until(lambda: there.of_type(timed, "input_finished"), what="the timer")
    await rebuild_catalog(there.store, lambda _: None)
    await (await there.store.logs.current(timed)).apply_due()
    assert len(await there.of_type(timed, "timer_fired")) == 1
    assert len(await there.listed()) == len(sessions)


async def test_a_deadline_that_the_first_release_stored_as_a_mark_becomes_a_reminder(rig):
    session, _ = await rig.waiting(call("ship", timeout_s=HOUR_S))
    await rig.archive(session)
    store, marks = rig.store, rig.store.catalog.marks
    waits, at_ms = (await marks.get(session)).value, work.deadline_ms((await store.logs.current(session)).state)
    assert not waits.at_ms
    await store.streams.purge(store.names.stream("reminders"), store.names.subject("reminders", ">"))

    await marks.put(session, SweepMark(at_ms=at_ms, commit=waits.commit))

    async def has_no_time():
        return (await marks.get(session)).value == waits

    await until(has_no_time, what="the sweep")
    assert await store.reminders.get(Reminder(at_ms, session))
    rig.clock.advance(HOUR_S)
    await rig.ended_once(session, "expired")
    await rig.archive(session)
    assert not await marks.get(session)


async def test_the_mark_of_a_delete_that_has_no_tombstone_yet_is_not_taken_for_a_deadline(rig):
    session = await rig.session()
    await delete.mark(rig.store, session, at_ms=1)

    await Sweep(rig.store, HOUR_S).once()

    assert (await rig.store.catalog.marks.get(session)).value.at_ms == 1


async def test_a_timer_that_fell_due_while_it_lay_in_the_backup_fires_at_once(rig, spare):
    session = await rig.session()
    await rig.api.call(session, "schedule", timerId="t", message="Wake up.", afterS=HOUR_S)
    await rig.archive(session)
    backup = await rig.back_up()
    rig.clock.advance(days=3)

    await spare.restore(backup)

    await until(lambda: spare.of_type(session, "input_finished"), what="the timer")
    assert len(await spare.of_type(session, "timer_fired")) == 1


async def test_a_timer_is_on_time_though_the_reminders_went_back_under_the_services(rig):
    async def fires():
        session = await rig.session()
        await rig.api.call(session, "schedule", timerId="t", message="Wake up.", afterS=10)
        await rig.archive(session)  # Or the sweep would find the timer too.
        rig.clock.advance(10)
        await until(lambda: rig.of_type(session, "timer_fired"), what="the timer")

    for _ in range(2):
        await fires()
    await rig.drop_stream("REMINDERS")
    await rig.store.create_missing_streams()

    await fires()


async def test_a_child_that_answers_during_the_backup_is_heard_by_its_parents_earlier_copy(rig, spare):
    parent, child = await rig.with_child()

    async def answer():
        await rig.resolve(child)
        await rig.ended_once(parent)
        await rig.delivered(child)
        await rig.archive(child)

    await spare.restore(await rig.back_up(after={parent: answer}))

    await spare.ended_once(parent)


async def test_a_child_is_never_older_in_the_backup_than_its_parent(rig, spare):
    """Or it would wait for ever, for a parent that has stopped it already."""
    parent, child = await rig.with_child()

    async def abort():
        await rig.api.call(parent, "abort", wait=True)
        await rig.settled(child)
        await rig.delivered(parent, child)

    async def once_the_child_has_been_looked_at():
        await looked_at.wait()
        await abort()

    async def note():
        looked_at.set()

    looked_at = asyncio.Event()
    await spare.restore(await rig.back_up(before={parent: once_the_child_has_been_looked_at}, after={child: note}))

    assert [(await spare.settled(one))["outcome"] for one in (parent, child)] == ["aborted"] * 2


@pytest.mark.parametrize("moment", ["before", "after"])
async def test_a_child_that_is_made_during_the_backup_is_in_it_only_with_its_parents_call(rig, spare, moment):
    parent = await rig.session()

    await spare.restore(await rig.back_up(**{moment: {parent: lambda: rig.with_child(parent)}}))

    assert len(await spare.listed()) == (2 if moment == "before" else 1)
    if moment == "before":
        await spare.resolve(await spare.child_of(parent))
        await spare.ended_once(parent)


async def test_a_child_whose_parent_is_gone_is_still_backed_up(rig, spare):
    parent, child = await rig.with_child()
    await raw.api(rig.nc, f"STREAM.DELETE.{(await rig.live_streams(parent))[0]}")

    await spare.restore(await rig.back_up())

    assert await spare.commits(child) == await rig.commits(child)


@pytest.mark.slow
async def test_backups_of_busy_families_leave_no_parent_waiting_and_no_orphan(rig, spare):
    async def talk():
        while True:
            await rig.run(await rig.session(), call("middle", task=call("helper", task=call("repeat", text="x"))))

    async def all_at_rest():
        return not await spare.listed(status="running")

    talkers = [asyncio.create_task(talk()) for _ in range(4)]
    await until(lambda: len(rig.model.requests) > 8)
    backups = [await rig.back_up() for _ in range(2)]
    assert not any(talker.done() for talker in talkers)
    for talker in talkers:
        talker.cancel()
    await rig.stop()

    for backup in backups:
        await spare.restore(backup, replace=True)
        await until(all_at_rest, timeout_s=60)
        states = [(await spare.store.logs.current(one["sessionId"])).state for one in await spare.listed()]
        assert {one.session_id for one in states if one.spawned_by} == {id_ for one in states for id_ in one.child_ids}
        for state in states:
            assert not any(event["isError"] for event in await spare.of_type(state.session_id, "tool_execution_end"))


@pytest.mark.parametrize("first", ["parent", "child"])
async def test_a_parent_hears_a_child_that_had_answered_before_its_export(rig, spare, first):
    parent, child = await rig.with_child()
    exports = {"parent": await rig.export(parent)}
    await rig.resolve(child)
    await rig.ended_once(parent)
    await rig.delivered(child)
    exports["child"] = await rig.export(child)

    await spare.import_(exports.pop(first))
    await until(lambda: is_empty(spare, "DUE"))
    await spare.import_(*exports.values())

    await spare.ended_once(parent)


async def is_empty(rig, stream):
    return not await rig.stored(stream)


@pytest.mark.slow
async def test_a_child_that_the_catalog_has_lost_is_not_given_up_on(rig, caplog):
    parent, child = await rig.with_child()
    await rig.archive(child)
    await rig.store.catalog.locations.remove(await rig.store.catalog.locations.get(child))
    await rig.start()

    await rig.store.queues.add(parent, work.Due("wait", at_ms=work.AT_ONCE))
    await until(lambda: "rebuild-catalog" in caplog.text)
    await rebuild_catalog(rig.store, lambda _: None)

    await rig.resolve(child)
    await rig.ended_once(parent)


@pytest.mark.slow
async def test_an_abort_waits_for_a_child_that_the_catalog_has_lost(rig, caplog):
    parent, child = await rig.with_child()
    await rig.archive(child)
    await rig.store.catalog.locations.remove(await rig.store.catalog.locations.get(child))
    await rig.start()

    await rig.api.call(parent, "abort")
    await until(lambda: "rebuild-catalog" in caplog.text)
    await rebuild_catalog(rig.store, lambda _: None)

    assert (await rig.settled(child))["outcome"] == "aborted"


async def test_deleting_a_damaged_parent_deletes_its_children(rig):
    parent, child = await rig.with_child()
    await rig.write_as_another_version(parent, [], prev="0" * 64)
    await rig.start()

    await rig.api.call(parent, "delete", wait=True)

    assert await rig.listed() == [] and not await rig.live_streams(child)


async def test_a_parent_takes_the_answer_of_a_child_that_was_exported_long_before_it(rig, spare):
    parent, child = await rig.with_child()
    early = await rig.export(child)
    log = await rig.store.logs.current(parent)
    await log.commit(lambda step: children.hear(step, child, children.Progress(seq=1_000), reported=True))

    await spare.import_(await rig.export(parent))
    await spare.import_(early)

    await spare.resolve(child)
    await spare.ended_once(parent)
