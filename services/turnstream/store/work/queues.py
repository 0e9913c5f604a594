"""The work queues. An item says only "look at this session", so a duplicate or a late one is harmless."""

from typing import Literal, NamedTuple

from turnstream.engine import work
from turnstream.engine.state import Lane
from turnstream.store.jetstream.names import Names
from turnstream.store.jetstream.streams import Streams

QueueName = Literal["turns", "compaction", "fanout"]

AGENT_QUEUES: tuple[QueueName, ...] = ("turns", "compaction")
"""The queues in which each agent has a consumer of its own."""

_QUEUE_OF: dict[str, QueueName] = {"turn": "turns", "shell": "turns", "summary": "compaction"}


class Item(NamedTuple):
    session_id: str
    lane: Lane


class Queues:
    def __init__(self, streams: Streams, names: Names) -> None:
        self._streams, self._names = streams, names

    async def add(self, session_id: str, due: work.Due, *, unless_queued: bool = False) -> None:
        await self._add(self._names.subject(_QUEUE_OF[due.lane], due.agent, session_id, due.lane), unless_queued)

    async def add_fanout(self, session_id: str, *, unless_queued: bool = False) -> None:
        await self._add(self._names.subject("fanout", "all", session_id, "feed"), unless_queued)

    async def remove_agent(self, agent: str) -> None:
        """Delete its consumers and items. No work is lost: the sweep adds an item again for whatever is still due."""
        for queue in AGENT_QUEUES:
            await self._streams.drop_consumer(self._names.stream(queue), agent)
            await self._streams.purge(self._names.stream(queue), self._names.subject(queue, agent, ">"))

    async def _add(self, subject: str, unless_queued: bool) -> None:
        await (self._streams.swap(subject, b"", 0) if unless_queued else self._streams.publish(subject, b""))
