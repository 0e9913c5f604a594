"""Gives this process's slots to the tenants that wait in the line, each its fair share and no more than its limit.

While the line is empty, it only lists it once a minute. As with a work item, a ticket only decides who looks at a
session: the claim in the log decides whose writes count.

Work that this process has itself made due, and that need not wait, starts with no ticket. One is written only if the
work lasts. If the process dies before that, the log shows what is due, and the sweep writes the ticket.
"""

import asyncio
import logging
import math
from collections.abc import Coroutine, Mapping
from contextlib import suppress
from contextvars import copy_context
from itertools import count
from time import monotonic
from typing import Any

from msgspec.structs import replace

from turnstream.chores import start_chore
from turnstream.protocol.errors import CommandError
from turnstream.scheduling.claims import Claims
from turnstream.scheduling.consumer import LEASE_S, RENEW_S, Handler, pause_after
from turnstream.scheduling.late_ticket import LateTicket
from turnstream.scheduling.run_counts import RunCounts
from turnstream.scheduling.shares import Share, Shares
from turnstream.scheduling.slots import Slots
from turnstream.store import Store
from turnstream.store.tables.line import Freed, News, Recount, Removed, StoredTicket, Ticket
from turnstream.store.tables.queues import Item

logger = logging.getLogger(__name__)

RECOUNT_TICKS, RELOAD_S = 10, 60.0
"""How often the run counts and the copy of the line are read afresh, in case an announcement was lost."""
TICKET_AFTER_S = 0.5
"""Work that started with no ticket gets one after this long, which is before the sweep would add one for others."""
START_HERE_UP_TO = 64
"""A process with more work than this offers the rest to all workers, so that the load spreads."""
KEEP_COUNT_S = 0.25
"""How long a run that has ended stays in its tenant's count, so that the next can take its place with no write."""
_HAND_BACK_S = 2.0


class FairTurns:
    def __init__(
        self, store: Store, claims: Claims, shares: Shares, handlers: Mapping[str, Handler], slots: Slots
    ) -> None:
        """`handlers` are by agent."""
        self._store, self._line, self._handlers, self._slots = store, store.queues.line, handlers, slots
        self._claims, self._process = claims, claims.process
        self._counts, self._shares = RunCounts(store.streams, store.names, self._line, self._process), shares
        self._entries: dict[str, StoredTicket] = {}
        self._in_hand: set[str] = set()
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._silent_since: dict[str, float] = {}
        self._gone: set[str] = set()
        self._works: set[asyncio.Task[None]] = set()
        self._checks: set[asyncio.Task[None]] = set()
        self._offers: dict[str, asyncio.Future[bool]] = {}  # Work with no ticket that waits for the check of `maxRuns`.
        self._look_again: dict[str, bool] = {}  # For each handler at work: whether more has become due since it began.
        self._count_timers: dict[str, asyncio.TimerHandle] = {}
        self._context = copy_context()
        self._taking = False

    async def start(self) -> None:
        self._subscription = await self._line.listen(self._hear)
        await self._reload()
        self._taking, self._slots.on_free = True, self._fill
        self._store.queues.start_here = self._start_here
        self._ticker = start_chore(self._keep_up)
        self._fill()

    async def stop(self, drain_s: float) -> None:
        """Take no more. What has not finished in time is cancelled, and goes back to the line."""
        self._taking = False
        self._ticker.cancel()
        await self._store.bus.unsubscribe(self._subscription)
        try:
            if self._works:
                await asyncio.wait(self._works, timeout=drain_s)
        finally:
            await asyncio.wait([self._ticker, *(task for task in self._works if task.cancel())])
            for tenant_id in list(self._count_timers):
                self._correct_count(tenant_id)
            if self._checks:  # They give back the tenants' counts, which others would find out only later.
                await asyncio.wait(self._checks, timeout=_HAND_BACK_S)
            for check in self._checks:
                check.cancel()
            for timer in self._timers.values():
                timer.cancel()
            for key in list(self._offers):
                self._answer_offer(key, started=False)

    # The copy of the line.

    def _hear(self, news: News) -> None:
        match news:
            case StoredTicket() | Removed():
                self._learn(news)
            case Freed() if (share := self._shares.find(news.tenant_id)) and share.is_held_back:
                self._check_soon(share)
            case Recount():
                self._check_soon(self._shares.of(news.tenant_id))
        self._fill()

    def _learn(self, news: StoredTicket | Removed) -> None:
        known = self._entries.get(news.key)
        if isinstance(news, Removed):
            if known and known.revision <= news.revision:
                self._set(news.key, None)
        elif news.agent in self._handlers and not (known and known.revision >= news.revision):
            self._set(news.key, news)

    def _correct(self, key: str, believed: StoredTicket | None, stored: StoredTicket | None) -> None:
        """Take in what was read. It may have a lower revision, after a restore, but news since then outranks it."""
        if self._entries.get(key) is believed:
            self._set(key, stored)
        elif stored:
            self._learn(stored)

    def _set(self, key: str, entry: StoredTicket | None) -> None:
        if not (either := entry or self._entries.get(key)):
            return
        if timer := self._timers.pop(key, None):
            timer.cancel()
        share = self._shares.of(either.ticket.tenant_id)
        if not entry:
            del self._entries[key]
        else:
            self._entries[key] = entry
        if not entry or key in self._in_hand or entry.ticket.holder not in ("", self._process, *self._gone):
            share.waiting.pop(key, None)
        elif (early_ms := entry.ticket.at_ms - self._store.clock()) > 0:
            share.waiting.pop(key, None)
            self._timers[key] = asyncio.get_running_loop().call_later(early_ms / 1000, self._on_time, key)
        else:
            share.waiting[key] = entry
            if entry.ticket.holder or entry.ticket.at_ms:  # What has begun goes before the tenant's other work.
                share.waiting.move_to_end(key, last=False)
        self._shares.changed(share)

    def _on_time(self, key: str) -> None:
        self._set(key, self._entries[key])
        self._fill()

    async def _reload(self) -> None:
        epoch, believed = self._store.bus.continuity.epoch, self._entries.copy()
        stored = {entry.key: entry for entry in await self._line.entries() if entry.agent in self._handlers}
        for key in stored | believed:
            self._correct(key, believed.get(key), stored.get(key))
        self._epoch, self._loaded_at = epoch, monotonic()

    # From a free slot to work.

    def _fill(self) -> None:
        while self._taking and (share := self._shares.next_in_turn()) and self._slots.take_for_tenant(share.slots):
            self._pick(share, share.waiting.popitem(last=False)[1])

    async def _start_here(self, entry: StoredTicket) -> bool:
        """Begin work that has no ticket, unless it would pass any that waits. False if it needs a ticket."""
        key, tenant_id = entry.key, entry.ticket.tenant_id
        known = self._shares.find(tenant_id) or Share(tenant_id)
        if not self._taking or entry.agent not in self._handlers or known.waiting or self._shares.next_in_turn():
            return False
        if key in self._look_again:
            self._look_again[key] = True
            return True
        if key in self._in_hand or key in self._entries or len(self._in_hand) >= START_HERE_UP_TO:
            return False
        if known.slots >= known.room or not self._slots.take_for_tenant(known.slots):
            return False
        started: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._offers[key] = started
        self._pick(self._shares.of(tenant_id), entry)
        return await started

    def _answer_offer(self, key: str, *, started: bool) -> None:
        if (offer := self._offers.pop(key, None)) and not offer.done():
            offer.set_result(started)

    def _pick(self, share: Share, entry: StoredTicket) -> None:
        self._in_hand.add(entry.key)
        share.picked.append(entry)
        share.slots += 1
        self._check_soon(share, afresh=False)

    def _check_soon(self, share: Share, *, afresh: bool = True) -> None:
        share.needs_check = True
        if afresh:
            share.checked_at = -math.inf
        if not share.checking:
            share.checking = True
            self._start(self._check(share), self._checks)
        self._shares.changed(share)

    async def _check(self, share: Share) -> None:
        """Start the picked tickets that the tenant's limit has room for. Those picked together share one check."""
        while share.needs_check:
            picked, share.picked, share.needs_check = share.picked, [], False
            try:
                allowed = await self._make_room(share, len(picked)) if self._taking or share.recorded else 0
            except Exception as error:
                logger.warning("A tenant's work waits: %s", error, exc_info=not isinstance(error, CommandError))
                allowed, share.room = 0, 0
                await asyncio.sleep(RENEW_S)
                share.needs_check = self._taking
            allowed = allowed if self._taking else 0
            for entry in picked[:allowed]:
                self._start(self._work(share, entry), self._works)
            for entry in reversed(picked[allowed:]):
                self._let_go(share, entry.key, first=True)
            self._shares.changed(share)
            self._fill()
        share.checking = False
        self._shares.changed(share)

    async def _make_room(self, share: Share, more: int) -> int:
        at_work = share.slots - more
        # No worker is taken for gone in so short a time, so what this one recorded is still its own.
        is_recent = monotonic() - share.checked_at < RENEW_S
        if is_recent and (share.room == math.inf or share.slots <= min(share.room, share.recorded)):
            return more
        share.checked_at = monotonic()
        limit = (await self._store.tenants.limits(share.tenant_id)).max_runs
        if limit is None:
            if share.recorded:
                await self._counts.record(share.tenant_id, recorded=0, at_work=0, wanted=0, limit=0, gone=self._gone)
            share.room, share.recorded, share.other_workers = math.inf, 0, frozenset()
            return more
        recorded = share.recorded if share.room else 0  # After a failed check it is not known.
        share.recorded = max(share.recorded, at_work + more)  # A write that fails may still have landed.
        share.recorded, others = await self._counts.record(
            share.tenant_id, recorded=recorded, at_work=at_work, wanted=at_work + more, limit=limit, gone=self._gone
        )
        share.room, share.other_workers = limit - sum(others.values()), frozenset(others)
        return share.recorded - at_work

    async def _work(self, share: Share, entry: StoredTicket) -> None:
        try:
            ticket = Ticket(share.tenant_id, self._process, failures=entry.ticket.failures)
            if entry.revision:
                taken = await self._line.change(entry, ticket)
                self._correct(entry.key, entry, taken)
            else:
                taken = replace(entry, ticket=ticket)
                self._answer_offer(entry.key, started=True)
            if taken and taken.ticket == ticket:
                await self._handle(taken)
        except CommandError as error:  # The ticket is taken again. If there is none, the sweep adds one.
            logger.warning("Work failed: %s", error, extra={"session_id": entry.session_id})
            await asyncio.sleep(RENEW_S)
        finally:
            self._let_go(share, entry.key)
            if share.recorded and share.waiting and not share.picked:
                self._check_soon(share)  # Another worker may have a slot for what waits.
            elif share.recorded and share.tenant_id not in self._count_timers:
                later = asyncio.get_running_loop().call_later
                self._count_timers[share.tenant_id] = later(KEEP_COUNT_S, self._correct_count, share.tenant_id)

    def _correct_count(self, tenant_id: str) -> None:
        self._count_timers.pop(tenant_id).cancel()
        if (share := self._shares.find(tenant_id)) and share.recorded > share.slots - len(share.picked):
            self._check_soon(share)

    async def _handle(self, entry: StoredTicket) -> None:
        failures, late = 0, LateTicket(self._line, entry, TICKET_AFTER_S)
        try:
            again_s = await self._look(entry)
        except asyncio.CancelledError:
            with suppress(CommandError, TimeoutError):
                async with asyncio.timeout(_HAND_BACK_S):
                    await self._put_back(await late.as_stored(), 0, failures)
            raise
        except Exception as error:
            failures = entry.ticket.failures + 1
            again_s = pause_after(error, entry.session_id, failures)
        entry = await late.as_stored()
        if again_s is not None:
            await self._put_back(entry, again_s, failures)
        elif entry.revision:
            await self._line.remove(entry)
            self._learn(Removed(entry.key, entry.revision))

    async def _look(self, entry: StoredTicket) -> float | None:
        try:
            while True:
                self._look_again[entry.key] = False
                again_s = await self._handlers[entry.agent](Item(entry.session_id, entry.lane))
                if not self._look_again[entry.key]:
                    return again_s
        finally:
            del self._look_again[entry.key]

    async def _put_back(self, entry: StoredTicket, after_s: float, failures: int) -> None:
        at_ms = self._store.clock() + math.ceil(after_s * 1000)
        if stored := await self._line.change(entry, replace(entry.ticket, holder="", at_ms=at_ms, failures=failures)):
            self._learn(stored)

    def _let_go(self, share: Share, key: str, *, first: bool = False) -> None:
        self._in_hand.remove(key)
        self._answer_offer(key, started=False)
        self._set(key, self._entries.get(key))
        if first and key in share.waiting:
            share.waiting.move_to_end(key, last=False)
        share.slots -= 1
        self._shares.changed(share)
        self._slots.give_back_for_tenant()

    # Making up for what other workers leave undone.

    async def _keep_up(self) -> None:
        for tick in count(1):
            await asyncio.sleep(RENEW_S)
            with suppress(CommandError):
                if self._epoch != self._store.bus.continuity.epoch or monotonic() - self._loaded_at > RELOAD_S:
                    await self._reload()
            await self._look_for_the_gone()
            for share in self._shares if not tick % RECOUNT_TICKS else ():
                if share.is_held_back and share.other_workers:
                    self._line.announce(Recount(share.tenant_id))
                elif share.is_held_back:
                    self._check_soon(share)
            self._fill()

    async def _look_for_the_gone(self) -> None:
        """A worker that has not answered for the length of a lease loses its tickets, and its counts of runs."""
        holders = {entry.ticket.holder for entry in self._entries.values()}
        holders = holders.union(*(share.other_workers for share in self._shares)) - {"", self._process}
        asked_at, asked = monotonic(), sorted(holders)
        answers = await asyncio.gather(*map(self._claims.is_alive, asked))
        self._silent_since = {
            holder: self._silent_since.get(holder, asked_at)
            for holder, alive in zip(asked, answers, strict=True)
            if not alive
        }
        gone = {holder for holder, since in self._silent_since.items() if monotonic() - since >= LEASE_S - RENEW_S}
        changed, self._gone = gone ^ self._gone, gone
        for entry in [entry for entry in self._entries.values() if entry.ticket.holder in changed]:
            self._set(entry.key, entry)
        for share in self._shares if gone else ():
            if share.other_workers & gone:
                self._check_soon(share)

    def _start(self, job: Coroutine[Any, Any, None], tasks: set["asyncio.Task[None]"]) -> None:
        """The task gets the service's context, and not that of the command which happened to make the work due."""
        tasks.add(task := asyncio.create_task(job, context=self._context.copy()))
        task.add_done_callback(tasks.discard)
