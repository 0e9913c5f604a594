"""What this process's model calls have cost, until their tenant's total has it.

A call's cost reaches the total only after its commit. By then the next call has left the queue, so a check of the total
alone would let a tenant with many runs in the queue go far past its cap.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager


class Tab:
    """The cost of one answer or one summary, which may take several calls and is logged after the last."""

    def __init__(self, tabs: "Tabs", tenant: str | None) -> None:
        self._tabs, self._tenant = tabs, tenant
        self.cost = 0.0
        self._closed = False
        self.is_calling = False  # While a call is under way, this cost is certainly not in the total.
        self.changed = asyncio.Event()  # Set while it is calling, and once it is closed.

    @contextmanager
    def calling(self) -> Iterator[None]:
        self.is_calling = True
        self.changed.set()
        try:
            yield
        finally:
            self.is_calling = False
            self.changed.clear()

    def add(self, cost: float) -> None:
        if self._tenant and cost and not self._closed:  # A provider may outlast its cancellation.
            self.cost += cost
            self._tabs.setdefault(self._tenant, set()).add(self)

    def close(self) -> None:
        """Say that the total has the cost, or never will."""
        if self._tenant and self.cost:
            self._tabs[self._tenant].remove(self)
            if not self._tabs[self._tenant]:
                del self._tabs[self._tenant]
        self._closed = True
        self.changed.set()


Tabs = dict[str, set[Tab]]
"""The open tabs of each tenant."""
