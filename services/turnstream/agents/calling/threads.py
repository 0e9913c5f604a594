"""Running a user's function, sync or async, without holding up the event loop."""

import asyncio
import contextlib
import contextvars
import dataclasses
import functools
import inspect
import queue
import threading
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import msgspec

from turnstream.agents.calling.containment import CallFailed
from turnstream.pools import Exhausted, Held, Pool

T = TypeVar("T")

MAX_THREADS = 4_000
_threads = Pool("threads", MAX_THREADS)

# A value within both limits is converted in a few milliseconds.
_LIGHT_ITEMS = 2_000
_LIGHT_CHARS = 1_000_000


class RunInThread(Protocol):
    async def __call__(self, function: Callable[[], T], /) -> T: ...


def is_async(function: Callable[..., Any]) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    candidates = (function, inspect.unwrap(function), type(function).__call__)
    return any(inspect.iscoroutinefunction(candidate) for candidate in candidates)


def accepts(function: Callable[..., Any], count: int) -> bool:
    """Whether the function can be called with this many positional arguments."""
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:
        return True  # Some built-in functions do not say.
    return True


async def call(function: Callable[[], Any], convert: Callable[[Any], T], run: RunInThread | None = None) -> T:
    """Call a function and convert what it returns. `run` is given whatever needs a thread.

    Converting can be slow, and can run more of the user's code, as a generator does. So it is done in a thread,
    unless the value is small and plain. A sync function's own thread is used, since a cursor may work in no other.
    """

    run = run or in_thread

    def call_sync() -> Any:
        value = function()
        return value if inspect.isawaitable(value) else convert(value)

    if is_async(function):
        value = function()
    elif not inspect.isawaitable(value := await run(call_sync)):
        converted: T = value
        return converted
    while inspect.isawaitable(value):
        value = await value
    return convert(value) if _is_light(value) else await run(lambda: convert(value))


def _is_light(value: object) -> bool:
    """Whether the value is small, and made only of plain data."""
    found, chars = [value], 0
    for item in found:  # The list grows as containers are opened.
        if isinstance(item, str):
            chars += len(item)
        elif type(item) in (dict, list, tuple):
            assert isinstance(item, dict | list | tuple)
            if len(item) > _LIGHT_ITEMS:
                return False
            found += [*item, *item.values()] if isinstance(item, dict) else item
        elif isinstance(item, msgspec.Struct):
            found += msgspec.structs.astuple(item)
        elif dataclasses.is_dataclass(item):
            found += [getattr(item, field.name, None) for field in dataclasses.fields(item)]
        elif not isinstance(item, int | float | None):
            return False
        if len(found) > _LIGHT_ITEMS or chars > _LIGHT_CHARS:
            return False
    return True


async def in_thread(function: Callable[[], T]) -> T:
    with contextlib.closing(CallThread()) as thread:
        return await thread.run(function)


class CallThread:
    """The thread of one call. It starts with the first function that it is given, and runs them in order.

    Slow calls would fill a pool and starve the rest, and a pool's threads keep the process from exiting.
    """

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self.started = False

    async def run(self, function: Callable[[], T]) -> T:
        """The function runs to its end even if this is cancelled."""
        loop, done = asyncio.get_running_loop(), asyncio.Event()
        returned: list[T] = []
        raised: list[BaseException] = []

        def job() -> None:
            try:
                returned.append(function())
            except BaseException as error:
                raised.append(error)
            with contextlib.suppress(RuntimeError):  # The loop closed meanwhile.
                loop.call_soon_threadsafe(done.set)

        self._jobs.put(job)
        if not self.started:
            self._start()
        await done.wait()
        if raised:
            raise raised[0]
        return returned[0]

    def close(self) -> None:
        """Let the thread end once it has run all that it was given."""
        self._jobs.put(None)

    def _start(self) -> None:
        try:
            place = _threads.take()
        except Exhausted:
            raise CallFailed("Too many sync functions are already running. Try again later.") from None
        try:
            threading.Thread(target=contextvars.copy_context().run, args=(self._work, place), daemon=True).start()
        except RuntimeError:
            place.release()
            raise
        self.started = True

    def _work(self, place: Held) -> None:
        with place:
            while job := self._jobs.get():
                job()
