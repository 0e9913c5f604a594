"""Calling a function in a child process, when its input could keep it busy for ever.

A pattern such as `(a+)+$`, or a damaged spreadsheet, can take years or all memory. No thread could be stopped in the
middle of that, and it may hold the interpreter's lock. A process can end itself when its time is up.
"""

import asyncio
import atexit
import faulthandler
import importlib
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from turnstream.agents.calling.containment import CallFailed, describe
from turnstream.agents.calling.threads import in_thread
from turnstream.pools import Pool
from turnstream.protocol.errors import CommandError

T = TypeVar("T")

PROCESSES = 4
MEMORY_BYTES = 2**30
MAX_WAIT_S = 60

_Process = subprocess.Popen[bytes]


class OverLimit(Exception):
    """The function ran out of time or memory."""


class ChildProcesses:
    """A few processes, started as they are needed. Importing the `preloaded` modules counts toward no time limit."""

    def __init__(self, preloaded: Sequence[str]) -> None:
        self._preloaded = preloaded
        self._idle: list[_Process] = []  # The last one used is used next, so most services start only one.
        self._places = Pool("processes", PROCESSES)
        atexit.register(self._stop_idle)

    async def call(self, function: Callable[..., T], *args: object, limit_s: float) -> T:
        """Call a module's function. One tenant or session never has all the processes.

        Raises the function's ValueError or CommandError, OverLimit, or CallFailed for any other failure.
        """
        try:
            async with asyncio.timeout(MAX_WAIT_S):
                place = await self._places.wait()
            with place:
                outcome: T | Exception = await self._ask((function, args, limit_s))
        except TimeoutError:
            raise CallFailed(f"No process came free in {MAX_WAIT_S} s. Try again later.") from None
        except OSError as error:
            raise CallFailed(f"A child process cannot be started: {error}") from None
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async def _ask(self, question: object) -> Any:
        process, is_new = self._take()
        try:
            outcome = await in_thread(lambda: _exchange(process, question, is_new=is_new))
        except BaseException:  # Also when cancelled, so that work which nobody awaits does not go on.
            process.kill()
            raise
        self._idle.append(process)
        return outcome

    def _take(self) -> tuple[_Process, bool]:
        while self._idle:
            if (process := self._idle.pop()).poll() is None:
                return process, False
            _stop(process)
        return subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__} as child; child.serve()", *self._preloaded],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            start_new_session=True,  # Ctrl-C is for the service, which may still have runs to finish.
        ), True

    def _stop_idle(self) -> None:
        while self._idle:
            _stop(self._idle.pop())


def _exchange(process: _Process, question: object, *, is_new: bool) -> Any:
    assert process.stdin and process.stdout
    if is_new and not any(line == b"ready\n" for line in process.stdout):
        _stop(process)
        raise OSError(f"{sys.executable} cannot run it. See the service's standard error.")
    try:
        pickle.dump(question, process.stdin)
        process.stdin.flush()
        return pickle.load(process.stdout)
    except (EOFError, OSError, pickle.UnpicklingError):
        _stop(process)
        raise OverLimit from None


def _stop(process: _Process) -> None:
    with suppress(OSError), process:
        process.kill()


def serve() -> None:
    """The child's own side. It ends with its standard input, and so with the service."""
    for module in sys.argv[1:]:
        importlib.import_module(module)
    with suppress(ImportError, ValueError, OSError):  # Not every system has these limits.
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    with open(os.devnull, "w") as nowhere, suppress(EOFError, BrokenPipeError):
        os.write(1, b"ready\n")
        while True:
            function, args, limit_s = pickle.load(sys.stdin.buffer)
            faulthandler.dump_traceback_later(limit_s, exit=True, file=nowhere)  # Its thread needs no lock.
            outcome = _outcome_of(function, args)
            faulthandler.cancel_dump_traceback_later()
            pickle.dump(outcome, sys.stdout.buffer)
            sys.stdout.buffer.flush()


def _outcome_of(function: Callable[..., object], args: Sequence[object]) -> object:
    try:
        return function(*args)
    except ValueError as error:
        return ValueError(str(error))
    except CommandError as error:
        return error
    except MemoryError:
        return OverLimit()
    except Exception as error:
        return CallFailed(describe(error))
