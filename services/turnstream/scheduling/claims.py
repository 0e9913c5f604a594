"""Holding a lane of a session.

Two things keep workers apart. A *claim*, written in the log, decides whose writes count. A *lease* on the queue's item
only decides when another worker looks.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AsyncExitStack, suppress
from time import monotonic
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import msgspec
from nats.aio.msg import Msg

from turnstream.bus.core import Bus, NoAnswer
from turnstream.bus.retry import RetryDeadline
from turnstream.engine import loop, notes
from turnstream.engine.notes import ReleaseReason
from turnstream.engine.redaction.decisions import Caution
from turnstream.engine.run import work
from turnstream.engine.state import Lane, State
from turnstream.engine.step import Step
from turnstream.protocol.errors import CommandError
from turnstream.protocol.events import TurnStart
from turnstream.protocol.replies import PartialAnswer
from turnstream.protocol.wire import encode
from turnstream.scheduling.consumer import LEASE_S
from turnstream.scheduling.stand_in import stand_in
from turnstream.scheduling.suspects import Suspects
from turnstream.store.log.logs import Logs
from turnstream.store.log.session_log import SessionLog
from turnstream.store.names import Names, nonce
from turnstream.store.tables.queues import Item

T = TypeVar("T")

PING_S = 1.0
RECONNECT_GRACE_S = 5.0
"""After losing its own connection, a process cannot tell a dead holder from one that is still reconnecting."""
HOLDER_RETRY_FOR_S = 120.0
"""A worker has results that it would lose, so it waits out a much longer outage than a request does."""
CANCEL_S = 2.0
FRESH_FOR_S = PING_S
"""How long after a write its claim counts as confirmed. No shorter freeze can cost a worker its claim."""


class LaneClaim:
    """One worker's hold on one lane. Its first commit makes the claim, and every later one checks it."""

    def __init__(self, log: SessionLog, lane: Lane, agent: str, holder: str) -> None:
        self.log, self.lane, self.agent, self.holder = log, lane, agent, holder
        self.partial: Callable[[], PartialAnswer | None] = lambda: None
        self.cautions: list[Caution] = []
        """What has been redacted since the work in hand began."""
        self._claimed = False
        self._resets = log.resets
        self._wrote_at = -math.inf
        self._confirming = asyncio.Lock()

    @property
    def held(self) -> bool:
        return self.log.state.claims.get(self.lane) == self.holder

    @property
    def is_fresh(self) -> bool:
        """Whether the store has accepted a write under this claim that was begun just now."""
        return self.held and monotonic() - self._wrote_at <= FRESH_FOR_S

    async def commit(self, decide: Callable[[Step], T]) -> T:
        heeded: list[Caution] = []

        def fenced(step: Step) -> tuple[T, Step]:
            if not self._claimed:
                work.claim(step, self.lane, self.agent, self.holder)
            self._check(step.state)
            result, heeded[:] = decide(step), self.cautions
            for caution in heeded:
                caution.heed(step)
            return result, step

        began_at, due = monotonic(), work.Due(self.lane, self.agent)
        result, step = await self.log.commit(fenced, holding=due, retry_for_s=HOLDER_RETRY_FOR_S)
        self._claimed = True
        if heeded and any(isinstance(record, TurnStart) for record in step.records):  # That turn has the new log.
            self.cautions = self.cautions[len(heeded) :]
        if step.records:
            self._wrote_at = max(self._wrote_at, began_at)
        return result

    async def commit_shielded(self, decide: Callable[[Step], T]) -> T:
        """As `commit`, but it finishes even if the caller is cancelled, so that no commit is left unannounced."""
        task = asyncio.create_task(self.commit(decide))
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        return await asyncio.shield(task)

    async def confirm(self) -> None:
        """Before an outside effect: return only when the claim `is_fresh`. Just after a commit, that costs nothing.

        It takes a write, since a read may be answered by a leader that has been replaced and has not seen a takeover.
        """
        if self.is_fresh:
            return
        async with self._confirming:
            deadline = RetryDeadline(HOLDER_RETRY_FOR_S)
            while not self.is_fresh:
                await self.commit_shielded(lambda step: step.note(notes.Confirmed()))
                if not self.is_fresh:
                    await deadline.pause(f"no write was acknowledged within {FRESH_FOR_S:g} s")

    async def until(self, done: Callable[[], object]) -> bool:
        """Wait for the condition, checking it each time the log changes or is notified. False if told to stop first."""
        while True:
            self._check(self.log.state)
            if done():
                return True
            if work.stopping(self.log.state, self.lane):
                return False
            try:
                await self.log.wait_for_change()
            except CommandError as error:
                if error.code != "unavailable":
                    raise

    async def unless_stopped(self, job: Coroutine[Any, Any, T]) -> T | None:
        task = asyncio.create_task(job)
        try:
            self._check(self.log.state)
            if not (self.log.may_be_behind or work.stopping(self.log.state, self.lane)):
                await asyncio.sleep(0)  # Most jobs end at once, and then there is no need to watch the log.
            if not task.done():
                task.add_done_callback(self.log.notify)
            return task.result() if await self.until(task.done) else None
        finally:
            await cancel([task])

    def _check(self, state: State) -> None:
        """Raise if the claim is lost. A restored log may still show it, but lacks the worker's later commits."""
        if self._resets != self.log.resets:
            raise work.Superseded
        work.check_claim(state, self.lane, self.holder)

    async def release(self, reason: ReleaseReason) -> None:
        if self.held:
            with suppress(CommandError, work.Superseded, TimeoutError):
                async with asyncio.timeout(LEASE_S):
                    await self.commit(lambda step: work.release(step, self.lane, reason))


async def cancel(tasks: "list[asyncio.Task[Any]]") -> None:
    """Cancel tasks, and wait a little for them. One that ignores it is left behind, and can write nothing."""
    if running := [task for task in tasks if task.cancel()]:
        await asyncio.wait(running, timeout=CANCEL_S)


class Claims:
    """The claims that this process holds, and its checks on those of other processes."""

    def __init__(self, bus: Bus, names: Names, logs: Logs) -> None:
        self._bus, self._names, self._logs = bus, names, logs
        self._worker_id = nonce()
        self.process = f"{self._worker_id}.0"
        """A holder that is alive for as long as this process is."""
        self._count = 0
        self._claims: dict[str, LaneClaim] = {}
        self._one_at_a_time: WeakValueDictionary[Item, asyncio.Lock] = WeakValueDictionary()
        self._stand_in = AsyncExitStack()
        self._suspects = Suspects()

    def __len__(self) -> int:
        return len(self._claims)

    async def open(self) -> None:
        self._subscription = await self._bus.subscribe(self._names.worker(self._worker_id), self._on_ping)

    async def close(self) -> None:
        self._suspects.close()
        await self._stand_in.aclose()
        await self._bus.unsubscribe(self._subscription)

    async def work_on(self, item: Item, agent: str, perform: Callable[[LaneClaim], Awaitable[None]]) -> float | None:
        """Handle a work item: `perform` runs for as long as the log shows work that nobody living holds."""
        async with self._one_at_a_time.setdefault(item, asyncio.Lock()):
            log, fresh = await self._logs.cached(item.session_id), False
            while True:
                due = work.due_for(log.state, item.lane, agent)
                holder = log.state.claims.get(item.lane)
                if due and not holder and due.at_ms <= log.clock():
                    async with self._suspects.admitted(log, item.lane):
                        fresh = await self._claim_and_perform(log, item.lane, agent, perform)
                elif not fresh:
                    await log.refresh()
                    fresh = True
                elif not due:
                    return None
                elif not holder:
                    return max(0.001, (due.at_ms - log.clock()) / 1000)
                elif not await self.reap(log, item.lane, holding=due):
                    return PING_S  # The item may be the holder's own, so it is never acknowledged here.

    async def reap(self, log: SessionLog, lane: Lane, holding: work.Due | None = None) -> bool:
        """Release the lane if its holder is gone."""
        holder = log.state.claims.get(lane)
        if not holder or await self.is_alive(holder):
            return False
        await log.commit(lambda step: loop.give_up_on(step, lane, holder), holding=holding)
        return True

    async def partial(self, holder: str) -> PartialAnswer | None:
        with suppress(NoAnswer):
            answer = await self._ask(holder, "partial")
            return msgspec.json.decode(answer, type=PartialAnswer) if answer else None
        return None

    async def warn(self, holder: str, caution: Caution) -> bool:
        """Have the holder keep what was redacted out of its commits. False if it does not say that it will."""
        question = b"heed %s %s" % (holder.encode(), encode(caution))
        with suppress(NoAnswer):
            if len(question) <= self._bus.max_bytes:
                subject = self._names.worker(holder.partition(".")[0])
                return bool(await self._bus.request(subject, question, timeout_s=2 * PING_S))
        return False

    async def _claim_and_perform(
        self, log: SessionLog, lane: Lane, agent: str, perform: Callable[[LaneClaim], Awaitable[None]]
    ) -> bool:
        self._count += 1
        if self._count == 1:  # A process that never holds a claim needs no stand-in.
            subject = self._names.worker(self._worker_id)
            await self._stand_in.enter_async_context(stand_in(self._bus.nc, subject, self._confirm_alive))
        claim = LaneClaim(log, lane, agent, f"{self._worker_id}.{self._count}")
        self._claims[claim.holder] = claim
        try:
            async with log.watched():
                await perform(claim)
        except work.Superseded:
            return False
        except BaseException as error:
            await claim.release("handover" if isinstance(error, asyncio.CancelledError) else "lost")
            raise
        finally:
            del self._claims[claim.holder]
        return True

    async def is_alive(self, holder: str) -> bool:
        if holder.startswith(f"{self._worker_id}."):
            return self._holds(holder)
        try:
            return bool(await self._ask(holder, "alive"))
        except NoAnswer:
            return not self._bus.steady_for(RECONNECT_GRACE_S)

    def _holds(self, holder: str) -> bool:
        return holder == self.process or holder in self._claims

    def _ask(self, holder: str, question: str) -> Awaitable[bytes]:
        subject = self._names.worker(holder.partition(".")[0])
        return self._bus.request(subject, f"{question} {holder}".encode(), timeout_s=PING_S)

    def _confirm_alive(self, request: bytes) -> bytes | None:
        """The stand-in calls this from its thread."""
        question, _, holder = request.decode(errors="replace").partition(" ")
        return b"yes" if question == "alive" and self._holds(holder) else None

    async def _on_ping(self, message: Msg) -> None:
        question, _, holder = message.data.decode().partition(" ")
        answer = self._confirm_alive(message.data) or b""
        holder, _, details = holder.partition(" ")
        claim = self._claims.get(holder)
        if question == "heed" and claim:
            claim.cautions.append(msgspec.json.decode(details, type=Caution))
            answer = b"yes"
        if question == "partial" and claim and not claim.cautions and (partial := claim.partial()):
            answer = encode(partial)
        self._bus.publish(message.reply, answer if len(answer) <= self._bus.max_bytes else b"")
