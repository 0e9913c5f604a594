"""Whose turn it is: the tenant that has the fewest of this process's slots, and of those the longest waiting."""

import math
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

from turnstream.store.tables.line import StoredTicket


@dataclass(eq=False)
class Share:
    """One tenant's work in this process. A `picked` ticket has a slot, and waits for the check of `maxRuns`."""

    tenant_id: str
    waiting: OrderedDict[str, StoredTicket] = field(default_factory=OrderedDict)
    picked: list[StoredTicket] = field(default_factory=list)
    slots: int = 0
    room: float = 1  # How many slots it may have here, as far as is known. The first check tells.
    recorded: int = 0  # This process's part of the tenant's count of runs.
    other_workers: frozenset[str] = frozenset()  # Those that have the rest of that count.
    checked_at: float = -math.inf  # When `room` and `recorded` were read, unless news has outdated them.
    needs_check: bool = False
    checking: bool = False

    @property
    def is_held_back(self) -> bool:
        return bool(self.waiting) and self.slots >= self.room


class Shares:
    """The shares, filed by their number of slots, so that choosing takes no longer among 10,000 than among ten."""

    def __init__(self) -> None:
        self._by_tenant: dict[str, Share] = {}
        self._by_slots: dict[int, OrderedDict[Share, None]] = {}
        self._filed_under: dict[Share, int] = {}

    def __iter__(self) -> Iterator[Share]:
        return iter(list(self._by_tenant.values()))

    def find(self, tenant_id: str) -> Share | None:
        return self._by_tenant.get(tenant_id)

    def of(self, tenant_id: str) -> Share:
        return self.find(tenant_id) or self._by_tenant.setdefault(tenant_id, Share(tenant_id))

    def next_in_turn(self) -> Share | None:
        return next(iter(self._by_slots[min(self._by_slots)])) if self._by_slots else None

    def changed(self, share: Share) -> None:
        """To be called after each change of a share."""
        before = self._filed_under.pop(share, None)
        after = share.slots if share.waiting and not share.is_held_back else None
        if before is not None and before != after:
            del self._by_slots[before][share]
            if not self._by_slots[before]:
                del self._by_slots[before]
        if after is not None:
            self._by_slots.setdefault(after, OrderedDict())[share] = None
            self._filed_under[share] = after
        if not (share.waiting or share.slots or share.recorded or share.needs_check or share.checking):
            self._by_tenant.pop(share.tenant_id, None)
