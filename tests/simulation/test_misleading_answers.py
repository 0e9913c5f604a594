"""Answers of a cluster, and restores, that once made a step happen twice, a deadline pass late, or a child stay."""

import asyncio

import pytest
from msgspec.structs import replace

from tests.simulation.jetstream import JetStream
from tests.simulation.loop import PROCESS
from tests.simulation.stories import STORIES
from tests.simulation.test_simulation import assert_holds
from tests.simulation.world import Crash
from turnstream.api.commands.handlers import Handlers
from turnstream.api.upkeep.attendant import Attendant
from turnstream.store.lifecycle import create, delete


def test_a_commit_that_is_stored_and_also_refused_is_not_made_again():
    assert_holds(0, Crash(b"tool_execution_start", "refuse"))


def test_a_timer_fires_on_time_though_the_server_remembers_the_id_of_an_item_that_it_refused(monkeypatch):
    store = JetStream.store

    def refusing(server, stream, message, *reply):
        if ".due." in message.subject and "Nats-Msg-Id" in message.headers:
            return {"seq": 0, "duplicate": True}
        return store(server, stream, message, *reply)

    monkeypatch.setattr(JetStream, "store", refusing)
    assert_holds(0, Crash(0, "freeze", "waits"))


def test_a_timer_fires_though_the_look_at_its_deadline_finds_an_old_log(monkeypatch):
    attend_to = Attendant._attend_to

    async def blind_at_first(attendant, log):
        soon = log.state.timers.get("soon")
        return None if soon and log.clock() < soon.due_at + 5_000 else await attend_to(attendant, log)

    monkeypatch.setattr(Attendant, "_attend_to", blind_at_first)
    monkeypatch.setattr("tests.simulation.world.STALL_S", 0)
    assert_holds(0, Crash(b"timer-soon", "stall", "waits"))


def test_a_delete_that_a_restore_overtakes_leaves_no_child_behind(monkeypatch):
    delete_children = Handlers._delete_children

    async def overtaken(handlers, log, command):
        world = PROCESS.get().world
        if is_overtaken := log.state.child_ids and not world.forgotten:
            world.back_up_and_restore(after_s=1)
        await delete_children(handlers, log, command)
        await asyncio.sleep(5 if is_overtaken else 0)

    monkeypatch.setattr(Handlers, "_delete_children", overtaken)
    monkeypatch.setattr("tests.simulation.workload.RESEND_AFTER_S", 60)
    assert_holds(0, Crash(0, "freeze", "endings"))


def test_an_erasure_that_a_restore_overtakes_leaves_the_restored_session_whole(monkeypatch):
    carry_out, remove_copies = Handlers._delete, delete._remove_copies

    async def backed_up_first(handlers, session_id, command):
        if not (world := PROCESS.get().world).forgotten:
            world.back_up_and_restore(after_s=2)
        return await carry_out(handlers, session_id, command)

    async def slow(store, session_id):
        world = PROCESS.get().world
        await asyncio.sleep(world.forgotten[1] + 1 - world.loop.now)
        await remove_copies(store, session_id)

    monkeypatch.setattr(Handlers, "_delete", backed_up_first)
    monkeypatch.setattr(delete, "_remove_copies", slow)
    monkeypatch.setattr("turnstream.api.commands.handlers.ERASE_WAIT_S", 0)
    assert_holds(0, Crash(0, "freeze", "life"))


@pytest.mark.parametrize(("command", "body"), [("create", {"key": "red"}), ("open_memory", {})])
def test_a_create_that_a_restore_overtakes_makes_no_session_without_its_key(monkeypatch, command, body):
    bind_key = create.bind_key

    async def overtaken(*arguments):
        monkeypatch.setattr(create, "bind_key", bind_key)
        PROCESS.get().world.back_up_and_restore(after_s=1)
        return await asyncio.sleep(5, await bind_key(*arguments))

    async def keyed(caller):
        await caller.write("", command, name="story", **body)

    monkeypatch.setattr(create, "bind_key", overtaken)
    monkeypatch.setitem(STORIES, "children", STORIES["children"]._replace(tell=keyed))
    monkeypatch.setattr("tests.simulation.workload.RESEND_AFTER_S", 60)
    assert_holds(0, Crash(0, "freeze", "children"))


def test_an_erasure_whose_delete_was_undone_and_made_again_announces_the_later_one(monkeypatch):
    erase = delete.erase
    monkeypatch.setattr(delete, "erase", lambda store, tombstone: erase(store, replace(tombstone, time=1)))
    assert_holds(0, Crash(0, "freeze", "files"))
