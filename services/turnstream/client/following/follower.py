"""A session's events in order, as JSON objects: the live subjects for speed, the log for whatever they miss.

Logged events come with no gap or repeat. A live event comes after the logged one that it names, and is dropped
if what it belongs to has ended. Live events may be lost, which a message_update's `index` shows.

A restore from a backup can take the log back, and new events then get seqs that were already passed on. A follower
notices because the log no longer holds its last event, and raises `LogWentBack`: it never joins two histories.
"""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from turnstream.client.following.live import Listener, listen
from turnstream.client.requests import Requester, is_stub
from turnstream.protocol.commands import GetEvents
from turnstream.protocol.errors import CommandError
from turnstream.protocol.replies import EventPage
from turnstream.protocol.wire import JsonObject


class LogWentBack(CommandError):
    def __init__(self, session_id: str, seq: int) -> None:
        super().__init__(
            "conflict",
            f"The log of {session_id} no longer holds the event {seq} that was read, as happens after a restore. "
            "Read the session again from its start.",
        )


async def follow(
    requester: Requester, session_id: str, after: int, *, waits: bool = True
) -> AsyncGenerator[JsonObject, None]:
    """Every event past `after`, until the session is deleted. Unless it `waits`, a long outage ends it too."""
    if waits:
        requester = requester.for_reader(f"The watcher of {session_id}")
    earlier_error = requester.nc.last_error
    async with listen(requester, session_id, "*") as listener:
        position = Position(after)
        head = await _checked_head(requester, session_id, position)
        requester.check_permitted(requester.subjects.live(session_id), earlier_error)
        if after > head:
            raise CommandError("invalid_request", f"{after} is past the session's head, {head}. Use a seq up to it.")
        async with aclosing(in_order(requester, session_id, listener, position, head)) as events:
            async for event in events:
                yield event


async def in_order(
    requester: Requester, session_id: str, listener: Listener, position: "Position", head: int
) -> AsyncGenerator[JsonObject, None]:
    """Merge what the listener hears with the log, which is known to reach `head`."""
    reconnects = requester.nc.stats["reconnects"]
    while not position.deleted:
        if reconnects != requester.nc.stats["reconnects"]:
            reconnects = requester.nc.stats["reconnects"]
            head = await _checked_head(requester, session_id, position)
        # What was heard goes first: reading ahead in the log would end a message before its deltas.
        heard = listener.take()
        if heard is None and position.seq >= head:
            if not await listener.wait() and await _head(requester, session_id, position.seq) != position.seq:
                head = await _checked_head(requester, session_id, position)
            continue
        if heard and position.doubts(heard):
            head = await _checked_head(requester, session_id, position)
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
    """The seq up to which the log must be read before this event is passed on. A stub is itself read from the log."""
    needed: int = heard["after"] if "seq" not in heard else heard["seq"] if is_stub(heard) else heard["seq"] - 1
    return needed


async def _head(requester: Requester, session_id: str, after: int) -> int:
    return (await requester.send(GetEvents(after=after, limit=1), EventPage, session_id)).head


async def _checked_head(requester: Requester, session_id: str, position: "Position") -> int:
    """The log's head. The same request reads the event at the position again, to see that it is still the same."""
    page = await requester.send(GetEvents(after=max(position.seq - 1, 0), limit=1), EventPage, session_id)
    found = page.events[0] if page.events else None
    if found and found["seq"] > position.seq:  # The position is the log's start, or the session was deleted.
        return page.head
    time = found.get("time") if found else None
    if position.time not in (None, time):
        raise LogWentBack(session_id, position.seq)
    position.time = time
    return page.head


class Position:
    """The seq and time of the last logged event passed on, and where each kind of streaming last ended."""

    def __init__(self, seq: int) -> None:
        self.seq = seq
        self.time: int | None = None
        self.deleted = False
        self._message_ended = self._turn_ended = self._bash_ended = 0
        self._calls_ended: dict[str, int] = {}

    def advance(self, event: JsonObject) -> None:
        if "seq" not in event:
            return
        self.seq, self.time = event["seq"], event.get("time")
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

    def doubts(self, heard: JsonObject) -> bool:
        """Whether this event may be of another history: it comes after a gap, or has a used seq and a later time."""
        if self.time is None or heard["type"] == "session_deleted":
            return False
        seq_is_used = "seq" in heard and heard["seq"] <= self.seq
        return _needed_before(heard) > self.seq or (seq_is_used and heard.get("time", 0) > self.time)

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
