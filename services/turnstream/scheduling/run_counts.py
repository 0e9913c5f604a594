"""How many runs of a tenant each worker has, which is what makes `maxRuns` hold across workers.

A tenant with that limit has one record, changed by compare-and-set. A worker always writes its whole count, and leaves
out the workers that are gone. So neither a repeated write nor a crash leaks a slot.
"""

from collections.abc import Container
from typing import NamedTuple

import msgspec

from turnstream.bus.retry import RetryDeadline
from turnstream.bus.streams import Streams
from turnstream.protocol.wire import encode
from turnstream.store.names import Names
from turnstream.store.tables.line import Freed, Line


class Counts(NamedTuple):
    own: int
    others: dict[str, int]


class RunCounts:
    def __init__(self, streams: Streams, names: Names, line: Line, process: str) -> None:
        self._streams, self._names, self._line, self._process = streams, names, line, process
        self._stream = names.stream("line")

    async def record(
        self, tenant_id: str, *, recorded: int, at_work: int, wanted: int, limit: int, gone: Container[str]
    ) -> Counts:
        """Count this process's runs that are at work, and as many more, up to `wanted`, as the limit has room for.

        `recorded` is its count so far. A rise always takes a write, since a leader that was replaced may answer a read.
        """
        subject, deadline = self._names.subject("line", "runs", tenant_id), RetryDeadline()
        while True:
            stored = await self._streams.last(self._stream, subject)
            before = msgspec.json.decode(stored.data, type=dict[str, int]) if stored else {}
            others = {one: count for one, count in before.items() if one != self._process and one not in gone}
            own = max(at_work, min(wanted, limit - sum(others.values())))
            after = others | ({self._process: own} if own else {})
            if after == before and own <= recorded:
                return Counts(own, others)
            if stored and not after:  # A removal does not tell whether it came too late, so the record is read again.
                await self._streams.remove(self._stream, stored.seq)
                self._line.announce(Freed(tenant_id))
            elif await self._streams.swap(subject, encode(after), stored.seq if stored else 0):
                if sum(after.values()) < sum(before.values()):
                    self._line.announce(Freed(tenant_id))
                return Counts(own, others)
            else:
                await deadline.pause("other workers keep changing the tenant's count of runs")
