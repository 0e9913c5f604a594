"""Catching up on lost deltas, for the typed client and for the gateway's watchers.

The deltas of an answer are sent at most once. Each names its message by `after`, the seq of its message_start, and
has an `index` that counts from 0. A reader that finds a gap asks the worker for the *partial*: the answer so far.
While it cannot get one, it holds deltas back, and message_end brings the whole text.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import cached_property
from typing import NamedTuple

from turnstream.protocol.errors import CommandError
from turnstream.protocol.wire import JsonObject, encode

_PAUSE_AFTER_MISS_S = 1


class DeltaId(NamedTuple):
    after: int
    number: int
    """The message_update's `index`."""


class Partial:
    """The `partial` of get_state. It stands for all the deltas of its message before `next_delta`."""

    def __init__(self, message: JsonObject) -> None:
        self.message = message
        self.next_delta = DeltaId(message["after"], message["nextIndex"])

    @cached_property
    def encoded(self) -> bytes:
        return encode(self.message)

    def reaches(self, delta: DeltaId) -> bool:
        return self.next_delta.after == delta.after and self.next_delta >= delta


class PartialSource:
    """Fetches one session's partials. Readers that missed the same deltas share one request."""

    def __init__(self, get_state: Callable[[], Awaitable[JsonObject]]) -> None:
        self._get_state = get_state
        self._latest: Partial | None = None
        self._fetching = asyncio.Lock()
        self._fetch_again_at = 0.0

    def begin_message(self) -> None:
        self._latest, self._fetch_again_at = None, 0.0

    async def fetch(self) -> Partial | None:
        try:
            message = (await self._get_state()).get("partial")
        except CommandError:
            return None  # If the session is gone or the outage lasts, reading the log says so.
        return Partial(message) if message else None

    async def reaching(self, delta: DeltaId) -> Partial | None:
        """A partial that makes up for every delta before this one, if there is one to be had."""
        async with self._fetching:
            if self._latest and self._latest.reaches(delta):
                return self._latest
            if time.monotonic() >= self._fetch_again_at:
                self._latest = await self.fetch()
                if self._latest and self._latest.reaches(delta):
                    return self._latest
                self._fetch_again_at = time.monotonic() + _PAUSE_AFTER_MISS_S
            return None


class DeltaCursor:
    """The delta that one reader needs next. For each delta that arrives, call `catch_up` and then `accept`."""

    def __init__(self, source: PartialSource) -> None:
        self._source = source
        self._next = DeltaId(-1, 0)

    def move_to(self, delta: DeltaId) -> None:
        self._next = delta

    async def catch_up(self, delta: DeltaId) -> Partial | None:
        """The partial that the reader must take before this delta, if it has missed any."""
        if delta <= self._next or not (partial := await self._source.reaching(delta)):
            return None
        self._next = partial.next_delta
        return partial

    def accept(self, delta: DeltaId) -> bool:
        """Whether the delta follows on from what the reader has. If so, the cursor moves past it."""
        if delta != self._next:
            return False
        self._next = DeltaId(delta.after, delta.number + 1)
        return True
