"""A session's events in order, as JSON objects: the live subjects for speed, the log for whatever they miss.

Logged events come with no gap or repeat. A live event comes after the logged one that it names, and is dropped
if what it belongs to has ended. Live events may be lost, which a message_update's `index` shows.
"""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from turnstream.client.live import Listener, listen
from turnstream.client.requests import Requester, is_stub
from turnstream.protocol.commands import GetEvents
from turnstream.protocol.errors import CommandError
from turnstream.protocol.replies import EventPage
from turnstream.protocol.wire import JsonObject


async def follow(requester: Requester, session_id: str, after: int) -> AsyncGenerator[JsonObject, None]:
    """Every event past `after`, until the session is deleted."""
    earlier_error = requester.nc.last_error
    async with listen(requester, session_id, "*") as listener:
        head = await _head(requester, session_id, after)
        requester.check_permitted(requester.subjects.live(session_id), earlier_error)
        if after > head:
            raise CommandError("invalid_request", f"{after} is past the session's head, {head}. Use a seq up to it.")
        async with aclosing(in_order(requester, session_id, listener, after, head)) as events:
            async for event in events:
                yield event


async def in_order(
    requester: Requester, session_id: str, listener: Listener, after: int, head: int
) -> AsyncGenerator[JsonObject, None]:
    """Merge what the listener hears with the log, which is known to reach `head`."""
    position = _Position(after)
    while not position.deleted:
        # What was heard goes first: reading ahead in the log would end a message before its deltas.
        heard = listener.take()
        if heard is None and position.seq >= head:
            if not await listener.wait():
                head = await _head(requester, session_id, position.seq)
            continue
        needed = head if heard is None else _needed_before(heard)
        if position.seq < needed:
            async for event in requester.read_events(session_id, position.seq, needed):
                position.advance(event)
                yield event
        if heard is None:
            head = position.seq
        elif position.admits(heard):
            position.advance(heard)
            yield heard


def _needed_before(heard: JsonObject) -> int:
    """How far the log must have been read. A stub is left to the log as well."""
    needed: int = heard["after"] if "seq" not in heard else heard["seq"] if is_stub(heard) else heard["seq"] - 1
    return needed


async def _head(requester: Requester, session_id: str, after: int) -> int:
    return (await requester.send(GetEvents(after=after, limit=1), EventPage, session_id)).head


class _Position:
    """The last logged event passed on, and where each kind of streaming last ended."""

    def __init__(self, seq: int) -> None:
        self.seq = seq
        self.deleted = False
        self._message_ended = self._turn_ended = self._bash_ended = 0
        self._calls_ended: dict[str, int] = {}

    def advance(self, event: JsonObject) -> None:
        self.seq = event.get("seq", self.seq)
        match event["type"]:
            case "message_end":
                self._message_ended = self.seq
            case "tool_execution_end":
                self._calls_ended[event["toolCallId"]] = self.seq
            case "turn_end":
                self._turn_ended = self.seq
                self._calls_ended.clear()
            case "bash_finished":
                self._bash_ended = self.seq
            case "session_deleted":
                self.deleted = True

    def admits(self, event: JsonObject) -> bool:
        if self.deleted:
            return False
        if "seq" in event:
            return bool(event["seq"] == self.seq + 1) and not is_stub(event)
        match event["type"]:
            case "message_update":
                ended = self._message_ended
            case "tool_execution_update":
                ended = self._calls_ended.get(event["toolCallId"], self._turn_ended)
            case "bash_execution_update":
                ended = self._bash_ended
            case _:
                ended = 0
        return bool(ended <= event["after"] <= self.seq)
