"""Calling the async client from ordinary threads. Each process has one event loop for that, in a thread of its own."""

import asyncio
import functools
import inspect
import os
import sys
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from typing import Any, ClassVar, Self, TypeVar, get_args, get_origin

from turnstream.client.client import Client
from turnstream.client.session import Session
from turnstream.client.sync.greenlets import LoopRunner
from turnstream.protocol.errors import CommandError, TurnstreamError

T = TypeVar("T")


class Portal:
    """The way into one process's event loop."""

    _lock = threading.Lock()
    _current: ClassVar["Portal | None"] = None
    _inherited: ClassVar[list["Portal"]] = []

    def __init__(self) -> None:
        self.clients: dict[Connection, Client] = {}
        self._loop = asyncio.SelectorEventLoop()
        self._runner = LoopRunner(self._loop)
        self._thread = threading.Thread(target=self._runner.run_forever, name="turnstream-client", daemon=True)

    @classmethod
    def current(cls) -> "Portal":
        with cls._lock:
            if cls._current:
                return cls._current
            portal = cls._current = cls()
        # Outside the lock. Under gevent this lets other greenlets run, and one that met a real lock would stop all.
        portal._thread.start()
        return portal

    @classmethod
    def _leave_to_parent(cls) -> None:
        """A child shares its parent's sockets, so it must neither use them nor let their objects be finalised."""
        if cls._current:
            cls._current._runner.stop_after_fork()
        cls._inherited += filter(None, [cls._current])
        cls._lock, cls._current = threading.Lock(), None

    @property
    def usable(self) -> bool:
        return self is Portal._current and threading.current_thread() is not self._thread and not sys.is_finalizing()

    def wait(self, start: Callable[[], Awaitable[T]]) -> T:
        if self is not Portal._current:
            raise TurnstreamError("This stream or block was opened before fork(). Open it again in this process.")
        if not self.usable:
            raise TurnstreamError("The sync client would wait for itself here. Make the tool a plain `def`.")

        async def work() -> T:
            return await start()

        future = asyncio.run_coroutine_threadsafe(work(), self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C, or a task queue's time limit.

    def iterate(self, source: AsyncGenerator[T, None], *, close: bool = True) -> Generator[T, None, None]:
        try:
            while True:
                yield self.wait(source.__anext__)
        except StopAsyncIteration:
            return
        finally:
            if close and self.usable:
                with suppress(RuntimeError):  # It is still being cancelled, which closes it too.
                    self.wait(source.aclose)

    @contextmanager
    def within(self, manager: AbstractAsyncContextManager[T]) -> Generator[T, None, None]:
        value = self.wait(manager.__aenter__)
        try:
            yield value
        finally:
            if self.usable:
                self.wait(lambda: manager.__aexit__(None, None, None))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=Portal._leave_to_parent)


class Connection:
    """A client for each process that uses it."""

    def __init__(self, connect: Callable[[], Awaitable[Client]]) -> None:
        self._connect, self._closed = connect, False

    async def client(self) -> Client:
        clients = Portal.current().clients
        if not self._closed and self not in clients:
            opened = await self._connect()
            if self._closed or clients.setdefault(self, opened) is not opened:  # Another thread was quicker.
                await opened.close()
        if self._closed:
            raise CommandError("unavailable", "The connection to NATS is closed. Connect again.")
        return clients[self]

    async def close(self) -> None:
        self._closed = True
        if client := Portal.current().clients.pop(self, None):
            await client.close()


class Blocking:
    """A subclass has a blocking twin of each public method of the class that it `wraps`."""

    _twins: ClassVar[dict[type, type["Blocking"]]] = {}

    def __init_subclass__(cls, wraps: type) -> None:
        cls._twins[wraps] = cls
        for name, method in inspect.getmembers(wraps, inspect.isfunction):
            if not name.startswith("_") and name not in vars(cls):
                setattr(cls, name, _twin_of(method))

    def __init__(self, connection: Connection, make: Callable[[Client], Any], made: Any = None) -> None:
        """`make` gives the wrapped object again, on the connection of a forked process."""
        self._connection, self._make = connection, make
        self._made, self._made_in = made, Portal.current()

    @classmethod
    def _connected(cls, connect: Callable[[], Awaitable[Client]]) -> Self:
        connection = Connection(connect)
        return cls(connection, lambda client: client, Portal.current().wait(connection.client))

    async def _wrapped(self) -> Any:
        if self._made_in is not (portal := Portal.current()):
            self._made, self._made_in = self._make(await self._connection.client()), portal
        return self._made

    def _call(self, name: str, /, *args: Any, **keywords: Any) -> Any:
        async def call() -> Any:
            result = getattr(await self._wrapped(), name)(*args, **keywords)
            return await result if inspect.isawaitable(result) else result

        portal = Portal.current()
        result = portal.wait(call)
        if result is self._made:
            return self
        if isinstance(result, Session):
            session_id, created = result.id, result.created
            return self._twins[Session](
                self._connection, lambda client: Session(client._requester, session_id, created=created), result
            )
        if twin := self._twins.get(type(result)):
            return twin(self._connection, lambda client: getattr(self._make(client), name)(*args, **keywords), result)
        if isinstance(result, AsyncGenerator):
            # A feed closes its own reader, after it has acknowledged the last event.
            return portal.iterate(result, close=name != "__aiter__")
        return portal.within(result) if isinstance(result, AbstractAsyncContextManager) else result


def _twin_of(method: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(method)
    iterables = [name for name, parameter in signature.parameters.items() if _takes_iterable(parameter.annotation)]

    @functools.wraps(method)
    def twin(self: Blocking, /, *args: Any, **keywords: Any) -> Any:
        if iterables:
            # A cursor or a QuerySet may be read only in its caller's thread, and would hold up the loop for everyone.
            bound = signature.bind(self, *args, **keywords)
            for name in iterables:
                if isinstance(value := bound.arguments.get(name), Iterable) and not isinstance(value, str):
                    bound.arguments[name] = list(value)
            args, keywords = bound.args[1:], bound.kwargs
        return self._call(method.__name__, *args, **keywords)

    return twin


def _takes_iterable(annotation: Any) -> bool:
    return any(get_origin(choice) in (Iterable, Sequence) for choice in (annotation, *get_args(annotation)))
