"""The line in which tenants' work waits for a slot, in place of a work queue, which has only one order.

A *ticket* says "look at this session", as a work item does. A worker takes one by compare-and-set, and removes it when
the work is done. Each change is announced, so that every worker has a copy of the line to choose from. A copy that is
out of date costs only a failed write, and the sweep announces a ticket again for as long as its work is due.
"""

import asyncio
from collections.abc import Callable
from typing import cast

import msgspec
from msgspec import Struct
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from turnstream.bus.streams import PIPELINE, Streams
from turnstream.engine.state import Lane
from turnstream.protocol.wire import encode, split
from turnstream.store.names import Names


class Ticket(Struct, frozen=True, omit_defaults=True):
    """`holder` is the process that has taken it. One that was put back is not to be taken before `at_ms`."""

    tenant_id: str
    holder: str = ""
    at_ms: int = 0
    failures: int = 0


class StoredTicket(Struct, frozen=True, tag="ticket"):
    """A ticket as it is stored."""

    agent: str
    session_id: str
    lane: Lane
    ticket: Ticket
    revision: int = 0

    @property
    def key(self) -> str:
        return f"{self.agent}.{self.session_id}.{self.lane}"


class Removed(Struct, frozen=True, tag="removed"):
    key: str
    revision: int


class Freed(Struct, frozen=True, tag="freed"):
    """A tenant that has a limit on its runs has fewer at work."""

    tenant_id: str


class Recount(Struct, frozen=True, tag="recount"):
    """Every worker is to read this tenant's limit again, and to record how many of its runs it has."""

    tenant_id: str


News = StoredTicket | Removed | Freed | Recount
_decode_news = msgspec.json.Decoder(News).decode


class Line:
    def __init__(self, streams: Streams, names: Names) -> None:
        self._streams, self._bus, self._names = streams, streams.bus, names
        self._stream, self._prefix = names.stream("line"), names.subject("line", "ticket", "")

    async def add(self, entry: StoredTicket, *, unless_queued: bool) -> None:
        if not unless_queued:
            revision = await self._streams.publish(self._prefix + entry.key, encode(entry.ticket))
            self.announce(msgspec.structs.replace(entry, revision=revision))
        elif (stored := await self.change(entry, entry.ticket)) and stored.ticket != entry.ticket:
            self.announce(stored)

    async def change(self, entry: StoredTicket, ticket: Ticket) -> StoredTicket | None:
        """Replace the ticket, if it is still at that revision. Returns what is stored, either way."""
        revision = await self._streams.swap(self._prefix + entry.key, encode(ticket), entry.revision)
        stored = (
            msgspec.structs.replace(entry, ticket=ticket, revision=revision) if revision else await self._get(entry.key)
        )
        if stored and stored.ticket == ticket:
            self.announce(stored)
        return stored

    async def remove(self, entry: StoredTicket) -> None:
        """Remove this revision, and so no later one."""
        await self._streams.remove(self._stream, entry.revision)
        self.announce(Removed(entry.key, entry.revision))

    async def remove_agent(self, agent: str) -> None:
        await self._streams.purge(self._stream, f"{self._prefix}{agent}.>")

    async def keys(self) -> list[str]:
        subjects = await self._streams.subjects(self._stream, self._prefix + ">")
        return [subject.removeprefix(self._prefix) for subject in subjects]

    async def entries(self) -> list[StoredTicket]:
        """All of them, the oldest first."""
        keys, found = await self.keys(), list[StoredTicket]()
        for batch in split(keys, PIPELINE):
            found += filter(None, await asyncio.gather(*map(self._get, batch)))
        return sorted(found, key=lambda entry: entry.revision)

    def announce(self, news: News) -> None:
        self._bus.publish(self._names.line_news, encode(news))

    async def listen(self, hear: Callable[[News], None]) -> Subscription:
        async def on_message(message: Msg) -> None:
            hear(_decode_news(message.data))

        return await self._bus.subscribe(self._names.line_news, on_message)

    async def _get(self, key: str) -> StoredTicket | None:
        if not (stored := await self._streams.last(self._stream, self._prefix + key)):
            return None
        agent, session_id, lane = key.split(".")
        return StoredTicket(
            agent, session_id, cast(Lane, lane), msgspec.json.decode(stored.data, type=Ticket), stored.seq
        )
