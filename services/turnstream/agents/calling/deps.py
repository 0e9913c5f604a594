"""What an agent's `deps` function gives to each call of a tool, a hook or another of its functions.

An ordinary object is made once, and the calls of a run share it. A generator, or a context manager that `contextlib`
made, is made anew for each call and entered around it. So it sees how the call ended, and can commit or roll back.
"""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    ExitStack,
    asynccontextmanager,
    closing,
    contextmanager,
)
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from turnstream.agents.calling.containment import call_is_over, describe
from turnstream.agents.calling.context import ContextFunction, SessionContext
from turnstream.agents.calling.threads import CallThread, RunInThread, is_async

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class PerCall:
    """Stands for deps that each call has to enter."""

    function: ContextFunction
    ctx: SessionContext


async def deps_for_run(function: ContextFunction, ctx: SessionContext) -> Any:
    """The object that a run's calls share, or `PerCall`."""
    per_call, original = PerCall(function, ctx), inspect.unwrap(function)
    if inspect.isgeneratorfunction(original) or inspect.isasyncgenfunction(original):
        return per_call
    # Only its result tells what kind this function is. A context manager may hold something open, so it is left too.
    with closing(CallThread()) as thread:
        scope = _Scope(thread)
        try:
            value = await scope.enter(per_call)
        except BaseException as error:
            await scope.leave(error)
            raise
        await scope.leave(None)
    return per_call if scope.entered else value


async def with_deps(deps: Any, work: Callable[[Any, RunInThread], Awaitable[T]], *, optional: bool = False) -> T:
    """Do one call's work, which is given the deps and the thread for its sync code.

    The work's own failure stands, whatever the deps make of it. With `optional`, deps that cannot be entered are None.
    """
    with closing(CallThread()) as thread:
        if not isinstance(deps, PerCall):
            return await work(deps, thread.run)
        scope = _Scope(thread)
        try:
            try:
                value = await scope.enter(deps)
            except Exception as error:
                if not optional:
                    raise
                log.warning("The deps failed: %s", describe(error), extra={"session_id": deps.ctx.session_id})
                value = None
            result = await work(value, thread.run)
            if call_is_over():  # It swallowed its cancellation. The log says that it failed, so it must not commit.
                raise asyncio.CancelledError
        except BaseException as error:
            await scope.leave(error)
            raise
        await scope.leave(None)
        return result


class _Scope:
    """One call's context manager. A sync one is entered and left in the call's thread, and an async one in its task."""

    def __init__(self, thread: CallThread) -> None:
        self._thread = thread
        self._in_thread, self._in_task = ExitStack(), AsyncExitStack()
        self.entered = False

    async def enter(self, deps: PerCall) -> Any:
        function, ctx = deps.function, replace(deps.ctx, metadata=deepcopy(deps.ctx.metadata))
        if is_async(function) or inspect.isasyncgenfunction(inspect.unwrap(function)):
            given = function(ctx)
        else:
            # Made and entered in one go, so that it is left even if the call is cancelled in between.
            given = await self._thread.run(lambda: self._enter_if_sync(function(ctx)))
            if self.entered:
                return given
        # Only a coroutine is awaited: a pool of connections is often awaitable too, and is then the value itself.
        given = await given if inspect.iscoroutine(given) else given
        manager = _manager_of(given)
        if isinstance(manager, AbstractAsyncContextManager):
            self.entered = True
            return await self._in_task.enter_async_context(manager)
        return given if manager is None else await self._thread.run(lambda: self._enter_if_sync(manager))

    async def leave(self, error: BaseException | None) -> None:
        """A thread cannot be stopped, so this waits for the call's sync code, which may still be using the deps."""
        ending = (type(error), error, error.__traceback__) if error is not None else (None, None, None)
        try:
            if self._thread.started:
                await self._thread.run(lambda: self._in_thread.__exit__(*ending))
        except asyncio.CancelledError as cancellation:
            ending = (type(cancellation), cancellation, cancellation.__traceback__)
            raise
        finally:
            await self._in_task.__aexit__(*ending)

    def _enter_if_sync(self, given: Any) -> Any:
        manager = _manager_of(given)
        if manager is None or isinstance(manager, AbstractAsyncContextManager):
            return given
        self.entered = True
        return self._in_thread.enter_context(manager)


def _manager_of(given: Any) -> Any:
    """None for an ordinary object. That may be a context manager too, as a client is, but it is not ours to close."""
    if inspect.isasyncgen(given):
        return asynccontextmanager(lambda: given)()
    if inspect.isgenerator(given):
        return contextmanager(lambda: given)()
    return given if type(given).__module__ == "contextlib" else None
