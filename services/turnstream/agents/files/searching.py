"""`search_files`. It reads a chunk at a time, so neither a file's size nor a line's length matters."""

import asyncio
import re
import unicodedata
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import NamedTuple

from turnstream.agents.files.access import FileAccess, files_at, needs_screening
from turnstream.agents.files.reading import as_shown
from turnstream.agents.files.texts import text_in
from turnstream.protocol.errors import CommandError
from turnstream.protocol.files import FileInfo, clean_prefix, no_such_file
from turnstream.protocol.messages import Content, TextContent

MAX_MATCHES = 20
MAX_TEXT_CHARS = 500
MAX_SEARCHED_BYTES = 500_000_000
_AROUND_BYTES = 150
_MAX_NAMED = 3
_WHOLE_WORDS_BYTES = 40


class _Match(NamedTuple):
    """`offset` is where the excerpt begins."""

    line: int
    offset: int
    excerpt: str


async def search_files(access: FileAccess, text: str, path: str = "/", offset: int = 0) -> list[Content]:
    pattern, to_skip, budget_bytes = _pattern(text), offset, MAX_SEARCHED_BYTES
    lines, notes, unread = list[str](), list[str](), list[str]()
    async with aclosing(_files_to_search(access, path)) as files:
        async for file in files:
            if (budget_bytes := budget_bytes - file.size) < 0:
                notes.append(f"The search stopped before {file.path}, since it was too large. Give a narrower path.")
                break
            try:
                content = await text_in(access.folder, file)
            except CommandError as error:
                if error.code == "unavailable":
                    raise
                unread.append(file.path)
                continue
            if content.picture or content.pages or content.note:
                unread.append(file.path)
            async with aclosing(_matches(content.read(access.folder, file), pattern)) as matches:
                async for match in matches:
                    if (to_skip := to_skip - 1) < 0:
                        lines.append(f"{file.path} line {match.line}, at offset {match.offset}: {match.excerpt}")
                    if len(lines) > MAX_MATCHES:
                        break
            if len(lines) > MAX_MATCHES:
                break
    shown = access.fitting(lines[:MAX_MATCHES])
    found: list[Content] = [TextContent(text="\n".join(shown) or f"No {'more matches' if offset else 'match'}.")]
    if unread:
        names = ", ".join(path[:100] for path in unread[:_MAX_NAMED]) + (", …" if unread[_MAX_NAMED:] else "")
        found.append(TextContent(text=f"\n[Only the text of these was searched, and it may not be all: {names}]"))
    if any(needs_screening(line) for line in shown + unread):
        found = await access.screen(found)
    if len(shown) < len(lines):
        notes.append(f"More matches follow. To go on, call search_files with offset={offset + len(shown)}")
    return [*found, *(TextContent(text=f"\n[{note}]") for note in notes)]


async def _files_to_search(access: FileAccess, path: str) -> AsyncGenerator[FileInfo, None]:
    """The mounted folders come last, since a search that has found enough need not list them."""
    path = clean_prefix(path)
    files = await files_at(access.folder, path)
    if not files and path != "/" and path.rstrip("/") not in access.folder.mounted:
        raise no_such_file(path)
    for file in files:
        yield file
    for point in access.folder.mounted if path == "/" else ():
        for file in await access.folder.list(f"{point}/"):
            yield file


def _pattern(text: str) -> re.Pattern[bytes]:
    """Matches the text in either case, with composed or separate accents, and with either kind of line break."""

    def either(char: str) -> bytes:
        if char == "\n":
            return rb"\r?\n"
        cases = {char, char.lower(), char.upper()}
        forms = cases | {unicodedata.normalize("NFD", one) for one in cases}
        return b"(?:%b)" % b"|".join(re.escape(form.encode()) for form in sorted(forms))

    return re.compile(b"".join(map(either, unicodedata.normalize("NFC", text.replace("\r\n", "\n")))))


async def _matches(chunks: AsyncIterator[bytes], pattern: re.Pattern[bytes]) -> AsyncGenerator[_Match, None]:
    """Matches that an excerpt shows already are passed over."""
    margin = len(pattern.pattern) + _AROUND_BYTES + 1  # No match is longer than its pattern.
    window, window_at, at, line, is_last = b"", 0, 0, 1, False  # `line` is the number of the line that `at` is in.
    while not is_last:
        chunk = await anext(chunks, None)
        window, is_last = window + (chunk or b""), chunk is None
        settled = len(window) if is_last else len(window) - margin
        while (match := pattern.search(window, at)) and match.start() < settled:
            start, end, excerpt = _excerpt(window, *match.span())
            yield _Match(line + window.count(b"\n", at, match.start()), window_at + start, excerpt)
            after = match.end()
            while (inner := pattern.search(window, after, end)) is not None:
                after = inner.end()
            line, at = line + window.count(b"\n", at, after), after
        if at < settled:
            line, at = line + window.count(b"\n", at, settled), settled
        dropped = max(0, at - _AROUND_BYTES - 1)
        window, window_at, at = window[dropped:], window_at + dropped, at - dropped
        await asyncio.sleep(0)


def _excerpt(window: bytes, match_start: int, match_end: int) -> tuple[int, int, str]:
    """The match's line, or the near part of a long one. It is cut between values, so that hooks see each whole."""
    earliest, latest = max(0, match_start - _AROUND_BYTES), min(len(window), match_end + _AROUND_BYTES)
    start, end = window.rfind(b"\n", earliest, match_start) + 1, window.find(b"\n", match_end, latest)
    before = after = ""
    if not start and earliest:
        start, before = window.find(b",", earliest, earliest + _WHOLE_WORDS_BYTES) + 1 or earliest, "…"
    if end < 0:
        end, after = latest, "…" if latest < len(window) else ""
        if after and (comma := window.rfind(b",", latest - _WHOLE_WORDS_BYTES, latest)) >= 0:
            end = comma
    return start, end, before + as_shown(window[start:end]).rstrip("\r") + after
