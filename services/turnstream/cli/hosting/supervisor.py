"""`turnstream serve --processes N`: runs N copies of the services, and keeps them running."""

import asyncio
import logging
import os
import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic

from turnstream.protocol.errors import CommandError

_log = logging.getLogger(__name__)

CHILD_VARIABLE = "TURNSTREAM_SUPERVISED"
"""Set in each child: the descriptor of its line to the supervisor, then that of the HTTP socket if there is one."""

_MAX_RESTART_DELAY_S = 30.0
_HEALTHY_AFTER_S = 10.0


async def supervise(count: int, arguments: Sequence[str], listener: socket.socket | None) -> None:
    """Until cancelled, which drains every child. A child that cannot start the first time ends them all."""
    async with asyncio.TaskGroup() as group:
        for number in range(1, count + 1):
            group.create_task(_keep_running(number, arguments, listener))


async def _keep_running(number: int, arguments: Sequence[str], listener: socket.socket | None) -> None:
    delay_s, has_served = 0.0, False
    while True:
        began_at = monotonic()
        served, status = await _run_child(arguments, listener)
        if not (has_served := has_served or served):
            raise CommandError("failed", f"Process {number} could not start. Its own message is above.")
        delay_s = 0 if monotonic() - began_at > _HEALTHY_AFTER_S else min(2 * delay_s or 0.25, _MAX_RESTART_DELAY_S)
        _log.warning("Process %d ended with status %d, and starts again in %g s.", number, status, delay_s)
        await asyncio.sleep(delay_s)


async def _run_child(arguments: Sequence[str], listener: socket.socket | None) -> tuple[bool, int]:
    """Returns whether it came to serve, and its exit status."""
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            descriptors = [theirs.fileno(), *([listener.fileno()] if listener else [])]
            child = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "turnstream", *arguments),
                env=os.environ | {CHILD_VARIABLE: " ".join(map(str, descriptors))},
                pass_fds=descriptors,
                start_new_session=True,  # Ctrl-C would reach it twice, and a second signal stops it at once.
            )
        try:
            status = await child.wait()
        except asyncio.CancelledError:
            with suppress(ProcessLookupError):
                child.terminate()
            await child.wait()
            raise
        with suppress(BlockingIOError):
            return bool(ours.recv(1, socket.MSG_DONTWAIT)), status
        return False, status


class Supervised:
    """A child's side. `listener` is the HTTP socket that all the children share."""

    def __init__(self, variable: str) -> None:
        self._line, *shared = (socket.socket(fileno=int(descriptor)) for descriptor in variable.split())
        self.listener = shared[0] if shared else None
        for each in (self._line, *shared):
            each.set_inheritable(False)  # A tool's own processes must not keep them open.

    def report_serving(self) -> None:
        """From now on this process also ends with its supervisor, even one that is killed."""
        with suppress(OSError):
            self._line.send(b".")
        asyncio.get_running_loop().add_reader(self._line, signal.raise_signal, signal.SIGKILL)
