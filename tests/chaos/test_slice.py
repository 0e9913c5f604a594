"""A few seconds of the chaos test, on one server."""

from dataclasses import replace

import pytest

from tests.chaos.trial import Plan, run_trial

pytestmark = pytest.mark.slow

SLICE = Plan(
    seed=1,
    runs=12,
    faults=6,
    callers=8,
    errands=8,
    interval_s=0.1,
    longest_fault_s=1,
    limit_s=80,
    nodes=1,
    restore=False,
)


async def test_the_invariants_hold_while_services_are_struck(tmp_path):
    report = await run_trial(SLICE, tmp_path)

    assert report.violations == []
    assert report.figures["runs settled"] >= SLICE.runs
    assert report.figures["faults"] >= SLICE.faults
    assert all(report.figures[name] for name in ("waits", "timers fired", "children", "runs retried"))
    assert report.figures["tokens counted for tenants"]


async def test_the_checks_of_waits_timers_and_children_find_planted_faults(tmp_path, monkeypatch):
    monkeypatch.setattr("tests.chaos.errands.WAITS_FOR_EVER_S", 8)
    without = ("one-input", "one-child", "reminders", "cascade")

    report = await run_trial(replace(SLICE, runs=1, faults=0, callers=1, without=without), tmp_path)

    assert {violation.partition(":")[0] for violation in report.violations} >= {
        "a_timer_gives_one_input",
        "every_deadline_passes",
        "every_wait_ends_once",
        "a_call_makes_one_child",
        "a_childs_answer_comes_once",
        "no_child_is_orphaned",
    }


async def test_the_check_of_a_script_finds_a_planted_fault(tmp_path):
    report = await run_trial(replace(SLICE, runs=1, faults=0, callers=1, without=("recall",)), tmp_path)

    [violation] = report.violations
    assert "a_script" in violation


async def test_the_checks_of_tenants_find_planted_faults(tmp_path):
    without = ("tenant-limits", "spend", "inheritance")

    report = await run_trial(replace(SLICE, runs=24, faults=0, callers=16, without=without), tmp_path)

    assert {violation.partition(":")[0] for violation in report.violations} == {
        "a_session_keeps_its_tenant",
        "each_call_is_counted_once",
        "a_cap_of_nothing_buys_nothing",
        "max_runs_holds",
    }


async def test_the_checks_of_files_find_planted_faults(tmp_path, monkeypatch):
    monkeypatch.setattr("tests.chaos.load.TOOL_PLANS", ["nested"])
    monkeypatch.setattr("tests.chaos.load.REDACTED_SHARE", 0)
    without = ("one-write", "kept-blobs")

    report = await run_trial(replace(SLICE, runs=2, faults=0, callers=2, errands=0, without=without), tmp_path)

    found = {violation.partition(":")[0] for violation in report.violations}
    assert found == {"files_agree_with_results", "every_file_can_be_read"}


async def test_the_check_of_redactions_finds_a_planted_fault(tmp_path):
    report = await run_trial(replace(SLICE, runs=24, faults=0, errands=0, without=("feed-correction",)), tmp_path)

    assert "what_was_redacted_is_gone" in {violation.partition(":")[0] for violation in report.violations}
