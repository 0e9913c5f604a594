"""What a check found, and how that is printed."""

from collections.abc import Sequence
from typing import Literal, Self

from msgspec import Struct

from turnstream.cli.output.terminal import Screen, Style, one_line, print_json

Status = Literal["ok", "warning", "failed", "unknown"]

_STYLES: dict[Status, Style] = {"ok": "plain", "warning": "yellow", "failed": "red", "unknown": "dim"}


class Finding(Struct, frozen=True, omit_defaults=True):
    """`unknown` is for what cannot be seen from here. Its remedy says how to see it."""

    check: str
    status: Status
    detail: str
    remedy: str | None = None

    @classmethod
    def of_error(cls, check: str, error: object, status: Status = "failed") -> Self:
        """Our errors give the cause, and then the remedy in their last sentence."""
        cause, _, remedy = str(error).rpartition(". ")
        return cls(check, status, f"{cause}.", remedy) if cause else cls(check, status, remedy)


def show(findings: Sequence[Finding], *, as_json: bool) -> None:
    if as_json:
        print_json({"checks": findings})
        return
    screen, width = Screen(), max(len(finding.check) for finding in findings)
    for finding in findings:
        heading = f"{finding.status:7}  {one_line(finding.check):{width}}  "
        screen.line(heading + one_line(finding.detail), _STYLES[finding.status])
        if finding.remedy:
            screen.line(" " * len(heading) + one_line(finding.remedy))
