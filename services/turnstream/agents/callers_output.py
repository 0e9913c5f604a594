"""Output whose schema came with a prompt, and is therefore checked in a process of its own.

A pattern such as `(a+)+$`, or references that branch, can make one check take years. No thread could be stopped in the
middle of it, and a pattern would hold the interpreter's lock. A process can end itself when its time is up.
"""

import atexit
import faulthandler
import functools
import os
import queue
import subprocess
import sys
from contextlib import suppress
from typing import NamedTuple

import msgspec

from turnstream.agents.calling import CallFailed
from turnstream.agents.output import Output, spec_for
from turnstream.agents.threads import in_thread
from turnstream.engine.answers import Answer
from turnstream.engine.outputs import Reader, Reading
from turnstream.protocol.errors import CommandError
from turnstream.protocol.messages import ToolCall, text_of
from turnstream.protocol.tools import FINAL_RESULT
from turnstream.protocol.wire import JsonObject, encode

CHECK_S = 5.0
MAX_CHECKERS = 4
_CHECKER_BYTES = 2**30


class CallersOutput:
    def __init__(self, schema: JsonObject) -> None:
        self.schema, self.spec = schema, spec_for(schema)

    async def reader_for(self, answer: Answer) -> Reader | None:
        """The engine cannot wait, so all that it may ask about this answer is checked beforehand."""
        calls = [block for block in answer.content if isinstance(block, ToolCall)]
        offers: list[str | JsonObject] = [call.arguments for call in calls if call.name == FINAL_RESULT]
        if not calls:
            offers = [text_of(answer.content)]
        if answer.failure or not offers:
            return None
        try:
            readings = await _check(self.schema, offers)
        except (CommandError, CallFailed) as error:
            readings = [Reading(problem=f"The output could not be checked. {error}")] * len(offers)
        return _Checked(offers, readings)


async def check_output_schema(schema: JsonObject) -> None:
    await _check(schema, [])


class _Checked:
    def __init__(self, offers: list[str | JsonObject], readings: list[Reading]) -> None:
        self._readings = dict(zip(map(encode, offers), readings, strict=True))

    def from_arguments(self, args: JsonObject) -> Reading:
        return self._readings[encode(args)]

    def from_text(self, text: str) -> Reading:
        [reading] = self._readings.values()
        return reading


class _Question(NamedTuple):
    schema: JsonObject
    offers: list[str | JsonObject]
    limit_s: float


async def _check(schema: JsonObject, offers: list[str | JsonObject]) -> list[Reading]:
    try:
        line = await in_thread(lambda: _ask(encode(_Question(schema, offers, CHECK_S))))
    except (OSError, CallFailed) as error:
        raise CommandError("unavailable", f"The process that checks `outputSchema` failed: {error}") from None
    if not line:
        cause = f"Checking it takes over {CHECK_S:g} s, or too much memory. Simplify it, above all its patterns"
    elif isinstance(reply := _replies.decode(line), list):
        return reply
    else:
        cause = reply
    raise CommandError("invalid_request", f"`outputSchema` cannot be used. {cause}.")


_replies: msgspec.json.Decoder[list[Reading] | str] = msgspec.json.Decoder(list[Reading] | str)

# None stands for a checker that has not been started. The last one used is used next, so most services start only one.
_checkers: "queue.LifoQueue[subprocess.Popen[bytes] | None]" = queue.LifoQueue()
for _ in range(MAX_CHECKERS):
    _checkers.put(None)


def _ask(question: bytes) -> bytes:
    """The reply of a checker, once one is free. It is empty if the checker's time or memory ran out."""
    checker, line = _checkers.get(), b""
    try:
        if checker and checker.poll() is not None:
            _stop(checker)
            checker = None
        checker = checker or _start()
        assert checker.stdin and checker.stdout
        checker.stdin.write(question + b"\n")
        checker.stdin.flush()
        line = checker.stdout.readline()
        return line if line.endswith(b"\n") else b""
    finally:
        if not line.endswith(b"\n"):
            _stop(checker)
            checker = None
        _checkers.put(checker)


def _start() -> "subprocess.Popen[bytes]":
    checker = subprocess.Popen(
        [sys.executable, "-P", "-c", f"import {__name__} as checker; checker.serve()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        start_new_session=True,  # Ctrl-C is for the service, which may still have runs to finish.
    )
    assert checker.stdout
    if not any(line == b"ready\n" for line in checker.stdout):
        _stop(checker)
        raise OSError(f"{sys.executable} cannot run it. See the service's standard error.")
    return checker


def _stop(checker: "subprocess.Popen[bytes] | None") -> None:
    if checker:
        with suppress(OSError), checker:
            checker.kill()


@atexit.register
def _stop_idle_checkers() -> None:
    while not _checkers.empty():
        _stop(_checkers.get())


def serve() -> None:
    """The checker's own side. It ends with its standard input, and so with the service."""
    output_of = functools.lru_cache(maxsize=256)(lambda schema: Output(msgspec.json.decode(schema)))
    output_of(b"{}")  # Imports do not count toward the first check's time.
    with suppress(ImportError, ValueError, OSError):  # Not every system has this limit.
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (_CHECKER_BYTES, _CHECKER_BYTES))
    with open(os.devnull, "w") as nowhere:
        os.write(1, b"ready\n")
        for line in sys.stdin.buffer:
            schema, offers, limit_s = msgspec.json.decode(line, type=_Question)
            faulthandler.dump_traceback_later(limit_s, exit=True, file=nowhere)  # Its thread needs no lock.
            reply: list[Reading] | str
            try:
                output = output_of(encode(schema))
                reply = [
                    output.from_text(one) if isinstance(one, str) else output.from_arguments(one) for one in offers
                ]
            except ValueError as error:
                reply = str(error)
            faulthandler.cancel_dump_traceback_later()
            sys.stdout.buffer.write(encode(reply) + b"\n")
            sys.stdout.buffer.flush()
