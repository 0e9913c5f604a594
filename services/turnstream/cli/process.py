"""Runs a command as a process should: signals, exit status, and errors without a traceback."""

import asyncio
import os
import signal
import sys
import threading
from argparse import Namespace
from contextlib import suppress

import nats.errors

from turnstream.cli.output import logs
from turnstream.cli.output.terminal import note
from turnstream.protocol.errors import TurnstreamError

_KILLED_BY_SIGNAL = 128  # Shells report this plus the signal's number.
_CLOSING_S = 3.0


def execute(args: Namespace) -> int:
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    logs.configure("warning")
    try:
        status = _run(args)
    except Exception as error:
        return _report(error)
    return status


def _run(args: Namespace) -> int:
    status = 1

    def exit_anyway() -> None:
        note("Exiting without waiting for a thread or task that a tool left running.")
        os._exit(status)

    # Closing the loop waits for its threads, and a tool that timed out in `asyncio.to_thread` may never leave its own.
    deadline = threading.Timer(_CLOSING_S, exit_anyway)
    try:
        with asyncio.Runner(loop_factory=_new_event_loop) as runner:
            command = runner.get_loop().create_task(_until_signalled(args))
            while not command.done():
                # asyncio stops the loop when any task raises these, such as one that a tool started. Whoever awaits
                # that task gets the exception too, so only that tool's call has to fail.
                with suppress(SystemExit, KeyboardInterrupt):
                    runner.get_loop().run_until_complete(command)
            status = command.result()
            sys.stdout.flush()
            deadline.start()
    finally:
        deadline.cancel()
    return status


def _new_event_loop() -> asyncio.AbstractEventLoop:
    try:
        import uvloop
    except ImportError:
        return asyncio.new_event_loop()
    return uvloop.new_event_loop()


async def _until_signalled(args: Namespace) -> int:
    """The first signal cancels the command, which then cleans up. A second ends the process at once."""
    command = asyncio.create_task(args.handler(args))
    received: list[int] = []

    def on_signal(number: int) -> None:
        if received:
            os._exit(_KILLED_BY_SIGNAL + number)
        received.append(number)
        command.cancel()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
    try:
        return await command or 0
    except asyncio.CancelledError:
        return _KILLED_BY_SIGNAL + received[0]


def _report(error: BaseException) -> int:
    match error:
        case ExceptionGroup():
            return _report(error.exceptions[0])
        case BrokenPipeError():
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits.
            return _KILLED_BY_SIGNAL + signal.SIGPIPE
        case TurnstreamError():
            note(str(error))
        case nats.errors.Error() | TimeoutError():
            note(f"A request to NATS failed ({str(error) or 'timeout'}). Check the server and this user's permissions.")
        case OSError(filename=str(filename)):
            note(f"{filename}: {error.strerror}.")
        case OSError():
            note(f"{error.strerror or error}.")
        case _:
            raise error  # A bug, whose traceback is wanted.
    return 1
