"""Checking a value against a JSON Schema on the event loop, for as long as that is sure to be quick.

Nearly every check takes microseconds. But a pattern, or references that branch, can make one take years. Within
`quickly()`, a check raises `TooSlow` before it could hold up other sessions, and is then done in a child process.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from time import thread_time

QUICK_S = 0.02
_QUICK_PATTERN_STEPS = 2_000_000

# A repeated group, a back reference, or one of Python's flags, which can change what the rest means.
_UNBOUNDED = re.compile(r"\)[*+{]|\\[1-9k]|\(\?[^:=!<]")

_deadline: ContextVar[float | None] = ContextVar("deadline", default=None)


class TooSlow(Exception):
    pass


@contextmanager
def quickly() -> Iterator[None]:
    before = _deadline.set(thread_time() + QUICK_S)
    try:
        yield
    finally:
        _deadline.reset(before)


def before_step(*, may_be_slow: bool = False) -> None:
    """To be called before each step of a check, since a step cannot be interrupted."""
    if (deadline := _deadline.get()) is not None and (may_be_slow or thread_time() > deadline):
        raise TooSlow


def search_may_be_slow(pattern: str, text: str) -> bool:
    """Goes by the most ways in which a search could try the pattern. Counting too many costs only a child process."""
    repeats = len(re.findall(r"[*+]|\{\d*,", pattern))  # Each can match at any length.
    choices = pattern.count("|") + pattern.count("?")  # Each can match in two ways.
    if repeats + choices > 20 or _UNBOUNDED.search(pattern):
        return True
    longest_try = len(pattern) + (len(text) if "{" in pattern else 0)
    return bool(longest_try * (len(text) + 1) ** (repeats + 1) * 2**choices > _QUICK_PATTERN_STEPS)
