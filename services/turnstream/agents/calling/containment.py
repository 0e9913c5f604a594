"""Running a user's code so that nothing it does harms the worker.

A call of a tool, hook or slash command runs in a task of its own, so the worker can stop waiting for one that ignores
cancellation. That task is stepped through `_Watched`, which deals with what asyncio cannot: a blocking step would go
unnamed, and a task that never ends would keep the process from exiting.
"""

import asyncio
import contextvars
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextlib import suppress
from time import monotonic
from typing import Any, TypeVar

from turnstream.protocol.errors import TurnstreamError
from turnstream.protocol.tools import GuestGone
from turnstream.protocol.wire import clip, valid_text
from turnstream.secrecy import SECRETS

log = logging.getLogger(__name__)

T = TypeVar("T")

GRACE_S = 1.0
"""How long a cancelled call is waited for before it is abandoned."""

MAX_ABANDONED = 1_000
"""While this many abandoned calls of one function still run, new calls of it are refused."""

BLOCKING_S = 1.0
"""A call that keeps the event loop for this long at a stretch is named in a warning."""

_MAX_ERROR_CHARS = 100_000

_current_call: contextvars.ContextVar["_Call"] = contextvars.ContextVar("turnstream_call")
_abandoned: Counter[str] = Counter()
_keepers: set[asyncio.Task[None]] = set()


class CallFailed(TurnstreamError):
    """A user's code raised, or ran out of time."""


async def guarded(work: Callable[[], Awaitable[T]], label: str, timeout_s: float | None) -> T:
    """Do the work, and turn every way in which it can fail into `CallFailed`.

    Only the caller's own cancellation and `GuestGone` pass through. `label` is for the log, as in "The tool add".
    """
    if _abandoned[label] >= MAX_ABANDONED:
        raise CallFailed(f"It did not run: {MAX_ABANDONED:,} earlier calls ignored their cancellation and still run.")
    returned: list[T] = []
    raised: list[BaseException] = []

    async def run() -> None:
        try:
            returned.append(await work())
        except BaseException as error:
            raised.append(error)

    if not await _Call(label).run(run(), timeout_s):
        # Notes on the cancellation say what the work was waiting for.
        notes = [note for error in raised for note in getattr(error, "__notes__", [])]
        raise CallFailed(" ".join([f"Timed out after {timeout_s:g} s.", *notes]))
    match raised:
        case [GuestGone() as error]:
            raise error
        case [error]:
            raise CallFailed(describe(error)) from error
    if not returned:
        raise CallFailed("It was cancelled before it began.")
    return returned[0]


def call_is_over() -> bool:
    """Whether the code that asks belongs to a call that nobody waits for any more."""
    call = _current_call.get(None)
    return call is not None and call.over


def when_call_is_over(callback: Callable[[], None]) -> None:
    """Have this called as soon as nobody waits for the current call, which may be long before its task ends."""
    _current_call.get().on_over.append(callback)


def describe(error: BaseException) -> str:
    """An exception in words, without secrets. It never raises, whatever the exception's own methods do."""
    try:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        match error:
            case SystemExit():
                text = f"It exited with status {error.code}."
            case asyncio.CancelledError():
                text = "Something that it waited for was cancelled."
            case KeyError():
                text = repr(error)  # Its text is the bare key, which explains nothing.
            case _:
                text = str(error)
        return valid_text(clip(SECRETS.remove_from_error(text), _MAX_ERROR_CHARS)) or type(error).__name__
    except BaseException:
        return type(error).__name__


class _Call:
    def __init__(self, label: str) -> None:
        self.label = label
        self.over = False
        self.on_over: list[Callable[[], None]] = []
        self.dropped = False
        """Set when the event loop is closing. The task then ends without waiting for the user's code."""

    async def run(self, job: Coroutine[Any, Any, None], timeout_s: float | None) -> bool:
        """Returns whether the job ended in time."""
        context = contextvars.copy_context()
        context.run(_current_call.set, self)
        task = asyncio.create_task(_Watched(job, self), context=context)
        try:
            await asyncio.wait([task], timeout=timeout_s)
            if in_time := task.done():
                # As after a plain `await`, a variable that an async hook sets is seen by the tool that follows it.
                for variable, value in context.items():
                    if variable is not _current_call:
                        variable.set(value)
            return in_time
        finally:
            await self._end(task)

    async def _end(self, task: asyncio.Task[None]) -> None:
        self.over = True
        for callback in self.on_over:
            callback()
        try:
            if task.cancel():
                await asyncio.wait([task], timeout=GRACE_S)
        finally:
            if not task.done():
                log.warning("%s did not stop when cancelled, and was abandoned. Let CancelledError pass.", self.label)
                _abandoned[self.label] += 1
                task.add_done_callback(lambda _: _abandoned.subtract([self.label]))
                keeper = asyncio.create_task(self._keep(task))
                _keepers.add(keeper)
                keeper.add_done_callback(_keepers.discard)

    async def _keep(self, task: asyncio.Task[None]) -> None:
        """Let an abandoned task run on, but do not let it hold up the closing of the event loop."""
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:  # asyncio cancels every task before it closes a loop, and waits for them all.
            await asyncio.wait([task], timeout=GRACE_S)
            self.dropped = True
            task.cancel()
            raise


class _Watched(Coroutine[Any, Any, Any]):
    """Stands between a task and its coroutine, and sees each step."""

    def __init__(self, job: Coroutine[Any, Any, Any], call: _Call) -> None:
        self._job, self._call = job, call

    def send(self, value: Any, /) -> Any:
        return self._step(self._job.send, value)

    def throw(self, *error: Any) -> Any:
        return self._step(self._job.throw, *error)

    def close(self) -> None:
        self._job.close()

    def __await__(self) -> Generator[Any, None, Any]:
        return self._job.__await__()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._job, name)  # anyio and debuggers look at a task's coroutine.

    def _step(self, advance: Callable[..., Any], *args: Any) -> Any:
        if self._call.dropped:
            # Python would close it later, when there is no event loop. Code that retries on any error would then spin.
            with suppress(RuntimeError):
                self._job.close()
            raise asyncio.CancelledError
        began_at = monotonic()
        try:
            return advance(*args)
        finally:
            if (took_s := monotonic() - began_at) >= BLOCKING_S:
                log.warning(
                    "%s blocked the event loop for %.1f s, and with it every run in this process. "
                    "Make it a plain `def`, which runs in a thread, or await its slow part.",
                    self._call.label,
                    took_s,
                )
