"""Where chat's lines come from: a prompt that stays below the output, or a pipe."""

import asyncio
import shutil
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import TextIO, cast

from prompt_toolkit import PromptSession
from prompt_toolkit.formatted_text import ANSI
from prompt_toolkit.patch_stdout import StdoutProxy
from prompt_toolkit.utils import get_cwidth

from turnstream.cli.output.terminal import Screen, Style
from turnstream.protocol.limits import MAX_TEXT_CHARS


class PromptScreen(Screen):
    """Only whole lines can be printed above a prompt, so the line being streamed is drawn as part of the prompt."""

    def __init__(self) -> None:
        super().__init__()
        self._prompt = PromptSession[str](erase_when_done=True)
        self._unfinished = ""
        self._style: Style = "plain"

    @contextmanager
    def taking_over_output(self) -> Iterator[None]:
        with (
            StdoutProxy(sleep_between_writes=0.01, raw=True) as proxy,
            redirect_stdout(cast(TextIO, proxy)),
            redirect_stderr(cast(TextIO, proxy)),
        ):
            try:
                yield
            finally:
                self.end_line()

    async def read(self, label: Callable[[], str]) -> str | None:
        """A typed line, or None for Ctrl-C. Ctrl-D raises EOFError."""

        def message() -> ANSI:
            above = f"{self._styled(self._unfinished, self._style)}\n" if self._unfinished else ""
            return ANSI(above + self._styled(label(), "bold"))

        try:
            return await self._prompt.prompt_async(message, handle_sigint=False, set_exception_handler=False)
        except KeyboardInterrupt:
            return None

    def refresh(self) -> None:
        self._prompt.app.invalidate()

    def _emit(self, text: str, style: Style) -> None:
        self._style = style if text.strip() else self._style
        *lines, rest = (self._unfinished + text).split("\n")
        columns = max(shutil.get_terminal_size().columns - 1, 2)
        rows = [row for line in lines for row in _wrap(line, columns)]
        *full_rows, self._unfinished = _wrap(rest, columns)
        if rows := rows + full_rows:
            print(self._styled("\n".join(rows), self._style))
        self.refresh()


def _wrap(line: str, columns: int) -> list[str]:
    """Break after spaces where there are any. Unlike textwrap, this counts wide characters and drops nothing."""
    line = line.expandtabs(4)
    rows, start, width = [], 0, 0
    for at, character in enumerate(line):
        width += get_cwidth(character)
        if width > columns:
            end = line.rfind(" ", start, at) + 1 or at
            rows.append(line[start:end])
            start, width = end, get_cwidth(line[end : at + 1])
    return [*rows, line[start:]]


async def piped_lines() -> AsyncIterator[str]:
    # Never closed, and read by daemon threads, so that a pipe that stays silent cannot hold up the exit.
    standard_input = open(0, encoding="utf-8-sig", errors="replace", closefd=False)  # noqa: SIM115

    def read_into(line: Future[str]) -> None:
        if line.set_running_or_notify_cancel():
            try:
                line.set_result(standard_input.readline(MAX_TEXT_CHARS + 1))
            except OSError as error:
                line.set_exception(error)

    while True:
        line = Future[str]()
        threading.Thread(target=read_into, args=[line], daemon=True).start()
        if not (text := await asyncio.wrap_future(line)):
            return
        yield text.removesuffix("\n")
