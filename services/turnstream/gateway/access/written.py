"""A session's inputs as they were written.

Only `input_accepted` and `input_edited` hold that. Every later event has the input as the hooks left it for the model,
with whatever notes they added, so a view puts the written one in its place.
"""

from collections.abc import AsyncGenerator, Collection, Sequence
from contextlib import aclosing

from cachetools import LRUCache

from turnstream.client import Client
from turnstream.protocol.limits import MAX_PAGE, MAX_QUEUED_INPUTS
from turnstream.protocol.wire import JsonObject

SOURCES = ("input_accepted", "input_edited", "message_imported", "timer_fired")
"""The events that say what was written, and by whom."""

_FIRST_WINDOW = 64


class WrittenInputs:
    """For one reader, who goes through the log in order. A timer's message has the mark `byTimer`."""

    def __init__(self, client: Client, session_id: str) -> None:
        self._client, self._session_id = client, session_id
        self._known: LRUCache[str, JsonObject] = LRUCache(2 * MAX_QUEUED_INPUTS)
        self._timer_input_id: str | None = None
        self._first_time: int | None = None

    def see(self, event: JsonObject) -> None:
        """Remember what this event says, which spares a search of the log later."""
        self._first_time = self._first_time or event["time"]
        match event:
            case {"type": "agent_settled" | "redacted"}:
                self._known.clear()
            case {"type": "timer_fired"}:
                self._timer_input_id = event["inputId"]
            case {"type": "input_edited", "message": message} if earlier := self._known.get(message["inputId"]):
                self._known[message["inputId"]] = message | {"byTimer": earlier.get("byTimer")}
            # A reader that began in the middle of this commit may have missed the `timer_fired`.
            case {"type": "input_accepted", "message": message} if event["time"] != self._first_time:
                self._known[message["inputId"]] = message | {"byTimer": message["inputId"] == self._timer_input_id}

    async def find(self, input_ids: Collection[str], seq: int, after: int = 0) -> dict[str, JsonObject]:
        """These inputs as they stood at `seq`. One that was not accepted past `after` may be left out."""
        found = {input_id: self._known[input_id] for input_id in input_ids if input_id in self._known}
        if missing := set(input_ids) - found.keys():
            found |= await self._search(missing, seq, after)
            self._known.update(found)
        return found

    async def _search(self, missing: set[str], seq: int, after: int) -> dict[str, JsonObject]:
        found: dict[str, JsonObject] = {}
        async with aclosing(newest_first(self._client, self._session_id, SOURCES, seq, after)) as events:
            async for event in events:
                if event["type"] == "timer_fired" and event["inputId"] in found:
                    found[event["inputId"]]["byTimer"] = True
                if not missing:  # It took this one more event to tell whether the oldest input was a timer's.
                    break
                if (input_id := event.get("message", {}).get("inputId")) in missing:
                    found.setdefault(input_id, event["message"])
                    if event["type"] != "input_edited":
                        missing.remove(input_id)
        return found


async def newest_first(
    client: Client, session_id: str, types: Sequence[str], through: int, after: int = 0
) -> AsyncGenerator[JsonObject, None]:
    """The whole events of these types, from the seq `through` back to the one past `after`."""
    window = _FIRST_WINDOW
    while through > after:
        start = reached = max(through - window, after)
        events = []
        while reached < through:
            query = {"after": reached, "limit": through - reached, "types": types}
            page = await client.request("get_events", query, session_id)
            events += [event for event in page["events"] if event["seq"] <= through and event["type"] in types]
            reached = page["next"] if page.get("next", 0) > reached else through
        for event in reversed(events):
            yield await client._requester.whole_event(event, session_id)
        through, window = start, min(4 * window, 4 * MAX_PAGE)
