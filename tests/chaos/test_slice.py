"""A few seconds of the chaos test, on one server."""

from tests.chaos.trial import Plan, run_trial


async def test_the_invariants_hold_while_services_are_struck(tmp_path):
    plan = Plan(
        seed=1, runs=12, faults=6, callers=8, interval_s=0.1, longest_fault_s=1, limit_s=80, nodes=1, restore=False
    )

    report = await run_trial(plan, tmp_path)

    assert report.violations == []
    assert report.figures["runs settled"] >= plan.runs
    assert report.figures["faults"] >= plan.faults
