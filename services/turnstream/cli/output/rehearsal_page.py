"""A rehearsal's report as one page, which runs no script and loads nothing."""

from html import escape
from urllib.parse import urlencode

from turnstream.cli.output.rehearsal import Finding, outcome, sections, summary
from turnstream.cli.output.terminal import harmless
from turnstream.protocol.wire import clip
from turnstream.rehearsal.report import RehearsalReport

_ITEM_CHARS = 10_000

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Rehearsal</title>
<style>
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif; }
body { max-width: 80rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere; }
summary { margin-top: 1.5rem; font-size: 1.2rem; font-weight: 600; cursor: pointer; }
p { margin: .3rem 0; }
.passed, .failed { font-size: 1.2rem; font-weight: 600; }
.passed { color: light-dark(#1b6e2d, #81c995); }
.failed, .grave > summary { color: light-dark(#b3261e, #ff8a80); }
table { width: 100%; table-layout: fixed; border-collapse: collapse; }
th, td { padding: .4rem .6rem; border-bottom: 1px solid #8884; text-align: left; vertical-align: top; }
th:first-child { width: 24%; }
pre { max-height: 15.5rem; overflow-y: auto; margin: 0 0 .3rem; font-size: .9rem; white-space: pre-wrap; }
@media (max-width: 45rem) {
  th { display: none; }
  table, tbody, tr, td { display: block; }
  td { padding: .2rem 0; border: 0; }
  tr:has(td) { padding: .4rem 0; border-bottom: 1px solid #8884; }
  td[data-side]::before { content: attr(data-side); font-weight: 600; }
}
</style>
<h1>Rehearsal</h1>"""


def report_page(report: RehearsalReport, inspector: str, *, judged: bool) -> str:
    parts = [_HEAD, f'<p class="{"passed" if report.ok else "failed"}">{_text(outcome(report))}</p>']
    parts += [f"<p>{_text(line)}</p>" for line in summary(report, judged=judged)]
    for title, findings, grave in sections(report):
        parts.append(f'<details open class="{"grave" if grave else ""}">')
        parts.append(f"<summary>{_text(title)} ({len(findings):,})</summary><table>")
        parts += ["<tr><th>Answer<th>Old<th>New"] if findings[0].old else ["<tr><th>Wait<th colspan=2>Reason"]
        parts += [*(_row(finding, inspector) for finding in findings), "</table></details>"]
    return "\n".join(parts) + "\n"


def _row(finding: Finding, inspector: str) -> str:
    address = f"{inspector}/#{urlencode({'session': finding.session_id, 'seq': finding.seq})}"
    link = f'<a href="{escape(address)}">{_text(finding.session_id)} #{finding.seq}</a>'
    if not finding.old:
        return f"<tr><td>{link}<td colspan=2>{_text(finding.remark)}"
    old, new = ("".join(f"<pre>{_text(item)}</pre>" for item in side) for side in (finding.old, finding.new))
    return f"<tr><td>{link}<br>{_text(finding.remark)}<td data-side=Old>{old}<td data-side=New>{new}"


def _text(text: str) -> str:
    return escape(harmless(clip(text, _ITEM_CHARS)))
