"""The gate at which one process's calls to one model wait: for a free place, and for a rate limit to lift."""

import asyncio
import contextlib
import logging
import math
from collections import deque

from turnstream.pools import Pool
from turnstream.providers.draft import Draft
from turnstream.providers.errors import ModelError
from turnstream.providers.models import Model
from turnstream.providers.provider import Provider
from turnstream.providers.request import ModelRequest

RELEASE_STEP_S = 0.25

logger = logging.getLogger(__name__)

MAX_RATE_LIMIT_MS = 300_000  # A longer wait is left to each session's retries, where it shows in the log.


def rate_limit_s(error: ModelError) -> float | None:
    """The wait that a 429 asked for, if the gate is to wait it out; otherwise None."""
    limited, wait_ms = error.status == 429 and error.kind == "transient", error.retry_after_ms or 0
    return wait_ms / 1000 if limited and 0 < wait_ms <= MAX_RATE_LIMIT_MS else None


class Gate:
    """A 429 that names a wait closes the gate for that long, and its call joins the queue to be sent again.

    The gate then lets one call through, and twice as many at each step after that, until nobody waits or another
    429 closes it. So a provider that is still limiting sees a few calls, and not the whole crowd.
    """

    def __init__(self, model: Model, inner: Provider) -> None:
        self._model, self._inner = model, inner
        self._places = Pool("calls", model.max_concurrent, keeps_room=False) if model.max_concurrent else None
        self._queue: deque[asyncio.Future[None]] = deque()
        self._next_release: asyncio.TimerHandle | None = None  # None while the gate stands open.
        self._opens_at = 0.0
        self._reason = ""

    async def answer(self, request: ModelRequest, draft: Draft) -> None:
        clock = asyncio.get_running_loop().time
        if draft._payer and (self._next_release or (self._places and self._places.is_crowded)):
            await draft._payer.admit(self._model)  # A call that is forbidden already need not wait to be told so.
        async with self._places.turn() if self._places else contextlib.nullcontext():
            deadline = clock() + request.max_wait_s
            while True:
                if self._next_release:
                    await self._wait_for_release(deadline)
                try:
                    return await self._inner.answer(request, draft)
                except ModelError as error:
                    if not (wait_s := rate_limit_s(error)):
                        raise
                    self._close(wait_s, error.message)
                    # Watchers have seen part of an answer, so only a retry can start afresh.
                    if draft._writer.progress:
                        raise

    async def _wait_for_release(self, deadline: float) -> None:
        loop = asyncio.get_running_loop()
        if self._opens_at <= deadline:
            self._queue.append(released := loop.create_future())
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(deadline):
                    await released
                    return
        wait_ms = max(math.ceil((self._opens_at - loop.time()) * 1000), 1)
        raise ModelError("transient", self._reason, retry_after_ms=wait_ms, status=429)

    def _close(self, wait_s: float, reason: str) -> None:
        loop = asyncio.get_running_loop()
        if self._next_release:
            self._next_release.cancel()
        else:
            logger.warning("Calls to the model %s wait for its rate limit to lift. %s", self._model.id, reason)
        # A server that keeps asking for tiny waits must not be called in a tight loop.
        self._opens_at = max(self._opens_at, loop.time() + max(wait_s, RELEASE_STEP_S))
        self._reason = reason
        self._next_release = loop.call_at(self._opens_at, self._release, 1)

    def _release(self, count: int) -> None:
        released = 0
        while self._queue and released < count:
            if not (waiter := self._queue.popleft()).done():  # It is done if its call was cancelled.
                waiter.set_result(None)
                released += 1
        loop = asyncio.get_running_loop()
        self._next_release = loop.call_later(RELEASE_STEP_S, self._release, 2 * count) if released == count else None
