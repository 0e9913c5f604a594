"""A slice of the simulation. `python -m tests.simulation --seeds 1000` runs the lot."""

import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import AsyncMock

import pytest

from tests.simulation.every_write import every_write
from tests.simulation.stories import STORIES
from tests.simulation.world import CRASHES, Crash, crashes, replay_command, simulate


def assert_holds(seed, crash=None):
    if violations := simulate(seed, crash).violations:
        pytest.fail("\n".join([f"Replay: {replay_command(seed, crash)}", *violations]), pytrace=False)


@pytest.mark.parametrize("seed", range(6))
def test_the_invariants_hold_under_random_faults(seed):
    assert_holds(seed)


@pytest.mark.parametrize("story", STORIES)
def test_the_invariants_hold_with_no_fault(story):
    assert_holds(0, Crash(0, "freeze", story))


@pytest.mark.slow
@pytest.mark.parametrize("story", STORIES)
def test_the_invariants_hold_through_a_fault_at_a_sample_of_writes(story):
    every = crashes(0, story)
    for turn, how in enumerate(CRASHES, 1):  # Each kind of fault, and each at a later point of the story.
        of_kind = [crash for crash in every if crash.how == how]
        assert_holds(0, of_kind[len(of_kind) * turn // (len(CRASHES) + 1)])


@pytest.mark.slow
def test_a_run_that_is_forked_at_its_write_is_the_one_that_a_replay_gives(monkeypatch):
    monkeypatch.setattr("tests.simulation.every_write.faults_at", lambda write, _, faults: faults * (write == 90))
    outcomes = {}

    every_write(0, "files", ["die-before", "die-after", "freeze"], 2, outcomes.__setitem__)

    assert len({outcome.digest for outcome in outcomes.values()}) == 4
    assert outcomes == {crash: simulate(0, crash) for crash in outcomes}


@pytest.mark.slow
def test_a_seed_replays_message_for_message_in_another_process():
    lines = []
    simulate(1, trace=lines.append)
    replay = subprocess.run(
        [sys.executable, *replay_command(1).split()[1:]],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONHASHSEED": "1"},
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert len(lines) > 1_000
    assert replay.stdout.splitlines()[: len(lines)] == lines


def test_a_fault_that_matches_no_write_fails_the_run():
    [violation] = simulate(0, Crash(b"no write holds this", "freeze", "children")).violations
    assert "never struck" in violation


def test_a_fork_that_sleeps_until_its_segments_are_erased_is_made_again(monkeypatch):
    monkeypatch.setattr("turnstream.store.lifecycle.create.ABANDONED_AFTER_MS", 4_000)
    monkeypatch.setattr("tests.simulation.world.FROZEN_IN_STORY_S", 10)
    monkeypatch.setattr("tests.simulation.workload.RESEND_AFTER_S", 60)
    assert_holds(0, Crash(b"session_forked", "freeze"))


@pytest.mark.parametrize(
    ("safeguard", "stand_in", "crash", "symptom"),
    [
        ("store.log.chain.EXPECTED_SEQ", "Ignored", Crash(b"pay is done", "freeze"), "the chain of hashes breaks"),
        ("engine.run.work.check_claim", lambda *_: None, Crash(b"pay is done", "freeze"), "with no claim"),
        ("engine.run.calls.begin_once", lambda *_: None, Crash(b"pay is done", "die-before"), "is at-most-once"),
        ("scheduling.claims.FRESH_FOR_S", 60, Crash(b"tool_execution_start", "freeze"), "not been confirmed"),
        ("api.upkeep.sweep.Sweep._look", AsyncMock(), Crash(b"session_created", "die-after"), "is an orphan"),
        ("store.tables.feed.Feed.erase", AsyncMock(), Crash(0, "freeze"), "is deleted, and the feed has"),
    ],
    ids=["compare-and-set", "fence", "at-most-once", "confirmation", "sweep", "erasure"],
)
def test_the_simulation_fails_without_a_safeguard(monkeypatch, safeguard, stand_in, crash, symptom):
    monkeypatch.setattr(f"turnstream.{safeguard}", stand_in)
    monkeypatch.setattr("tests.simulation.world.FROZEN_IN_STORY_S", 7)
    monkeypatch.setattr("tests.simulation.audit.CALM_WITHIN_S", 50)
    assert any(symptom in violation for seed in range(20) for violation in simulate(seed, crash).violations)
