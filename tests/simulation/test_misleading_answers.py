"""Answers of a cluster that once made a step happen twice, or a deadline pass late or never."""

from tests.simulation.jetstream import JetStream
from tests.simulation.test_simulation import assert_holds
from tests.simulation.world import Crash
from turnstream.api.attendant import Attendant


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
