"""Whether a function's tasks are all waiting for each other, and none for a sleep, a thread or a socket.

asyncio has no public way to ask that, so this reads a task's `_fut_waiter` and a `gather`'s `_children`. Were they to
go, no function would seem still, and one that waits would only be stopped later. The tests of this module would fail.
"""

import asyncio
import gc
from collections.abc import Callable, Coroutine
from contextvars import Context, ContextVar, copy_context
from typing import Any, TypeVar

T = TypeVar("T")

_family: ContextVar["TaskFamily"] = ContextVar("turnstream_task_family")

_WAITS_FOR_TASKS = ("asyncio.locks", "asyncio.queues", "asyncio.taskgroups", "asyncio.tasks")


class TaskFamily:
    """A task, and all those that descend from it."""

    def start(self, job: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        context = copy_context()
        context.run(_family.set, self)
        return asyncio.create_task(job, context=context)

    def is_still(self, is_expected: Callable[[object], bool]) -> bool:
        """`is_expected` names the futures for which a task may wait too. This looks at every task of the process."""
        members = [task for task in asyncio.all_tasks() if (own := _context_of(task)) and own.get(_family) is self]
        return all(_is_blocked(task, is_expected) for task in members)


def _context_of(task: asyncio.Task[Any]) -> Context | None:
    """`Task.get_context` came with Python 3.12."""
    if get_context := getattr(task, "get_context", None):
        context: Context = get_context()
        return context
    return next((part for part in gc.get_referents(task) if isinstance(part, Context)), None)


def _is_blocked(task: asyncio.Task[Any], is_expected: Callable[[object], bool]) -> bool:
    awaited = getattr(task, "_fut_waiter", None)
    if awaited is None or awaited.done():
        return False
    if hasattr(awaited, "_children") or is_expected(awaited) or isinstance(awaited, asyncio.Task):
        return _ends_with_tasks(awaited, is_expected)
    innermost: Any = task.get_coro()
    while hasattr(getattr(innermost, "cr_await", None), "cr_frame"):
        innermost = innermost.cr_await
    if not (frame := getattr(innermost, "cr_frame", None)):
        return False
    module, function = frame.f_globals.get("__name__"), frame.f_code.co_name
    if (module, function) == ("asyncio.tasks", "wait_for"):  # This is also how a library waits for a server's reply.
        return _ends_with_tasks(frame.f_locals.get("fut"), is_expected)
    return module in _WAITS_FOR_TASKS and function != "sleep"


def _ends_with_tasks(awaited: object, is_expected: Callable[[object], bool]) -> bool:
    """A `gather` may also hold the future of a thread."""
    if (gathered := getattr(awaited, "_children", None)) is not None:
        return all(one.done() or _ends_with_tasks(one, is_expected) for one in gathered)
    return is_expected(awaited) or isinstance(awaited, asyncio.Task)
