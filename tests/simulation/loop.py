"""An event loop whose time is virtual, and on which a group of tasks can be halted as a process can."""

import asyncio
import contextvars
import heapq
import traceback
from itertools import count

PROCESS = contextvars.ContextVar("process", default=None)
MAX_CALLBACKS = 3_000_000


class Process:
    """While it is halted none of its code runs, not even a `finally`. A dead process is halted for good."""

    def __init__(self, loop, name, skew_s=0.0):
        self.loop, self.name, self.skew_s = loop, name, skew_s
        self.halted = self.dead = False
        self.troubles = []  # When it could not answer, each as a beginning and an end.
        self.parked = []

    def spawn(self, job):
        context = contextvars.Context()
        context.run(PROCESS.set, self)
        return self.loop.create_task(job, context=context)

    def resume(self):
        self.halted = False
        self.loop._ready.extend(self.parked)
        self.parked = []


class _Future(asyncio.Future):
    __slots__ = ("process",)


class _Task(asyncio.Task):
    """Hashed by its number and not its address, so that a set of tasks has the same order in every replay."""

    def __init__(self, job, *, loop, **options):
        self._number = len(loop.tasks)
        self.process = options["context"].get(PROCESS) if options.get("context") else PROCESS.get()
        loop.tasks.append(self)  # Collecting a dead process's task would run its cleanup.
        super().__init__(job, loop=loop, **options)

    def __hash__(self):
        return self._number


class VirtualLoop(asyncio.BaseEventLoop):
    def __init__(self):
        super().__init__()
        self.now = 0.0
        self.tasks, self.futures = [], []
        self._timers, self._order, self._callbacks = [], count(), 0
        self.set_task_factory(lambda loop, job, **options: _Task(job, loop=loop, **options))

    def time(self):
        return self.now

    def call_at(self, when, callback, *args, context=None):
        timer = asyncio.TimerHandle(when, callback, args, self, context)
        heapq.heappush(self._timers, (when, next(self._order), timer))
        return timer

    def create_future(self):
        self.futures.append(future := _Future(loop=self))
        future.process = PROCESS.get()
        return future

    def never_retrieved(self):
        """What asyncio would log with a traceback, on collecting a task or future whose exception nobody asked for."""
        return [
            f"An exception was never retrieved: {''.join(traceback.format_exception(future.exception()))}"
            for future in (*self.tasks, *self.futures)
            if future._log_traceback and future.process and not future.process.halted
        ]

    def end(self, processes):
        """Let every task unwind, those of dead processes too, and close."""
        self._callbacks = 0
        for process in processes:
            process.resume()
        while pending := [task for task in self.tasks if task.cancel()]:
            self.run_until_complete(asyncio.wait(pending, timeout=0.01))
        self.run_until_complete(self.shutdown_asyncgens())
        self.close()

    def _run_once(self):
        ready, timers = self._ready, self._timers
        if not ready:
            while timers[0][2]._cancelled:  # Most are the timeouts of requests that were answered.
                heapq.heappop(timers)
            self.now = max(self.now, timers[0][0])
        while timers and timers[0][0] <= self.now:
            ready.append(heapq.heappop(timers)[2])
        self._callbacks += len(ready)
        if self._callbacks > MAX_CALLBACKS:
            raise AssertionError(f"Something spins: {MAX_CALLBACKS:,} callbacks have run.")
        for _ in range(len(ready)):
            handle = ready.popleft()
            if handle._cancelled:
                continue
            if (process := handle._context.get(PROCESS)) and process.halted:
                process.parked.append(handle)
            else:
                handle._run()

    def _write_to_self(self):
        """There is no selector to wake."""
