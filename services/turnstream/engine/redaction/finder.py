"""Finding texts in other text, which may be JSON within JSON."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from urllib.parse import quote, quote_plus

_BACKSLASHES = r"\\{1,8}"  # Each level of quoting doubles them.
_SHORT_ESCAPES = {"\n": "n", "\r": "r", "\t": "t", "\b": "b", "\f": "f", '"': '"', "/": "/"}
_LONGEST_CHARACTER = 26  # Two escaped surrogates.
_MAX_PASSES = 8
_MAX_ESCAPED_CHARS = 10_000
"""A longer text is found only as it stands, since its pattern would take seconds to compile."""


class Finder:
    def __init__(self, texts: Iterable[str], replacement: str) -> None:
        self.texts, self.replacement = list(texts), replacement
        self._spellings = sorted({one for text in self.texts for one in _spellings(text)}, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(_pattern, self._spellings)) or "(?!)")
        self.longest_match = _LONGEST_CHARACTER * max(map(len, self._spellings), default=0)

    def is_in(self, text: str) -> bool:
        for spelling in self._spellings:
            if spelling in text:
                return True
        return "\\" in text and bool(self._pattern.search(text))

    def replaced(self, text: str, replacement: str | None = None) -> str:
        """The very same string if nothing is found."""
        return self.replaced_across([text], replacement)[0] if self.is_in(text) else text

    def replaced_across(self, parts: Sequence[str], replacement: str | None = None) -> list[str]:
        """The parts, as if they were one text. The replacement stands in the part where an occurrence begins."""
        replacement, parts = self.replacement if replacement is None else replacement, list(parts)
        for _ in range(_MAX_PASSES):  # What is left on the two sides of a replacement may spell the text again.
            if not self.is_in(whole := "".join(parts)):
                return parts
            spans = [found.span() for found in self._pattern.finditer(whole)][::-1]
            start = taken_until = 0
            for index, part in enumerate(parts):
                end, pieces, done = start + len(part), [], max(start, taken_until)
                while spans and spans[-1][0] < end:
                    first, taken_until = spans.pop()
                    pieces += [whole[done:first], replacement]
                    done = taken_until
                parts[index], start = "".join([*pieces, whole[done:end]]), end
        return [replacement, *[""] * (len(parts) - 1)]


def _spellings(text: str) -> set[str]:
    spellings = {text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text)}
    spellings |= {quote(text), quote_plus(text), re.sub(r"\r?\n", "\r\n", text), text.replace("\r\n", "\n")}
    with suppress(UnicodeError):  # As a file from Excel has it, when that is read as UTF-8.
        spellings.add(text.encode("cp1252").decode(errors="surrogateescape"))
    return spellings


def _pattern(text: str) -> str:
    return "".join(map(_character, text)) if len(text) <= _MAX_ESCAPED_CHARS else re.escape(text)


def _character(character: str) -> str:
    units = character.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
    forms = ["".join(f"{_BACKSLASHES}u(?i:{unit})" for unit in units), re.escape(character)]
    if character == "\\":
        forms[1:1] = [r"\\{4}", r"\\{2}"]
    elif character in _SHORT_ESCAPES:
        forms.append(_BACKSLASHES + _SHORT_ESCAPES[character])
    return f"(?:{'|'.join(forms)})"
