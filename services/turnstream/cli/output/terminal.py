"""Everything that the commands print goes through here, so that no one's text can drive the terminal."""

import json
import os
import re
import sys
import time
from collections.abc import Sequence
from typing import Literal, Self

import msgspec

Style = Literal["plain", "bold", "dim", "red", "yellow", "cyan"]

_STYLE_CODES = {"bold": 1, "dim": 2, "red": 31, "yellow": 33, "cyan": 36}
# Control characters but tab and newline, and the marks that reorder text on the screen.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def harmless(text: str) -> str:
    """Spell control characters out, as JSON would, so that JSON text keeps its meaning."""
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text.replace("\r", ""))


def one_line(text: str, limit_chars: int | None = None) -> str:
    line = harmless(" ".join(text.split()))
    return line if limit_chars is None or len(line) <= limit_chars else f"{line[: limit_chars - 1]}…"


def compact_json(value: object) -> str:
    return json.dumps(msgspec.to_builtins(value), ensure_ascii=False)


def print_json(value: object) -> None:
    print(json.dumps(msgspec.to_builtins(value), separators=(",", ":")), flush=True)


def print_table(heading: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    cells = [heading, *([one_line(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def note(message: str) -> None:
    """One line for the person at the terminal, kept out of the command's output."""
    print(f"turnstream: {one_line(message)}", file=sys.stderr, flush=True)


class Screen:
    """Standard output, for text that arrives in pieces."""

    def __init__(self) -> None:
        self._coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        self._mid_line = False

    def write(self, text: str, style: Style = "plain") -> None:
        if text := harmless(text):
            self._mid_line = not text.endswith("\n")
            self._emit(text, style)

    def line(self, text: str = "", style: Style = "plain") -> None:
        self.end_line()
        self.write(text.removesuffix("\n") + "\n", style)

    def end_line(self) -> None:
        if self._mid_line:
            self.write("\n")

    def refresh(self) -> None:
        """Draw again whatever depends on more than the text written. Plain output has nothing of the kind."""

    def _emit(self, text: str, style: Style) -> None:
        print(self._styled(text, style), end="", flush=True)

    def _styled(self, text: str, style: Style) -> str:
        if not self._coloured or style == "plain":
            return text
        return re.sub(r".+", lambda line: f"\x1b[{_STYLE_CODES[style]}m{line[0]}\x1b[0m", text)


class Progress:
    """A count on standard error. A command that ends within a second shows none."""

    def __init__(self, doing: str, unit: str) -> None:
        self._doing, self._unit = doing, unit
        self._in_place = sys.stderr.isatty()
        self._due = time.monotonic() + 1
        self._shown = False

    def __call__(self, done: int, total: int | None = None) -> None:
        if time.monotonic() < self._due:
            return
        self._due, self._shown = time.monotonic() + (0.1 if self._in_place else 5), True
        count = f"{done:,}" if total is None else f"{done:,} of {total:,}"
        print(f"{self._doing}: {count} {self._unit}", end="\r" if self._in_place else "\n", file=sys.stderr, flush=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._shown and self._in_place:
            print("\x1b[K", end="", file=sys.stderr, flush=True)
