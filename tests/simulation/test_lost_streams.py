"""Ways in which a cluster's answers could make the catalog name a stream that is gone or empty."""

import pytest

from tests.simulation.network import Faults
from tests.simulation.test_simulation import assert_holds
from tests.simulation.world import Crash

ARCHIVED, WOKEN = b'"generation":1,"segments', b'"generation":2,"token'


def test_a_wake_keeps_its_stream_while_its_catalog_entry_is_still_being_replicated():
    assert_holds(0, Crash(WOKEN, "stall"))


@pytest.mark.parametrize("seed", range(2))
def test_the_sweep_keeps_a_stream_that_is_newer_than_the_entry_that_it_reads(seed):
    assert_holds(seed, Crash(ARCHIVED, "depose"))


@pytest.mark.parametrize("seed", range(2))
def test_a_wake_that_reads_an_old_entry_does_not_go_live_without_its_first_commit(monkeypatch, seed):
    monkeypatch.setattr(Faults, "strike", lambda _, fault: fault == "new streams with no leader")
    assert_holds(seed, Crash(ARCHIVED, "depose"))
