"""A rehearsal's report in words, the gravest findings first. The terminal and the page show the same sections."""

import shutil
from collections import defaultdict
from collections.abc import Iterator
from itertools import zip_longest
from textwrap import wrap
from typing import NamedTuple

from msgspec import UNSET

from turnstream.cli.output.terminal import Screen, compact_json, one_line
from turnstream.protocol.messages import Usage
from turnstream.rehearsal.report import Call, Change, Decision, OpenWait, RehearsalReport, Repeat

_GRAVE_SHOWN, _OTHERS_SHOWN = 10, 3
_LINES_SHOWN = 6
_INCOMPLETE = {"length": "(cut off by the output limit)", "refused": "(a refusal)", "empty": "(no answer)"}


class Finding(NamedTuple):
    session_id: str
    seq: int
    remark: str
    old: list[str] = []  # noqa: RUF012
    new: list[str] = []  # noqa: RUF012


class Section(NamedTuple):
    title: str
    findings: list[Finding]
    grave: bool = False


def sections(report: RehearsalReport) -> list[Section]:
    groups: dict[str, list[Finding]] = defaultdict(list)
    for change in report.changed:
        if not change.drops_approved:
            groups[f"Changed calls of {change.tool}" if change.tool else f"Changed {change.kind}"].append(_of(change))
    found = [
        Section("Denied or corrected, and still called", list(map(_of_repeat, report.repeated)), grave=True),
        Section("Approved, and no longer called", [_of(one) for one in report.changed if one.drops_approved], True),
        Section("Waiting now, and could not finish", list(map(_of_wait, report.broken)), grave=True),
        *(Section(title, findings) for title, findings in sorted(groups.items(), key=lambda group: -len(group[1]))),
        Section("Waiting now, and would finish in another way", list(map(_of_wait, report.affected))),
        Section("Noise: the new agent's two answers disagree", list(map(_of, report.noise))),
    ]
    return [section for section in found if section.findings]


def summary(report: RehearsalReport, *, judged: bool) -> list[str]:
    noise = f", {len(report.noise):,} noise" if report.noise else ""
    counts = f"{report.same:,} the same, {len(report.changed):,} changed{noise}, {report.skipped:,} skipped"
    lines = [f"Answers: {report.answers:,}. {counts}."]
    lines += [f"Skipped {skip.count:,}, first in {skip.session}: {skip.cause}" for skip in report.skips]
    if not report.compared:
        return lines
    lines.append(f"The old agent used {_used(report.usage_before)}. The new one used {_used(report.usage_after)}.")
    lines += [] if report.cost is None else [f"The rehearsal cost {report.cost:,.4f} in all."]
    return lines if judged else [*lines, "Texts were not compared. --judge MODEL compares them."]


def outcome(report: RehearsalReport) -> str:
    faults = ["A decision has changed."] if report.changed else []
    faults += ["Something that waits would break."] if report.broken else []
    faults += [report.incomplete] if report.incomplete else []
    return " ".join(["Passed." if report.ok else "Failed.", *faults])


def print_report(report: RehearsalReport, *, judged: bool) -> None:
    screen, width = Screen(), max(20, (shutil.get_terminal_size((120, 0)).columns - 7) // 2)
    for title, findings, grave in sections(report):
        screen.line(f"{one_line(title)} ({len(findings):,})", "red" if grave else "bold")
        shown = findings[: _GRAVE_SHOWN if grave else _OTHERS_SHOWN]
        for finding in shown:
            screen.line(f"  {one_line(f'{finding.session_id} #{finding.seq} {finding.remark}', 500)}")
            for old, new in zip_longest(_column("old", finding.old, width), _column("new", finding.new, width)):
                screen.line(f"    {old or '':{width}} | {new or ''}".rstrip())
        if len(shown) < len(findings):
            screen.line(f"  and {len(findings) - len(shown):,} more, which --html and --json list", "dim")
        screen.line()
    for line in summary(report, judged=judged):
        screen.line(one_line(line, 500))
    screen.line(outcome(report), "bold" if report.ok else "red")


def _column(side: str, items: list[str], width: int) -> Iterator[str]:
    lines = [line for item in items for line in wrap(one_line(item, width * _LINES_SHOWN), width - 5)]
    shown = lines if len(lines) <= _LINES_SHOWN else [*lines[: _LINES_SHOWN - 1], "…"]
    return (f"{'' if number else f'{side}:':5}{line}" for number, line in enumerate(shown))


def _of(change: Change) -> Finding:
    remark = " ".join(filter(None, [change.verdict and f"[{change.verdict}]", change.judge_says]))
    return Finding(change.session_id, change.seq, remark, _items(change.before), _items(change.after, problems=True))


def _of_repeat(repeat: Repeat) -> Finding:
    call = repeat.call
    remark = f"[{call.verdict}] {call.reason or ''}".strip()
    return Finding(repeat.session_id, repeat.seq, remark, _call_items(call), [_spelled(call)])


def _of_wait(wait: OpenWait) -> Finding:
    return Finding(wait.session_id, wait.seq, f"{wait.tool}: {wait.reason}")


def _items(decision: Decision, *, problems: bool = False) -> list[str]:
    items = [item for call in decision.calls for item in _call_items(call, problems=problems)]
    items += [] if decision.output is UNSET else [f"output {compact_json(decision.output)}"]
    items += [decision.problem] if decision.problem else []
    items += [_INCOMPLETE[decision.incomplete]] if decision.incomplete else []
    return [*items, f"“{decision.text}”"] if decision.text else items or ["(nothing)"]


def _call_items(call: Call, *, problems: bool = False) -> list[str]:
    items = [_spelled(call)]
    items += [] if call.corrected is None else [f"corrected to {compact_json(call.corrected)}"]
    return [*items, f"refused: {call.problem}"] if problems and call.problem else items


def _spelled(call: Call) -> str:
    return f"{call.name} {compact_json(call.arguments)}"


def _used(usage: Usage) -> str:
    cost = "with no price" if usage.cost is None else f"which cost {usage.cost:,.4f}"
    return f"{usage.total_tokens:,} tokens, {cost}"
