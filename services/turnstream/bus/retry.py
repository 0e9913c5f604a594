"""How long, and how often, a call to JetStream is tried."""

import asyncio
from time import monotonic

from turnstream.protocol.errors import CommandError

RETRY_FOR_S = 15.0
"""Longer than a leader election, which takes up to 8 s."""


class RetryDeadline:
    """Paces the attempts at one call, and ends them."""

    def __init__(self, seconds: float = RETRY_FOR_S) -> None:
        self._deadline = monotonic() + seconds
        self._pause_s = 0.01

    @property
    def passed(self) -> bool:
        return monotonic() > self._deadline

    async def pause(self, cause: object) -> None:
        """Wait before the next attempt, or raise if there is to be none."""
        if self.passed:
            raise CommandError(
                "unavailable", f"JetStream did not answer ({cause}). Check the NATS server, and send the request again."
            )
        await asyncio.sleep(self._pause_s)
        self._pause_s = min(self._pause_s * 2, 0.5)
