"""Reading a log backwards, so that a request costs the same in a long chat as in a short one."""

from collections.abc import AsyncIterator, Callable
from typing import NamedTuple

from turnstream.client import Client
from turnstream.client.requests import is_stub
from turnstream.gateway.adapters.said import Said
from turnstream.protocol.limits import MAX_PAGE
from turnstream.protocol.wire import JsonObject, encode

MAX_HISTORY_EVENTS = 100_000
MAX_HISTORY_BYTES = 32_000_000

_FIRST_WINDOW = 64
# These only repeat what other events hold, and are the largest.
_REPEATS = frozenset({"turn_end", "agent_end", "queue_update", "tool_execution_start"})

Wanted = Callable[[str, Said], bool]
"""Whether the input with this id and message is the one to read back to."""


class Tail(NamedTuple):
    """Events in order, without those that a rewind left behind. `rewound_at` is the seq of the last rewind seen."""

    events: list[JsonObject]
    rewound_at: int


async def read_tail(client: Client, session_id: str, head: int, wanted: Wanted, oldest_needed: int) -> Tail:
    """From the start of the run that has the wanted input and the seq `oldest_needed`, as far as the limits allow."""
    events: list[JsonObject] = []
    through, window, read, size_bytes, rewound_at, found = head, _FIRST_WINDOW, 0, 0, 0, False
    while through > 0 and read < MAX_HISTORY_EVENTS:
        after = max(through - window, 0)
        page = [event async for event in _events_or_stubs(client, session_id, after, through)]
        through, window, read = after, min(4 * window, MAX_PAGE), read + len(page)
        for event in reversed(page):
            if found and _starts_run(events[-1]) and events[-1]["seq"] <= oldest_needed:
                return Tail([event] * (event["type"] == "timer_fired") + events[::-1], rewound_at)
            event = await _whole(client, session_id, event)
            if event["type"] == "session_rewound":
                through, rewound_at = event["toSeq"], rewound_at or event["seq"]
                break
            if event["type"] == "message_start":  # Its message_end has all of it.
                event = event | {"message": {"role": event["message"]["role"]}}
            # A run is of use only whole, so the one that is being read may go some way past the limit.
            if (size_bytes := size_bytes + len(encode(event))) > MAX_HISTORY_BYTES * (1 if found else 4):
                return Tail(events[::-1], rewound_at)
            events.append(event)
            if event["type"] == "input_accepted" and not found:
                message = event["message"]
                found = size_bytes > MAX_HISTORY_BYTES or wanted(message["inputId"], Said.from_log(message))
    return Tail(events[::-1], rewound_at)


def _starts_run(event: JsonObject) -> bool:
    return event["type"] == "input_accepted" and "queue" not in event


async def _events_or_stubs(client: Client, session_id: str, after: int, through: int) -> AsyncIterator[JsonObject]:
    while after < through:
        page = (await client.request("get_events", {"after": after, "limit": through - after}, session_id))["events"]
        after = page[-1]["seq"] if page else through
        for event in page:
            if event["type"] not in _REPEATS:
                yield event


async def _whole(client: Client, session_id: str, event: JsonObject) -> JsonObject:
    if is_stub(event):
        [event] = [whole async for whole in client.read_events(session_id, event["seq"] - 1, event["seq"])]
    return event
