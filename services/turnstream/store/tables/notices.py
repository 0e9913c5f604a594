"""Telling the fanout service of new events. One notice covers all that a session logs while it waits to be sent.

A notice that a crash loses is made up for by the sweep, which compares each log with its feed cursor.
"""

import asyncio
from collections.abc import Callable

AT_REST_S = 0.03
MID_RUN_S = 0.5


class Notices:
    def __init__(self, send: Callable[[str], object]) -> None:
        self._send_notice = send
        self.fill_here: Callable[[str], bool] | None = None
        """Set by this process's fanout service. It returns True if it takes the session, which then needs no notice."""
        self._timers: dict[str, tuple[float, asyncio.TimerHandle]] = {}

    def add(self, session_id: str, *, more_to_come: bool) -> None:
        loop = asyncio.get_running_loop()
        send_at = loop.time() + (MID_RUN_S if more_to_come else AT_REST_S)
        if waiting := self._timers.get(session_id):
            if waiting[0] <= send_at:
                return
            waiting[1].cancel()
        self._timers[session_id] = send_at, loop.call_at(send_at, self._send, session_id)

    @property
    def waiting(self) -> list[str]:
        return list(self._timers)

    def flush(self) -> None:
        for session_id in self.waiting:
            self._send(session_id)

    def _send(self, session_id: str) -> None:
        self._timers.pop(session_id)[1].cancel()
        if not (self.fill_here and self.fill_here(session_id)):
            self._send_notice(session_id)
