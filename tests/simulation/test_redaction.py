from unittest.mock import AsyncMock

import pytest

from tests.simulation.test_simulation import assert_holds
from tests.simulation.world import Crash, simulate

CALM = Crash(0, "freeze", "redaction")


@pytest.mark.parametrize(
    "crash",
    [
        Crash(b"heldUntil", "die-after", "redaction"),
        Crash(b'"type":"redacted"', "die-after", "redaction"),
        Crash(b'"edition":"1-', "freeze", "redaction"),
        Crash(b"session_forked", "freeze", "redaction"),
    ],
    ids=["sealed", "before-the-swap", "frozen", "frozen-fork"],
)
def test_a_redaction_is_complete_whatever_befalls_it_or_the_fork_that_races_it(crash):
    assert_holds(0, crash)


@pytest.mark.parametrize(
    ("safeguard", "stand_in", "crash", "symptom"),
    [
        ("store.redaction.feed.correct", AsyncMock(), CALM, "still in turnstream.events"),
        ("store.redaction.leftovers.remove", AsyncMock(), CALM, "still in turnstream"),
        ("engine.commands.lifecycle.vouch_again", lambda *_, **__: None, CALM, "nothing vouches"),
        (
            "store.lifecycle.create.settle_fork",
            AsyncMock(),
            Crash(b"session_forked", "freeze", "redaction"),
            "still in",
        ),
    ],
    ids=["feed", "old-copies", "later-fork", "racing-fork"],
)
def test_the_simulation_fails_without_a_safeguard_of_redaction(monkeypatch, safeguard, stand_in, crash, symptom):
    monkeypatch.setattr(f"turnstream.{safeguard}", stand_in)
    assert any(symptom in violation for seed in range(3) for violation in simulate(seed, crash).violations)


@pytest.mark.parametrize(("seed", "is_purged"), [(15, True), (1, False)], ids=["one server", "cluster"])
def test_only_a_single_server_is_purged_and_the_sweep_makes_up_for_a_purge_that_is_lost(monkeypatch, seed, is_purged):
    monkeypatch.setattr("turnstream.bus.streams.Streams.purge_through", purge := AsyncMock())
    assert_holds(seed, CALM)
    assert purge.called == is_purged
