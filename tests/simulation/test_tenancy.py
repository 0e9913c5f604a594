"""The checks for tenants fail when what they guard is taken away."""

from unittest.mock import AsyncMock

import pytest

from tests.simulation.world import Crash, simulate
from turnstream.scheduling.run_counts import Counts

pytestmark = pytest.mark.slow


def first_come(shares):
    return next((share for share in shares if share.waiting and not share.is_held_back), None)


async def no_count(counts, tenant_id, *, wanted, **_):
    return Counts(wanted, {})


@pytest.mark.parametrize(
    ("safeguard", "stand_in", "symptom"),
    [
        ("scheduling.shares.Shares.next_in_turn", first_come, "got a further slot"),
        ("scheduling.run_counts.RunCounts.record", no_count, "runs at work"),
        ("store.tables.spend.Spend._write_entries", AsyncMock(), "are counted"),
    ],
    ids=["fair turns", "count of runs", "entries"],
)
def test_the_simulation_fails_without_a_safeguard(monkeypatch, safeguard, stand_in, symptom):
    monkeypatch.setattr(f"turnstream.{safeguard}", stand_in)
    outcomes = (simulate(seed, Crash(0, "freeze", "tenants")) for seed in range(6))
    assert any(symptom in violation for outcome in outcomes for violation in outcome.violations)
