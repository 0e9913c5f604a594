"""Each tenant's limits, and how it stands against them."""

import asyncio
import math
from contextlib import suppress

import msgspec
from cachetools import LRUCache
from msgspec.structs import replace

from turnstream.bus.streams import Streams
from turnstream.engine.fold.rules import month_of
from turnstream.engine.run.work import tenant_id
from turnstream.engine.state import State
from turnstream.protocol.errors import CommandError
from turnstream.protocol.messages import Usage
from turnstream.protocol.replies import TenantInfo
from turnstream.protocol.wire import Wire
from turnstream.store.names import Names
from turnstream.store.tables.catalog import Table, hashed
from turnstream.store.tables.file_bytes import FileBytes
from turnstream.store.tables.shared_reads import SharedReads
from turnstream.store.tables.spend import Spend
from turnstream.store.tables.tabs import Tab, Tabs

_REMEMBERED_REQUESTS = 16
_REMEMBERED_TENANTS = 10_000
_TAB_WAIT_S = 5


class Limits(Wire, frozen=True, kw_only=True):
    """`requests` are the digests of the latest `requestId`s, so that a late repeat cannot undo a newer change."""

    max_runs: int | None = None
    monthly_cost: float | None = None
    max_bytes: int | None = None
    requests: tuple[str, ...] = ()


NO_LIMITS = Limits()


class Tenants:
    """Nothing is cached, so a change holds at once in every process."""

    def __init__(self, streams: Streams, names: Names, spend: Spend, file_bytes: FileBytes, defaults: Limits) -> None:
        self._table = Table(streams, names, "registry", "tenant", Limits)
        self._spend, self._file_bytes, self._defaults = spend, file_bytes, defaults
        self.tabs: Tabs = {}
        self._standings = SharedReads[tuple[list[Tab], TenantInfo]]()
        self._had_cap: LRUCache[str, bool] = LRUCache(_REMEMBERED_TENANTS)
        """Only a hint. For these tenants the limits and the total are read at once, and not one after the other."""

    async def limits(self, of_id: str) -> Limits:
        """The limits in force for the tenant with this `tenant_id`."""
        own = entry.value if (entry := await self._table.get(of_id)) else NO_LIMITS
        return Limits(
            max_runs=own.max_runs or self._defaults.max_runs,
            monthly_cost=self._defaults.monthly_cost if own.monthly_cost is None else own.monthly_cost,
            max_bytes=self._defaults.max_bytes if own.max_bytes is None else own.max_bytes,
        )

    async def set_limits(self, tenant: str, request_id: str | None, **given: object) -> None:
        """A limit that is `UNSET` stays as it is."""
        changes = {name: value for name, value in given.items() if value is not msgspec.UNSET}
        key, request = tenant_id(tenant), (hashed(request_id),) if request_id else ()
        _, stored, revision = await self._table.get(key) or (key, NO_LIMITS, 0)
        while not (request and request[0] in stored.requests):
            changed = replace(stored, requests=(stored.requests + request)[-_REMEMBERED_REQUESTS:], **changes)
            _, stored, revision = await self._table.swap(key, changed, revision)
            if stored == changed:
                return

    async def info(self, tenant: str, month: str) -> TenantInfo:
        limits, usage = await asyncio.gather(self.limits(tenant_id(tenant)), self._spend.total(tenant, month))
        return _info(tenant, month, limits, usage)

    async def report(self, tenant: str, month: str) -> TenantInfo:
        """As `info`, with the bytes of its files, which a model call has no need of."""
        info, limits, size_bytes = await asyncio.gather(
            self.info(tenant, month), self.limits(tenant_id(tenant)), self._file_bytes.total(tenant)
        )
        return replace(info, max_bytes=limits.max_bytes, file_bytes=size_bytes)

    async def room_for_files(self, state: State) -> float:
        """How many bytes the session may add. Writes that are in progress elsewhere are not counted."""
        if not state.tenant or (limit := (await self.limits(tenant_id(state.tenant))).max_bytes) is None:
            return math.inf
        return limit - state.files.stored_bytes - await self._file_bytes.total(state.tenant, without=state.session_id)

    async def under_cap(self, state: State, now_ms: int) -> TenantInfo | None:
        """How the session's tenant stands, with the calls that have ended in this process. None if it has no cap."""
        if not (tenant := state.tenant):
            return None
        if not self._had_cap.get(tenant) and (await self.limits(tenant_id(tenant))).monthly_cost is None:
            return None
        await self._spend.count(state)
        month = month_of(now_ms)

        async def read() -> tuple[list[Tab], TenantInfo]:
            return list(self.tabs.get(tenant, ())), await self.info(tenant, month)

        while True:
            tabs, counted = await self._standings.get((tenant, month), read)
            self._had_cap[tenant] = counted.monthly_cost is not None
            if (cap := counted.monthly_cost) is None:
                return None
            cost = counted.cost + sum(tab.cost for tab in tabs)
            if not counted.cost < cap <= cost:
                return counted
            # The tabs decide it, but one that is being logged may be in the total already. So wait, and look again.
            unsure = [tab for tab in tabs if not tab.is_calling]
            if not (unsure and await _have_changed(unsure)):
                return replace(counted, cost=cost)


def _info(tenant: str, month: str, limits: Limits, usage: Usage) -> TenantInfo:
    return TenantInfo(
        tenant=tenant,
        month=month,
        cost=usage.cost or 0.0,
        usage=usage,
        max_runs=limits.max_runs,
        monthly_cost=limits.monthly_cost,
    )


def check_room(size_bytes: int, room_bytes: float) -> None:
    if size_bytes and size_bytes > room_bytes:
        raise CommandError(
            "too_large",
            "The tenant's files, with their earlier versions, would take more than its maxBytes. "
            "Delete sessions that have files, or raise that limit.",
        )


async def _have_changed(tabs: list[Tab]) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(_TAB_WAIT_S):
            for tab in tabs:
                await tab.changed.wait()
            return True
    return False
