"""Answers for a worker whose event loop is blocked, so that its runs are not taken over and run twice.

The stand-in is a thread with a NATS connection of its own. It dies or freezes with its process, so a killed or stopped
worker is noticed as soon as it would be without one. It only says that a claim is held, and never writes.
"""

import asyncio
import logging
import sys
import threading
import traceback
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from time import monotonic

import nats.errors
from nats.aio.client import Client as Connection
from nats.aio.msg import Msg

from turnstream.bus.second_connection import connect_like
from turnstream.chores import start_chore

logger = logging.getLogger(__name__)

MAX_BLOCKED_S = 60.0
"""A loop that has not run for this long may never run again, so the stand-in lets other workers take over."""
_PULSE_S = 0.5
_STOP_S = 2.0


@asynccontextmanager
async def stand_in(nc: Connection, subject: str, answer: Callable[[bytes], bytes | None]) -> AsyncIterator[None]:
    """Also answer requests on `subject` from a thread. `answer` is called there, and returns None to stay silent."""
    thread = _StandIn(nc, subject, answer)
    pulse = start_chore(thread.keep_pulse)
    thread.start()
    try:
        yield
    finally:
        pulse.cancel()
        thread.stop()
        await asyncio.to_thread(thread.join, _STOP_S)


class _StandIn(threading.Thread):
    def __init__(self, nc: Connection, subject: str, answer: Callable[[bytes], bytes | None]) -> None:
        super().__init__(name="turnstream stand-in", daemon=True)
        self._worker_nc, self._subject, self._answer = nc, subject, answer
        self._worker_thread_id = threading.get_ident()
        self._pulse_at = monotonic()
        self._warned_of: float | None = None
        self._loop = asyncio.SelectorEventLoop()
        self._stopping = asyncio.Event()

    async def keep_pulse(self) -> None:
        """Runs on the worker's loop, and notes when the worker was last able to work."""
        while True:
            if self._worker_nc.is_connected:
                self._pulse_at = monotonic()
            await asyncio.sleep(_PULSE_S)

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._stopping.set)

    def run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve())

    async def _serve(self) -> None:
        nc = Connection()
        listening = asyncio.create_task(self._listen(nc))
        await self._stopping.wait()
        while listening.cancel():  # nats-py swallows a cancellation that comes at some points of connecting.
            await asyncio.wait([listening], timeout=0.1)
        with suppress(nats.errors.Error, OSError):
            await nc.close()

    async def _listen(self, nc: Connection) -> None:
        try:
            await connect_like(self._worker_nc, nc, "stand-in")
            await nc.subscribe(self._subject, cb=self._on_request)
        except (nats.errors.Error, OSError) as error:
            logger.warning("This worker has no stand-in, so it loses its runs if its event loop is blocked: %s", error)

    async def _on_request(self, message: Msg) -> None:
        # It answers even when the worker could. A loop that is blocked again and again runs, but answers too late.
        if self._worker_nc.is_closed or not message.reply or not (answer := self._answer(message.data)):
            return
        if monotonic() - (pulse_at := self._pulse_at) <= MAX_BLOCKED_S:
            await message.respond(answer)
        elif self._warned_of != pulse_at and self._worker_nc.is_connected:
            self._warned_of = pulse_at
            frames = traceback.extract_stack(sys._current_frames().get(self._worker_thread_id), limit=20)
            logger.warning(
                "The event loop has been blocked for over %g s, so other workers may take this one's runs. It is in %s",
                MAX_BLOCKED_S,
                " > ".join(f"{frame.name} ({frame.filename}:{frame.lineno})" for frame in frames),
            )
