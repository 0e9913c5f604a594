from uuid import uuid4

import pytest

from tests.simulation.world import Crash, simulate


@pytest.mark.parametrize("how", ["die-before", "die-after"])
def test_a_death_at_a_write_to_a_memory_neither_loses_nor_repeats_it(how):
    assert simulate(0, Crash(b'"file_written"', how, "memory")).violations == []


@pytest.mark.parametrize(
    ("safeguard", "stand_in", "symptom"),
    [("_request_id", lambda *_: uuid4().hex, "2 times"), ("_check", lambda *_: None, "0 times")],
    ids=["request-id", "unchanged"],
)
def test_the_simulation_fails_without_a_safeguard_of_memory(monkeypatch, safeguard, stand_in, symptom):
    monkeypatch.setattr(f"turnstream.store.files.memory.MemoryFolder.{safeguard}", stand_in)
    violations = simulate(0, Crash(b'"file_written"', "die-after", "memory")).violations
    assert any(symptom in violation or "is lost" in violation for violation in violations)
