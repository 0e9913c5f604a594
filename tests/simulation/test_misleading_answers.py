"""Answers of a cluster that once made a step happen twice, or a deadline pass late or never."""

from tests.simulation.jetstream import JetStream
from tests.simulation.test_simulation import assert_holds
from tests.simulation.world import Crash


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
