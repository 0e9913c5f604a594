"""Living with gevent, which turns a thread into a greenlet that shares its real thread with the whole application."""

import asyncio
import sys
from typing import Any


class _Forked(BaseException):
    pass


class LoopRunner:
    """Runs an event loop in the calling thread, which may be a greenlet.

    asyncio records the running loop for each real thread, so every other greenlet would seem to be in async code, where
    Django refuses to query and `asyncio.run` to start. So the record is swapped whenever our greenlet runs or pauses.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._greenlet: Any = None

    def run_forever(self) -> None:
        greenlet = sys.modules.get("greenlet")
        if greenlet and greenlet.getcurrent().parent is not None:  # A real thread's own greenlet has no parent.
            self._greenlet, self._others_loop = greenlet.getcurrent(), asyncio._get_running_loop()
            asyncio._set_running_loop(None)
            self._earlier_tracer = greenlet.settrace(self._on_switch)
        try:
            self._loop.run_forever()
        except _Forked:
            self._greenlet.parent.switch()  # It never comes back. `threading` has forgotten it, and fails if it ends.

    def stop_after_fork(self) -> None:
        """Unlike a thread, a greenlet goes on in the child, where it would read what is sent to the parent."""
        if self._greenlet is not None and (gevent := sys.modules.get("gevent")):
            gevent.kill(self._greenlet, _Forked)

    def _on_switch(self, event: str, greenlets: tuple[Any, Any]) -> None:
        origin, target = greenlets
        if origin is self._greenlet:
            asyncio._set_running_loop(self._others_loop)
        elif target is self._greenlet:
            self._others_loop = asyncio._get_running_loop()
            asyncio._set_running_loop(self._loop)
        if self._earlier_tracer:
            self._earlier_tracer(event, greenlets)
