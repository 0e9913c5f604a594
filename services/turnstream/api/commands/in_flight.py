"""The requests that a replica is working on, and who is to get each one's reply.

NATS does not say when a caller has given up. It sends the same request again, often for as long as a wait lasts.
So a copy of a request that is in flight only adds its caller, and the waits that nobody asks for again make way.
"""

import asyncio
from collections import OrderedDict, deque
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass, field
from typing import Any

from turnstream.pools import Held, Pool, current_holder
from turnstream.protocol.errors import CommandError

MAX_IN_FLIGHT = 40_000
MAX_WAITS = 20_000
"""Less than `MAX_IN_FLIGHT`, so that waits never keep other requests out."""
MAX_CALLERS = 64
"""How many callers may wait for the reply to one request."""
DRAIN_S = 1.0


@dataclass(eq=False)
class Job:
    callers: deque[str]
    """Their reply subjects, the oldest first."""
    key: bytes | None = None
    task: "asyncio.Task[None]" = field(init=False)


class InFlight:
    def __init__(self, refuse: Callable[[Iterable[str], CommandError], None]) -> None:
        self._refuse = refuse
        self._jobs: set[Job] = set()
        self._by_key: dict[bytes, Job] = {}
        self.requests = Pool("requests", MAX_IN_FLIGHT)
        """A job takes its place here once it is known whose it is."""
        self._wait_places = Pool("waits", MAX_WAITS)
        self._waits: OrderedDict[Job, Held] = OrderedDict()  # The one that was asked for longest ago is first.

    def start(self, caller: str, work: Callable[[Job], Coroutine[Any, Any, None]]) -> None:
        if len(self._jobs) >= MAX_IN_FLIGHT:
            self._send_away([caller], "This api replica is overloaded.")
            return
        self._jobs.add(job := Job(deque([caller])))
        job.task = asyncio.create_task(work(job))
        job.task.add_done_callback(lambda _: self._jobs.remove(job))

    def join(self, job: Job, key: bytes) -> bool:
        """Give the job's caller to an earlier job with this key. False if there is none, and this one is the first."""
        first = self._by_key.setdefault(key, job)
        if first is job:
            job.key = key
            return False
        first.callers += job.callers
        if len(first.callers) > MAX_CALLERS:
            self._send_away([first.callers.popleft()], "Later copies of this request have taken its place.")
        if first in self._waits:
            self._waits.move_to_end(first)
        return True

    def count_as_wait(self, job: Job) -> None:
        """If there is no place for it, the oldest wait of whoever has too many makes way."""
        holder = current_holder()
        while limit := self._wait_places.limit_reached(holder):
            rivals = (
                other
                for other, place in self._waits.items()
                if limit == "pool" or getattr(place.holder, limit) == getattr(holder, limit)
            )
            self._stop(next(rivals), f"This {'api replica' if limit == 'pool' else limit} has too many newer waits.")
        self._waits[job] = self._wait_places.take()

    def finish(self, job: Job) -> deque[str]:
        """Returns those who are owed the reply. A copy of the request that comes later is carried out by itself."""
        if job.key:
            del self._by_key[job.key]
        if place := self._waits.pop(job, None):
            place.release()
        callers, job.callers, job.key = job.callers, deque(), None
        return callers

    async def drain(self) -> None:
        if tasks := [job.task for job in self._jobs]:
            await asyncio.wait(tasks, timeout=DRAIN_S)
            for job in self._jobs:
                self._stop(job, "This api replica is stopping.")
            await asyncio.wait(tasks)

    def _stop(self, job: Job, cause: str) -> None:
        if job.task.cancel():
            self._send_away(self.finish(job), cause)

    def _send_away(self, callers: Iterable[str], cause: str) -> None:
        self._refuse(callers, CommandError("unavailable", f"{cause} Send the request again."))
