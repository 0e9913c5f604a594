from unittest.mock import AsyncMock

import pytest

from tests.simulation.test_simulation import assert_holds
from tests.simulation.world import Crash, simulate
from turnstream.engine.run import calls, files

_end = calls.end


def _end_whatever_the_result(step, call_id, result, is_error, duration_ms=None, ran_with=None, changes=None):
    if changes:
        files.apply(step, step.run.calls[call_id], changes)
    _end(step, call_id, result, is_error, duration_ms, ran_with)


@pytest.mark.parametrize(
    ("safeguard", "stand_in", "symptom"),
    [
        ("engine.run.calls.end", _end_whatever_the_result, "files and results disagree"),
        ("store.files.collector.Collector.collect", AsyncMock(), "outlives its call"),
        ("store.tables.contents.Contents.copy", AsyncMock(), "content of a file is lost"),
    ],
    ids=["with-the-result", "collector", "fork"],
)
def test_the_simulation_fails_without_a_safeguard_of_files(monkeypatch, safeguard, stand_in, symptom):
    monkeypatch.setattr(f"turnstream.{safeguard}", stand_in)
    assert any(symptom in violation for violation in simulate(0, Crash(b"saved by", "die-after", "files")).violations)


@pytest.mark.slow
def test_random_callers_find_that_a_write_replaces_a_version_that_it_has_not_seen(monkeypatch):
    monkeypatch.setattr(files, "check_unchanged", lambda *_: None)
    monkeypatch.setattr("tests.simulation.world.CHANCES", {})
    assert any("had not seen" in violation for seed in range(0, 50, 5) for violation in simulate(seed).violations)


def test_a_fork_gets_the_files_that_an_old_leader_lacks(monkeypatch):
    crash = Crash(b"saved by", "depose", "files")
    with monkeypatch.context() as planted:
        planted.setattr("turnstream.store.tables.contents.RETRY_FOR_S", 0)
        seed = next(seed for seed in range(20) if "file is lost" in str(simulate(seed, crash).violations))
    assert_holds(seed, crash)
