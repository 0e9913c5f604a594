"""A durable tool outlives a death at every write, and the invariants notice when a replay is given a fault."""

import pytest

from tests.simulation.test_simulation import assert_holds
from tests.simulation.world import Crash, crashes, simulate
from turnstream.turns.replay import Replay

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("how", ["die-before", "die-after"])
def test_the_invariants_hold_through_a_death_at_a_sample_of_writes(how):
    """`python -m tests.simulation --every-write --story durable` tries them all."""
    every = [crash for crash in crashes(0, "durable") if crash.how == how]
    for crash in every[len(every) // 10 :: len(every) // 5]:
        assert_holds(0, crash)


_ask = Replay.ask


def _answer_at_once(replay, name, args):
    """As a replay would that paid no heed to the order in which calls had ended."""
    answer = _ask(replay, name, args)
    for ended in replay._caller.ended:
        if replay._answers.get(ended.id) is answer:
            (early := type(answer)()).set_result(ended)
            return early
    return answer


@pytest.mark.parametrize(
    ("safeguard", "fault", "symptom"),
    [
        ("engine.run.nested.Recall.take", lambda *_: None, "differed"),
        ("turns.replay.Replay.ask", _answer_at_once, "different orders"),
    ],
    ids=["no call is recalled", "results come as they are asked for"],
)
def test_the_simulation_finds_a_planted_fault(monkeypatch, safeguard, fault, symptom):
    monkeypatch.setattr(f"turnstream.{safeguard}", fault)
    calm = Crash(0, "freeze", "durable")
    assert any(symptom in violation for seed in range(5) for violation in simulate(seed, calm).violations)
