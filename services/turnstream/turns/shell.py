"""Runs a session's shell command in a process group of its own."""

import asyncio
import codecs
import os
import shutil
import signal
from contextlib import suppress

from turnstream.agents import Agent
from turnstream.engine.run import shell
from turnstream.protocol.errors import CommandError
from turnstream.protocol.events import BashExecutionUpdate, BashStarted
from turnstream.scheduling.claims import LaneClaim
from turnstream.store.tables.guards import Guard

KEPT_CHARS = 64_000
"""The end of the output, which is what is logged."""
STREAMED_CHARS = 1_000_000
_READ_BYTES = 8_192
_LAST_OUTPUT_S = 0.5


async def run_shell(claim: LaneClaim, agent: Agent, secret_variables: frozenset[str], guard: Guard) -> None:
    running = await claim.commit(lambda step: step.state.shell)
    assert running
    # A text may span two reads, so `before_log` can judge only the whole output.
    output = _Output(claim, running.started, streamed=not guard.before_log)
    exit_code = None
    try:
        if not agent.shell:
            raise PermissionError("this agent has no shell")
        async with asyncio.timeout(agent.shell_timeout_s):
            exit_code = await claim.unless_stopped(_execute(claim, running.started.command, secret_variables, output))
    except TimeoutError:
        output.add(f"\n[Stopped after {agent.shell_timeout_s:g} s.]")
    except OSError as error:
        output.add(f"[Not run: {error}.]")

    cancelled, truncated = exit_code is None, output.chars > KEPT_CHARS
    text = output.text
    if guard.before_log:
        try:  # The rest of a line that was cut would not be known for what it is.
            text = await guard.value(text.partition("\n")[2] if truncated and "\n" in text[:-1] else text, "result")
        except CommandError:
            text = "[The output was withheld, since it did not pass the before_log hook.]"
    await claim.commit(lambda step: shell.finish(step, text, exit_code, cancelled=cancelled, truncated=truncated))


class _Output:
    def __init__(self, claim: LaneClaim, started: BashStarted, *, streamed: bool) -> None:
        self._log, self._started, self._streamed = claim.log, started, streamed
        self.text, self.chars = "", 0

    def add(self, delta: str) -> None:
        if delta and self._streamed and self.chars < STREAMED_CHARS:
            log = self._log
            log.announce_live(
                BashExecutionUpdate(
                    session_id=log.session_id, time=log.clock(), after=log.state.seq, id=self._started.id, delta=delta
                )
            )
        self.text, self.chars = (self.text + delta)[-KEPT_CHARS:], self.chars + len(delta)

    async def read(self, stream: asyncio.StreamReader) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        while data := await stream.read(_READ_BYTES):
            self.add(decoder.decode(data))
        self.add(decoder.decode(b"", final=True))


async def _execute(claim: LaneClaim, command: str, secret_variables: frozenset[str], output: _Output) -> int:
    environment = {
        name: value
        for name, value in os.environ.items()
        if name not in secret_variables and not name.endswith("_API_KEY")
    }
    await claim.confirm()
    # A pipe of our own, since asyncio would also wait for every background job that inherits one of its.
    read_end, write_end = os.pipe()
    stream = asyncio.StreamReader()
    with open(read_end, "rb", buffering=0) as pipe:
        try:
            process = await asyncio.create_subprocess_exec(
                shutil.which("bash") or "sh",
                "-c",
                command,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=write_end,
                stderr=write_end,
                env=environment,
                start_new_session=True,
            )
        finally:
            os.close(write_end)
        try:
            transport, _ = await asyncio.get_running_loop().connect_read_pipe(
                lambda: asyncio.StreamReaderProtocol(stream), pipe
            )
        except BaseException:
            _kill_group(process.pid)
            raise
        reader = asyncio.create_task(output.read(stream))
        try:
            return await process.wait()
        finally:
            _kill_group(process.pid)
            await asyncio.wait([reader], timeout=_LAST_OUTPUT_S)
            reader.cancel()
            transport.close()
            await process.wait()


def _kill_group(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
