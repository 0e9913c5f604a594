"""The time that sessions live by. It is passed in, so that a test can move it instead of waiting."""

from collections.abc import Callable
from time import time_ns

Clock = Callable[[], int]
"""Gives the time in Unix milliseconds."""


def system_clock() -> int:
    return time_ns() // 1_000_000
