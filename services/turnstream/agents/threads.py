"""Running a user's function, sync or async, without holding up the event loop."""

import asyncio
import contextlib
import contextvars
import dataclasses
import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from turnstream.agents.calling import CallFailed

T = TypeVar("T")

MAX_THREADS = 4_000
_threads = threading.BoundedSemaphore(MAX_THREADS)

# A value within both limits is converted in a few milliseconds.
_LIGHT_ITEMS = 2_000
_LIGHT_CHARS = 1_000_000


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


async def call(function: Callable[[], Any], convert: Callable[[Any], T]) -> T:
    """Call a function and convert what it returns.

    Converting can be slow, and can run more of the user's code, as a generator does. So it is done in a thread,
    unless the value is small and plain. A sync function's own thread is used, since a cursor may work in no other.
    """

    def call_sync() -> Any:
        value = function()
        return value if inspect.isawaitable(value) else convert(value)

    if is_async(function):
        value = function()
    elif not inspect.isawaitable(value := await in_thread(call_sync)):
        converted: T = value
        return converted
    while inspect.isawaitable(value):
        value = await value
    return convert(value) if _is_light(value) else await in_thread(lambda: convert(value))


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
    # Each call has its own thread. Slow calls would fill a pool and starve the rest, and a pool's threads block exit.
    if not _threads.acquire(blocking=False):
        raise CallFailed(f"{MAX_THREADS:,} sync functions are already running. Try again later.")
    loop = asyncio.get_running_loop()
    done = asyncio.Event()
    returned: list[T] = []
    raised: list[BaseException] = []

    def run() -> None:
        try:
            returned.append(function())
        except BaseException as error:
            raised.append(error)
        _threads.release()
        with contextlib.suppress(RuntimeError):  # The loop closed meanwhile.
            loop.call_soon_threadsafe(done.set)

    try:
        threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True).start()
    except RuntimeError:
        _threads.release()
        raise
    await done.wait()
    if raised:
        raise raised[0]
    return returned[0]
