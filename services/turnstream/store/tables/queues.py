"""The work queues. An item says only "look at this session", so a duplicate or a late one is harmless."""

from collections.abc import Awaitable, Callable
from typing import Literal, NamedTuple, cast

from turnstream.bus.core import NoAnswer
from turnstream.bus.streams import Streams
from turnstream.clock import Clock
from turnstream.engine.run import work
from turnstream.engine.state import Lane
from turnstream.store.names import Names
from turnstream.store.tables.line import Line, StoredTicket, Ticket
from turnstream.store.tables.reminders import Reminder, Reminders

QueueName = Literal["turns", "compaction", "fanout", "due"]

DEADLINES, EFFECTS = "deadlines", "effects"
"""The two consumers of the queue `due`, which the api service works on."""

AGENT_QUEUES: tuple[QueueName, ...] = ("turns", "compaction")
"""The queues in which each agent has a consumer of its own."""

_QUEUE_OF: dict[str, QueueName] = {"turn": "turns", "shell": "turns", "summary": "compaction"}


class Item(NamedTuple):
    session_id: str
    lane: Lane


class Queues:
    def __init__(self, streams: Streams, names: Names, reminders: Reminders, clock: Clock) -> None:
        self._streams, self._names, self._reminders, self._clock = streams, names, reminders, clock
        self.line = Line(streams, names)
        self.start_here: Callable[[StoredTicket], Awaitable[bool]] | None = None
        """Set by this process's turns service. It returns True if it has begun the work, which then needs no ticket."""

    async def add(self, session_id: str, due: work.Due, *, unless_queued: bool = False) -> None:
        if due.tenant_id:
            entry = StoredTicket(due.agent, session_id, cast(Lane, due.lane), Ticket(due.tenant_id))
            if unless_queued or not (self.start_here and await self.start_here(entry)):
                await self.line.add(entry, unless_queued=unless_queued)
        elif due.lane != "wait":
            await self._add(self._names.subject(_QUEUE_OF[due.lane], due.agent, session_id, due.lane), unless_queued)
        elif due.at_ms > self._clock():
            await self._reminders.put(Reminder(due.at_ms, session_id))
        else:
            consumer = EFFECTS if due.at_ms == work.AT_ONCE else DEADLINES
            await self._add(self._names.subject("due", consumer, session_id, "wait"), unless_queued)

    async def add_deadline(self, session_id: str, *, message_id: str) -> None:
        """Of several items with one id, the server keeps the first."""
        subject = self._names.subject("due", DEADLINES, session_id, "wait")
        try:
            self._streams.acknowledged(await self._streams.send(subject, b"", {"Nats-Msg-Id": message_id}))
        except NoAnswer:  # Some servers remember the id of a message that they refused, and store no other with it.
            await self._streams.publish(subject, b"")

    async def add_fanout(self, session_id: str, *, unless_queued: bool = False) -> None:
        await self._add(self._names.subject("fanout", "all", session_id, "feed"), unless_queued)

    async def remove_agent(self, agent: str) -> None:
        """Delete its consumers and items. No work is lost: the sweep adds an item again for whatever is still due."""
        await self.line.remove_agent(agent)
        for queue in AGENT_QUEUES:
            await self._streams.drop_consumer(self._names.stream(queue), agent)
            await self._streams.purge(self._names.stream(queue), self._names.subject(queue, agent, ">"))

    async def _add(self, subject: str, unless_queued: bool) -> None:
        await (self._streams.swap(subject, b"", 0) if unless_queued else self._streams.publish(subject, b""))
