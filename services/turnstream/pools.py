"""Sharing what is scarce, so that one customer cannot shut out the others.

A *pool* is anything that callers use up together: bytes, requests, threads. Work is done for a *holder*, which is a
tenant, a token, both or neither. One rule holds for every pool: a tenant may take more only while it holds less than
is still free, and a token while it holds less than a quarter of that. So one tenant alone gets half of a pool, and one
token a fifth. Shares shrink as the pool fills, which leaves room for a newcomer. A holder that is neither, such as the
operator's backend, is bound only by the pool's size.
"""

import asyncio
import threading
from collections import Counter, OrderedDict, deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar
from hashlib import sha256
from typing import Literal, NamedTuple, Self

from turnstream.protocol.errors import CommandError

HOLDER_HEADER = "Turnstream-Holder"

Limit = Literal["pool", "tenant", "token"]


class Holder(NamedTuple):
    """Both are digests, or empty. A `token` stands for a user or a session, so a new token brings no new share."""

    tenant: str = ""
    token: str = ""

    @classmethod
    def of(cls, tenant: str | None, *token: str) -> Self:
        return cls(_digest(tenant) if tenant else "", _digest(tenant, *token) if token else "")

    @classmethod
    def from_header(cls, text: str) -> Self:
        tenant, _, token = text[:64].partition("/")
        return cls(tenant, token)

    def as_header(self) -> str:
        return f"{self.tenant}/{self.token}"


NOBODY = Holder()
_holder = ContextVar("holder", default=NOBODY)
current_holder = _holder.get


@contextmanager
def on_behalf_of(holder: Holder) -> Iterator[None]:
    """What the block takes from any pool counts for this holder, also in the tasks and threads that it starts."""
    before = _holder.set(holder)
    try:
        yield
    finally:
        _holder.reset(before)


def share_reached(free: float, *, of_tenant: float, of_token: float) -> Limit | None:
    """Whose share is used up, given how much the tenant and the token hold."""
    if of_token and 4 * of_token >= free:
        return "token"
    return "tenant" if of_tenant and of_tenant >= free else None


class Exhausted(CommandError):
    def __init__(self, what: str, limit: Limit) -> None:
        self.limit = limit
        cause = (
            f"This replica has no room for more {what}" if limit == "pool" else f"This {limit} has its share of {what}"
        )
        super().__init__("unavailable", f"{cause}. Send the request again when others have ended.")


class Pool:
    """`what` names the contents in a refusal. Any thread and any event loop may use it.

    Without `keeps_room`, one holder may have all of it, and those who wait only take turns.
    """

    def __init__(self, what: str, size: int, *, keeps_room: bool = True) -> None:
        self._what, self.size, self.used, self._keeps_room = what, size, 0, keeps_room
        self._by_tenant, self._by_token = Counter[str](), Counter[str]()
        self._waiting: OrderedDict[str, OrderedDict[str, deque[_Waiter]]] = OrderedDict()  # By tenant, then by token.
        self._lock = threading.RLock()

    @property
    def is_crowded(self) -> bool:
        return self.used >= self.size or bool(self._waiting)

    def limit_reached(self, holder: Holder, amount: int = 1) -> Limit | None:
        if amount > (free := self.size - self.used):
            return "pool"
        if not self._keeps_room:
            return None
        return share_reached(free, of_tenant=self._by_tenant[holder.tenant], of_token=self._by_token[holder.token])

    def take(self, amount: int = 1) -> "Held":
        """Take this much for the current holder, or raise `Exhausted`."""
        held = Held(self, current_holder())
        held.add(amount)
        return held

    async def wait(self) -> "Held":
        """Take one, as soon as the current holder may. Tenants take turns, and so do the tokens of each."""
        with self._lock:
            if not self.limit_reached(holder := current_holder()):
                return self.take()
            waiter = _Waiter(Held(self, holder), asyncio.get_running_loop(), asyncio.Event())
            self._waiting.setdefault(holder.tenant, OrderedDict()).setdefault(holder.token, deque()).append(waiter)
        try:
            await waiter.served.wait()
        except BaseException:
            with self._lock:
                if not waiter.held.amount:
                    self._leave_line(waiter)
                waiter.held.release()
            raise
        return waiter.held

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        with await self.wait():
            yield

    def _count(self, holder: Holder, amount: int) -> None:
        self.used += amount
        for counts, name in (self._by_tenant, holder.tenant), (self._by_token, holder.token):
            counts[name] += amount
            if not (name and counts[name]):
                del counts[name]

    def _serve_waiters(self) -> None:
        while self.used < self.size and (waiter := self._next_in_turn()):
            tenant, token = waiter.held.holder
            self._waiting.move_to_end(tenant)
            self._waiting[tenant].move_to_end(token)
            self._leave_line(waiter)
            waiter.held.add(1)
            with suppress(RuntimeError):  # Its event loop has closed.
                waiter.loop.call_soon_threadsafe(waiter.served.set)

    def _next_in_turn(self) -> "_Waiter | None":
        for tenant, by_token in self._waiting.items():
            if not self.limit_reached(Holder(tenant)):
                for token, line in by_token.items():
                    if not self.limit_reached(Holder(tenant, token)):
                        return line[0]
        return None

    def _leave_line(self, waiter: "_Waiter") -> None:
        tenant, token = waiter.held.holder
        by_token = self._waiting[tenant]
        by_token[token].remove(waiter)
        if not by_token[token]:
            del by_token[token]
        if not by_token:
            del self._waiting[tenant]


class Held:
    """What one piece of work has taken from a pool. As a context manager, it gives that back at the block's end."""

    def __init__(self, pool: Pool, holder: Holder) -> None:
        self._pool, self.holder, self.amount = pool, holder, 0

    def add(self, amount: int) -> None:
        pool = self._pool
        with pool._lock:
            if amount and (limit := pool.limit_reached(self.holder, amount)):
                raise Exhausted(pool._what, limit)
            pool._count(self.holder, amount)
            self.amount += amount

    def release(self) -> None:
        """A second call does nothing."""
        pool = self._pool
        with pool._lock:
            pool._count(self.holder, -self.amount)
            self.amount = 0
            pool._serve_waiters()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class _Waiter(NamedTuple):
    held: Held
    loop: asyncio.AbstractEventLoop
    served: asyncio.Event


def _digest(*names: str | None) -> str:
    return sha256(ascii(names).encode()).hexdigest()[:24]
