"""Making up for lost deltas, for the typed client and for the gateway's watchers.

The deltas of an answer are sent at most once. Each names its message by `after`, the seq of its message_start, and
has an `index` that counts from 0. A reader that finds a gap asks the worker for the *partial*: the answer so far.
While it cannot get one, it holds deltas back, and message_end brings the whole text.
"""

import asyncio
import time

from turnstream.client.requests import Requester
from turnstream.protocol.errors import CommandError
from turnstream.protocol.wire import JsonObject

_PAUSE_AFTER_MISS_S = 1

DeltaId = tuple[int, int]
"""A message_update's `after` and `index`."""


class Partials:
    """Fetches one session's partials, as message_partial events. Readers that missed the same deltas share one."""

    def __init__(self, requester: Requester, session_id: str) -> None:
        self._requester, self._session_id = requester, session_id
        self._latest: JsonObject | None = None
        self._fetching = asyncio.Lock()
        self._missed_message, self._fetch_again_at = -1, 0.0

    async def fetch(self) -> JsonObject | None:
        try:
            return partial_in(await self._requester.request("get_state", {}, self._session_id))
        except CommandError:
            return None  # If the session is gone or the outage lasts, reading the log says so.

    async def reaching(self, delta: DeltaId) -> JsonObject | None:
        """A partial that makes up for every delta before this one, if there is one to be had."""
        async with self._fetching:
            pausing = self._missed_message == delta[0] and time.monotonic() < self._fetch_again_at
            if not (pausing or self._reaches(delta)):
                self._latest = await self.fetch()
                if not self._reaches(delta):
                    self._missed_message, self._fetch_again_at = delta[0], time.monotonic() + _PAUSE_AFTER_MISS_S
            return self._latest if self._reaches(delta) else None

    def _reaches(self, delta: DeltaId) -> bool:
        return bool(self._latest and self._latest["after"] == delta[0] and _next_delta(self._latest) >= delta)


class DeltaCursor:
    """The delta that one reader needs next. Whatever it lets through, the reader can append to what it has."""

    def __init__(self, partials: Partials) -> None:
        self._partials = partials
        self._next: DeltaId = (-1, 0)
        self._early_partial: JsonObject | None = None

    async def join(self, seq: int) -> list[JsonObject]:
        """The answer so far, for a reader that has the log up to `seq` and should not wait for the next delta."""
        partial = await self._partials.fetch()
        if partial and partial["after"] > seq:
            self._early_partial, partial = partial, None  # Its message_start has yet to come, and must go first.
        return self._adopt(partial)

    async def admit(self, event: JsonObject) -> list[JsonObject]:
        """What the reader gets for this event: mostly the event itself, and a message_partial where one is needed."""
        if event["type"] == "message_update":
            delta = (event["after"], event["index"])
            missed = self._adopt(await self._partials.reaching(delta)) if delta > self._next else []
            if delta != self._next:
                return missed
            self._next = (delta[0], delta[1] + 1)
            return [*missed, event]
        if event["type"] == "message_start" and event["message"]["role"] == "assistant":
            self._next = (event["seq"], 0)
            if self._early_partial and self._early_partial["after"] == event["seq"]:
                return [event, *self._adopt(self._early_partial)]
        return [event]

    def _adopt(self, partial: JsonObject | None) -> list[JsonObject]:
        if partial is None:
            return []
        self._next = _next_delta(partial)
        return [partial]


def partial_in(state: JsonObject) -> JsonObject | None:
    """The `partial` of a reply to get_state, as a message_partial."""
    if not (message := state.get("partial")):
        return None
    return {"type": "message_partial", "sessionId": state["sessionId"], "after": message["after"], "message": message}


def _next_delta(partial: JsonObject) -> DeltaId:
    return partial["after"], partial["message"]["nextIndex"]
