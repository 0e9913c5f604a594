"""Running a user's function, sync or async, so that nothing it does harms the worker."""

import asyncio
import contextlib
import contextvars
import inspect
import threading
from collections.abc import AsyncIterator, Callable
from typing import Any

from turnstream.protocol.errors import TurnstreamError
from turnstream.protocol.tools import GuestGone
from turnstream.protocol.wire import valid_text

MAX_THREADS = 4_000
_threads = threading.BoundedSemaphore(MAX_THREADS)


class CallFailed(TurnstreamError):
    """A user's code raised, or ran out of time."""


@contextlib.asynccontextmanager
async def guarded(timeout_s: float) -> AsyncIterator[None]:
    """Turn every way in which the block can fail into `CallFailed`, but for cancellation and `GuestGone`."""
    deadline = asyncio.timeout(timeout_s)
    try:
        async with deadline:
            yield
    except GuestGone:
        raise
    except asyncio.CancelledError as error:
        task = asyncio.current_task()
        if task is None or task.cancelling():
            raise
        raise CallFailed("Something that it waited for was cancelled.") from error
    except SystemExit as error:
        raise CallFailed(f"It exited with status {error.code}.") from error
    except Exception as error:
        if not deadline.expired():
            raise CallFailed(describe(error)) from error
        # Notes on the cancellation say what the block was waiting for.
        notes = getattr(error.__context__, "__notes__", [])
        raise CallFailed(" ".join([f"Timed out after {timeout_s:g} s.", *notes])) from error


def describe(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    # A KeyError's text is the bare key, which explains nothing.
    text = repr(error) if isinstance(error, KeyError) else str(error)
    return valid_text(text or type(error).__name__)


def is_async(function: Callable[..., Any]) -> bool:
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


async def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if is_async(function):
        value = function(*args, **kwargs)
    else:
        value = await _in_thread(lambda: function(*args, **kwargs))
    return await value if inspect.isawaitable(value) else value


async def _in_thread(function: Callable[[], Any]) -> Any:
    # A thread each, because slow calls would fill a pool and starve the rest, and a pool's threads block exit.
    if not _threads.acquire(blocking=False):
        raise CallFailed(f"{MAX_THREADS:,} sync functions are already running. Try again later.")
    loop = asyncio.get_running_loop()
    done = asyncio.Event()
    returned: list[Any] = []
    raised: list[BaseException] = []

    def run() -> None:
        try:
            returned.append(function())
        except KeyboardInterrupt as error:
            raised.append(CallFailed(describe(error)))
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
