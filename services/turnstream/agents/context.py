"""What an agent's functions and hooks are told, and how such a function is called."""

import asyncio
import inspect
import logging
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    asynccontextmanager,
    contextmanager,
    suppress,
)
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Self

from turnstream.agents.calling import CallFailed, guarded
from turnstream.agents.threads import in_thread, is_async
from turnstream.engine.state import State
from turnstream.protocol.limits import MAX_DELAY_S
from turnstream.protocol.tools import DepsT
from turnstream.protocol.wire import JsonObject

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SessionContext(Generic[DepsT]):
    """The session that a function is called for. `run_id` is None outside a run.

    `metadata` and `tenant` are the session's. `deps` is what the agent's function of that name gave, or else None.
    """

    session_id: str
    run_id: str | None
    agent: str
    metadata: JsonObject
    tenant: str | None = None
    deps: DepsT = field(default=None, repr=False)  # type: ignore[assignment]

    @classmethod
    def _of(cls, state: State, deps: Any = None) -> Self:
        run = state.run
        agent = run.agent if run else state.agent
        return cls(state.session_id, run.id if run else None, agent, state.metadata or {}, state.tenant, deps)


ContextFunction = Callable[[SessionContext], Any]


async def evaluate(function: ContextFunction, ctx: SessionContext) -> Any:
    """Only a coroutine is awaited: a pool of connections is often awaitable too, and is then the value itself."""
    ctx = replace(ctx, metadata=deepcopy(ctx.metadata))
    value = function(ctx) if is_async(function) else await in_thread(lambda: function(ctx))
    return await value if inspect.iscoroutine(value) else value


class OpenDeps:
    """One value of a `deps` function. A task of its own enters and leaves it, as task groups and tokens require."""

    def __init__(self, function: ContextFunction, ctx: SessionContext, timeout_s: float) -> None:
        self._timeout_s, self._session_id = timeout_s, ctx.session_id
        self._value: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._closing = asyncio.Event()
        label = f"The deps of the agent {ctx.agent}"
        self._task = asyncio.create_task(guarded(lambda: self._hold(function, ctx), label, MAX_DELAY_S))

    async def value(self) -> Any:
        """Raises CallFailed."""
        await asyncio.wait([self._value, self._task], timeout=self._timeout_s, return_when=asyncio.FIRST_COMPLETED)
        if self._task.done():
            self._task.result()
        if not self._value.done():
            raise CallFailed(f"Timed out after {self._timeout_s:g} s.")
        return self._value.result()

    async def close(self) -> None:
        """The run's outcome stands by now, so a failure here is only logged."""
        self._closing.set()
        opened = self._value.done()
        try:
            if opened:
                await asyncio.wait([self._task], timeout=self._timeout_s)
        finally:
            stuck = self._task.cancel()
        failure = None if stuck or self._task.cancelled() else self._task.exception()
        if opened and (stuck or failure):
            log.warning("The deps did not close: %s", failure or "Timed out.", extra={"session_id": self._session_id})

    async def _hold(self, function: ContextFunction, ctx: SessionContext) -> None:
        async with _entered(await evaluate(function, ctx)) as value:
            self._value.set_result(value)
            await self._closing.wait()


@asynccontextmanager
async def _entered(given: Any) -> AsyncIterator[Any]:
    if inspect.isasyncgen(given):
        given = asynccontextmanager(lambda generator: generator)(given)
    elif inspect.isgenerator(given):
        given = contextmanager(lambda generator: generator)(given)
    if not isinstance(given, AbstractAsyncContextManager | AbstractContextManager):
        yield given
        return
    async with given if isinstance(given, AbstractAsyncContextManager) else _in_one_thread(given) as value:
        yield value


@asynccontextmanager
async def _in_one_thread(manager: AbstractContextManager[Any]) -> AsyncIterator[Any]:
    """The thread that enters also leaves, even if it got in only after everyone had stopped waiting."""
    loop, leave = asyncio.get_running_loop(), threading.Event()
    entered: asyncio.Future[Any] = loop.create_future()

    def hold() -> None:
        with manager as value:
            with suppress(RuntimeError):  # The loop closed meanwhile.
                loop.call_soon_threadsafe(entered.set_result, value)
            leave.wait()

    holding = asyncio.create_task(in_thread(hold))
    try:
        await asyncio.wait([entered, holding], return_when=asyncio.FIRST_COMPLETED)
        if entered.done():
            yield entered.result()
        leave.set()
        await holding
    finally:
        leave.set()
        holding.cancel()
