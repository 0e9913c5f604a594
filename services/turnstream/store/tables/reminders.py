"""When to look at a session next. A reminder has no body, so one listing of subjects reads them all.

Like a work item, it only says "look": what is due is in the log, so a repeated or outdated reminder is harmless.
"""

from collections.abc import AsyncIterator
from typing import NamedTuple

from turnstream.bus.streams import Stored, Streams
from turnstream.store.names import Names


class Reminder(NamedTuple):
    at_ms: int
    session_id: str


class Listing(NamedTuple):
    soon: list[Reminder]
    """In order of time."""
    spare: list[tuple[Reminder, Reminder]]
    """Later reminders that are not needed, each with an earlier one of its session."""
    position: int
    """From where `added_after` finds all that this listing lacks."""


class Reminders:
    def __init__(self, streams: Streams, names: Names) -> None:
        self._streams, self._names = streams, names
        self._stream, self._all = names.stream("reminders"), names.subject("reminders", ">")

    async def put(self, reminder: Reminder) -> None:
        await self._streams.publish(self._subject(reminder), b"")

    async def listing(self, until_ms: int) -> Listing:
        position = await self._streams.last_seq(self._stream)
        earliest: dict[str, Reminder] = {}
        listing = Listing([], [], position)
        for reminder in map(_parse, sorted(await self._streams.subjects(self._stream, self._all))):
            first = earliest.setdefault(reminder.session_id, reminder)
            if reminder.at_ms <= until_ms:
                listing.soon.append(reminder)
            elif first is not reminder:
                listing.spare.append((reminder, first))
        return listing

    async def remove_spare(self, spare: Reminder, earlier: Reminder) -> None:
        """Remove a later reminder while an earlier one is still stored. That one's look will set the next."""
        if (stored := await self.get(spare)) and await self.get(earlier):
            await self.remove(stored)

    async def added_after(self, position: int) -> AsyncIterator[tuple[Reminder, int]]:
        async for stored in self._streams.scan(self._stream, ">", position + 1):
            yield _parse(stored.subject), stored.seq

    async def get(self, reminder: Reminder) -> Stored | None:
        return await self._streams.last(self._stream, self._subject(reminder))

    async def remove(self, stored: Stored) -> None:
        """If the same reminder was put again since `get`, that one stays."""
        await self._streams.remove(self._stream, stored.seq)

    def _subject(self, reminder: Reminder) -> str:
        # Padded, so that subjects sort by time.
        return self._names.subject("reminders", f"{reminder.at_ms:014}", reminder.session_id)


def _parse(subject: str) -> Reminder:
    _, _, at_ms, session_id = subject.split(".")
    return Reminder(int(at_ms), session_id)
