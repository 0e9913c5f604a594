"""What each tenant has spent in each month, counted from its sessions' logs.

A log says what its session has spent so far, and an entry here says how much of that is in the tenant's total. So any
process may count any session at any time, and nothing counts twice. The entries outlast their sessions,
until their months are settled.

No write can change a total and those entries together. So the total itself says how much it has of the sessions that
it took in last, and whoever drops a session from those first writes its entry.
"""

import asyncio
from dataclasses import dataclass, field
from itertools import islice
from weakref import WeakValueDictionary

import msgspec
from cachetools import LRUCache

from turnstream.bus.retry import RetryDeadline
from turnstream.bus.streams import PIPELINE, Streams
from turnstream.engine.run.work import tenant_id
from turnstream.engine.state import NO_USAGE, State
from turnstream.protocol.messages import Usage
from turnstream.protocol.wire import split
from turnstream.store.names import Names
from turnstream.store.tables.catalog import Table, Versioned

_REMEMBERED = 20_000
_REMEMBERED_TOTALS = 256
RECENT_SESSIONS = 64
"""How many sessions a total goes on naming. Counting one of those again takes one write, and no entry."""
_OPEN_MONTHS = 2
"""A session is counted within seconds of spending, so only its last months can have anything uncounted."""


class _Total(msgspec.Struct, frozen=True):
    usage: Usage
    latest: dict[str, Usage] = {}

    def names_with_less(self, spent: dict[str, Usage]) -> bool:
        return all(each in self.latest and _size(self.latest[each]) < _size(usage) for each, usage in spent.items())


@dataclass
class _Batch:
    """A busy tenant's sessions share one write of its total."""

    waiting: dict[str, Usage] = field(default_factory=dict)
    writing: asyncio.Lock = field(default_factory=asyncio.Lock)


class Spend:
    def __init__(self, streams: Streams, names: Names) -> None:
        self._streams, self._names = streams, names
        self._totals = Table(streams, names, "catalog", "spend", _Total)
        self._settled = Table(streams, names, "catalog", "settled", _Total)
        """A copy of each total that its entries no longer add up to. A backup has these, and not the totals."""
        self._batches: WeakValueDictionary[str, _Batch] = WeakValueDictionary()
        self._counted: LRUCache[tuple[int, str], dict[str, Usage]] = LRUCache(_REMEMBERED)
        self._last_seen: LRUCache[tuple[int, str], Versioned[_Total]] = LRUCache(_REMEMBERED_TOTALS)

    async def total(self, tenant: str, month: str) -> Usage:
        return (await self._read(_account(tenant, month))).value.usage

    def is_counted(self, state: State) -> bool:
        """Whether this process knows that there is nothing to count."""
        return not state.spent or self._counted.get(self._memory_key(state)) == state.spent

    async def count(self, state: State, *, every_month: bool = False) -> None:
        """Return when all that the state has spent is in its tenant's total."""
        if not state.tenant or (self.is_counted(state) and not (every_month or state.deleted)):
            return
        key, months = self._memory_key(state), sorted(state.spent)
        for month in months if every_month or state.deleted else months[-_OPEN_MONTHS:]:
            account, spent = _account(state.tenant, month), state.spent[month]
            await self._count(account, state.session_id, spent)
            if state.deleted:  # If the total is ever lost, there will be no log to count again.
                await self._write_entries(self._entries(account), {state.session_id: spent})
        self._counted[key] = state.spent

    async def entries_of(self, session_id: str) -> dict[str, Versioned[Usage]]:
        """By account, which is a tenant's month."""
        pattern = self._names.subject("catalog", "counted", "*", session_id)
        accounts = [one.split(".")[3] for one in await self._streams.subjects(self._names.stream("catalog"), pattern)]
        return {account: entry for account in accounts if (entry := await self._entries(account).get(session_id))}

    async def forget(self, account: str, entry: Versioned[Usage]) -> None:
        """Remove a deleted session's entry for a settled month. From then on, only the total has what it spent."""
        total = await self._read(account)
        while not total.revision or entry.key in total.value.latest:
            others = {each: usage for each, usage in total.value.latest.items() if each != entry.key}
            total = await self._totals.swap(account, _Total(total.value.usage, others), total.revision)
        await self._settled.keep(account, total.value)
        await self._entries(account).remove(entry)

    def _memory_key(self, state: State) -> tuple[int, str]:
        return self._streams.bus.continuity.epoch, state.session_id

    async def _count(self, account: str, session_id: str, spent: Usage) -> None:
        batch = self._batches.setdefault(account, _Batch())
        waiting = batch.waiting
        waiting[session_id] = max(spent, waiting.get(session_id, spent), key=_size)
        async with batch.writing:
            if session_id in waiting:
                taken = dict(islice(waiting.items(), PIPELINE)) | {session_id: waiting[session_id]}
                await self._add(account, taken)
                for each in [each for each in taken if waiting[each] is taken[each]]:
                    del waiting[each]

    async def _add(self, account: str, spent: dict[str, Usage]) -> None:
        key, deadline = (self._streams.bus.continuity.epoch, account), RetryDeadline()
        # If the total is as this process last saw it, and names these sessions, the write needs no read before it.
        last = self._last_seen.pop(key, None)
        stored = await self._raise(last, spent) if last and last.value.names_with_less(spent) else None
        while not stored:
            if not (stored := await self._raise(await self._read(account), spent)):
                await deadline.pause("other processes keep changing the tenant's total")
        if stored.revision:
            self._last_seen[key] = stored

    async def _raise(self, before: Versioned[_Total], spent: dict[str, Usage]) -> Versioned[_Total] | None:
        """Returns the total that has this spend, or None if `before` was out of date."""
        account, total, revision = before
        entries, unnamed = self._entries(account), [each for each in spent if each not in total.latest]
        found = await asyncio.gather(*map(entries.get, unnamed))
        read = [entry or Versioned(each, NO_USAGE, 0) for each, entry in zip(unnamed, found, strict=True)]
        counted = total.latest | {entry.key: entry.value for entry in read}
        if not (more := {each: usage for each, usage in spent.items() if _size(usage) > _size(counted[each])}):
            return before
        earlier = [(each, usage) for each, usage in total.latest.items() if each not in more]
        dropped = max(0, len(earlier) + len(more) - RECENT_SESSIONS)
        if unnamed or dropped:
            # A leader that has been replaced may answer with an old entry, and a call would then count twice.
            _, *confirmed = await asyncio.gather(
                self._write_entries(entries, dict(earlier[:dropped])),
                *(entries.confirm(entry) for entry in read if entry.key in more),
            )
            if not all(confirmed):
                return None
        usage = sum((more[each] - counted[each] for each in more), total.usage)
        return await self._totals.try_swap(account, _Total(usage, dict(earlier[dropped:]) | more), revision)

    async def _read(self, account: str) -> Versioned[_Total]:
        """A total that is missing, as after a restore, is the sum of the entries. Counting each log adds the rest."""
        if total := await self._totals.get(account):
            return total
        if settled := await self._settled.get(account):
            return Versioned(account, settled.value, 0)
        entries, usage = self._entries(account), NO_USAGE
        session_ids = await entries.keys()
        for batch in split(session_ids, PIPELINE):
            found = await asyncio.gather(*map(entries.get, batch))
            usage = sum((entry.value for entry in found if entry), usage)
        return Versioned(account, _Total(usage), 0)

    def _entries(self, account: str) -> Table[Usage]:
        return Table(self._streams, self._names, "catalog", f"counted.{account}", Usage)

    @staticmethod
    async def _write_entries(entries: Table[Usage], spent: dict[str, Usage]) -> None:
        async def raise_to(session_id: str, usage: Usage) -> None:
            entry = await entries.get(session_id)
            while not entry or _size(entry.value) < _size(usage):
                entry = await entries.swap(session_id, usage, entry.revision if entry else 0)

        await asyncio.gather(*map(raise_to, spent, spent.values()))


def _account(tenant: str, month: str) -> str:
    return f"{tenant_id(tenant)}_{month}"


def _size(usage: Usage) -> tuple[int, float]:
    """A measure that grows with each model call, and so tells which of two readings of a session is the later."""
    return usage.total_tokens + usage.input + usage.output + usage.cache_read + usage.cache_write, usage.cost or 0.0
