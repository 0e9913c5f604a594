"""Reading a log backwards, so that a request costs the same in a long chat as in a short one."""

from collections.abc import AsyncIterator, Callable
from itertools import count
from typing import Annotated, NamedTuple

import msgspec

from turnstream.client import Client
from turnstream.gateway.adapters.from_user import UserInput
from turnstream.protocol.errors import CommandError
from turnstream.protocol.limits import MAX_PAGE
from turnstream.protocol.wire import JsonObject, encode

MAX_HISTORY_EVENTS = 100_000
MAX_HISTORY_BYTES = 32_000_000
PAGE_INPUTS = 100
PAGE_BYTES = 2_000_000

EARLIER_HEADER = "Turnstream-Before"

_Cursor = Annotated[int, msgspec.Meta(ge=1, le=2**53)] | None
_FIRST_WINDOW = 64
# These only repeat what other events hold, and are the largest.
_REPEATS = frozenset({"turn_end", "agent_end", "queue_update", "tool_execution_start"})
_OF_NESTED_CALLS = ("type", "seq", "toolCallId", "toolName", "parentToolCallId", "isError")

Wanted = Callable[[str, UserInput], bool]
"""Whether the input with this id and message is the one to read back to."""


class Tail(NamedTuple):
    """Events in order, without those that a rewind left behind. `rewound_at` is the seq of the last rewind seen.

    `before` is the seq of the first event, if the reading stopped short of the log's beginning.
    """

    events: list[JsonObject]
    rewound_at: int
    before: int | None = None


async def read_page(client: Client, session_id: str, through: int) -> Tail:
    """The last whole runs that fill a page."""
    inputs = count(1)
    return await read_tail(client, session_id, through, lambda *_: next(inputs) >= PAGE_INPUTS, through, PAGE_BYTES)


def page_cursor(given: object) -> int | None:
    """The `before` that a caller sent, if any."""
    try:
        return msgspec.convert(given, _Cursor, strict=False)  # type: ignore[no-any-return]
    except msgspec.ValidationError:
        raise CommandError("invalid_request", "`before` must be the number that came with the last page.") from None


async def read_tail(
    client: Client, session_id: str, head: int, wanted: Wanted, oldest_needed: int, max_bytes: int = MAX_HISTORY_BYTES
) -> Tail:
    """From the start of the run that has the wanted input and the seq `oldest_needed`, as far as the limits allow."""
    events: list[JsonObject] = []
    through, window, read, size_bytes, rewound_at, found = head, _FIRST_WINDOW, 0, 0, 0, False
    while through > 0 and read < MAX_HISTORY_EVENTS:
        after = max(through - window, 0)
        page = [event async for event in _events_or_stubs(client, session_id, after, through)]
        through, window = after, min(4 * window, MAX_PAGE)
        read += sum("parentToolCallId" not in event for event in page)  # One script may have more calls than the limit.
        for event in reversed(page):
            if found and _starts_run(events[-1]) and events[-1]["seq"] <= oldest_needed:
                events += [event] * (event["type"] == "timer_fired")
                return Tail(events[::-1], rewound_at, events[-1]["seq"] if event["seq"] > 1 else None)
            event = await client._requester.whole_event(event, session_id)
            if event["type"] == "session_rewound":
                through, rewound_at = event["toSeq"], rewound_at or event["seq"]
                break
            if event["type"] == "message_start":  # Its message_end has all of it.
                event = event | {"message": {"role": event["message"]["role"]}}
            # A run is of use only whole, so the one that is being read may go some way past the limit.
            if (size_bytes := size_bytes + len(encode(event))) > MAX_HISTORY_BYTES * (1 if found else 4):
                return Tail(events[::-1], rewound_at, event["seq"] + 1)
            events.append(event)
            if not found and (event["type"] == "input_accepted" or _starts_run(event)):
                message = event["message"]
                found = size_bytes > max_bytes or wanted(message["inputId"], UserInput.from_log(message))
    return Tail(events[::-1], rewound_at, through + 1 if through else None)


def _starts_run(event: JsonObject) -> bool:
    """In the history that a session was created with, each message of the user stands for a run."""
    if event["type"] == "message_imported":
        return bool(event["message"]["role"] == "user")
    return event["type"] == "input_accepted" and "queue" not in event


async def _events_or_stubs(client: Client, session_id: str, after: int, through: int) -> AsyncIterator[JsonObject]:
    while after < through:
        page = (await client.request("get_events", {"after": after, "limit": through - after}, session_id))["events"]
        after = page[-1]["seq"] if page else through
        for event in page:
            if "parentToolCallId" in event:  # Of a nested call, a front end needs to know only whether it is open.
                yield {field: event[field] for field in _OF_NESTED_CALLS if field in event}
            elif event["type"] not in _REPEATS:
                yield event
