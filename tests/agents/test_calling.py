"""Tools, hooks and slash commands that misbehave."""

import asyncio
import contextvars
import itertools
import sqlite3
import subprocess
import sys
import threading
import time

import anyio
import pytest

from tests.support.waiting import until
from turnstream.agents import Block, CommandContext, HookContext, HookRunner, Hooks, command, tool
from turnstream.agents.calling import containment
from turnstream.agents.tools import results
from turnstream.protocol.errors import CommandError
from turnstream.protocol.messages import ToolCall
from turnstream.testing import RecordingContext

HOOK_CONTEXT = HookContext("s", "r", "a", {})
CALL = ToolCall(id="c", name="t", arguments={})


@pytest.fixture(autouse=True)
def short_grace(monkeypatch):
    monkeypatch.setattr(containment, "GRACE_S", 0.02)


async def run(function):
    return await RecordingContext().run(function)


async def failure_as_tool(function, timeout_s=30):
    reply = await run(tool(function, name="t", timeout_s=timeout_s))
    return reply.is_error and reply.text


async def failure_as_hook(function, timeout_s=30):
    runner = HookRunner.of(Hooks(pre_tool_use=function, timeout_s=timeout_s))
    _, verdict = await runner.pre_tool_use(HOOK_CONTEXT, CALL)
    return isinstance(verdict, Block) and verdict.reason


async def failure_as_command(function, timeout_s=30):
    with pytest.raises(CommandError) as caught:
        await command(function, name="c", timeout_s=timeout_s).execute("", CommandContext("s", {}))
    return caught.value.message


in_each_role = pytest.mark.parametrize("failure_of", [failure_as_tool, failure_as_hook, failure_as_command])


class Odd(BaseException):
    pass


class Unspeakable(Exception):
    def __repr__(self):
        raise SystemExit

    __str__ = __repr__


ERRORS = [
    SystemExit(3),
    SystemExit(Unspeakable()),
    KeyboardInterrupt(),
    asyncio.CancelledError(),
    GeneratorExit(),
    StopIteration(),
    MemoryError(),
    Odd(),
    Unspeakable(),
    KeyError(Unspeakable()),
    BaseExceptionGroup("group", [KeyboardInterrupt(), Odd()]),
    ValueError("x" * 1_000_000),
]


@in_each_role
async def test_whatever_is_raised_and_wherever_it_is_that_calls_error(failure_of):
    for error in ERRORS:

        def directly(*_):
            raise error  # noqa: B023

        async def awaited(*_):
            directly()

        async def in_a_task_of_its_own(*_):
            await asyncio.gather(awaited())

        async def in_a_task_group(*_):
            async with asyncio.TaskGroup() as group:
                await group.create_task(awaited())

        async def in_its_result(*_):
            return {"rows": (directly() for _ in "a")}

        # asyncio itself stops the loop for an exit in another task. The `turnstream` command then starts it again.
        in_tasks = () if isinstance(error, SystemExit | KeyboardInterrupt) else (in_a_task_of_its_own, in_a_task_group)
        for function in (directly, awaited, in_its_result, *in_tasks):
            assert 0 < len(await failure_of(function)) < 200_000


@in_each_role
async def test_cancelling_its_own_task_fails_only_the_call(failure_of):
    async def cancels_itself(*_):
        asyncio.current_task().cancel()
        await asyncio.sleep(0)

    assert await failure_of(cancels_itself)
    assert not asyncio.current_task().cancelling()


@in_each_role
async def test_a_value_with_no_end_or_no_form_is_that_calls_error(failure_of, monkeypatch):
    monkeypatch.setattr(results, "MAX_VALUE_ITEMS", 1_000)
    monkeypatch.setattr(results, "MAX_VALUE_CHARS", 10_000)
    doubling = []
    for _ in range(60):
        doubling = [doubling, doubling]
    for value in (itertools.count(), doubling, "x" * 10_001, 10**10_000, Unspeakable()):
        assert await failure_of(lambda *_: {"value": value})  # noqa: B023


class Stubborn:
    def __init__(self):
        self.started, self.released = asyncio.Event(), asyncio.Event()

    async def __call__(self, *_):
        self.started.set()
        while not self.released.is_set():
            try:  # noqa: SIM105
                await self.released.wait()
            except asyncio.CancelledError:
                pass


@in_each_role
async def test_ignoring_cancellation_defeats_neither_a_timeout_nor_an_abort(failure_of, caplog):
    stubborn = Stubborn()
    assert await failure_of(stubborn, timeout_s=0.01)
    stubborn.started.clear()
    aborted = asyncio.create_task(failure_of(stubborn))
    await stubborn.started.wait()
    aborted.cancel()
    with pytest.raises(asyncio.CancelledError):
        await aborted
    assert caplog.text.count("was abandoned") == 2
    stubborn.released.set()


async def test_a_tool_is_refused_while_too_many_of_its_calls_are_abandoned(monkeypatch):
    monkeypatch.setattr(containment, "MAX_ABANDONED", 1)
    stubborn = Stubborn()
    clinging = tool(stubborn, name="clinging", timeout_s=0.01)
    assert "Timed out" in (await run(clinging)).text
    assert "It did not run" in (await run(clinging)).text
    assert (await run(tool(lambda: "fine", name="other"))).text == "fine"
    stubborn.released.set()

    async def runs_again():
        return not (await run(clinging)).is_error

    await until(runs_again)


def test_a_call_that_never_stops_does_not_keep_the_process_from_exiting():
    program = """
import asyncio
from turnstream.agents import calling, tool
from turnstream.testing import RecordingContext

calling.GRACE_S = 0.05

async def for_ever():
    while True:
        try:
            await asyncio.sleep(60)
        except:
            pass

async def tidy():
    try:
        await asyncio.sleep(60)
    finally:
        await asyncio.sleep(0)
        print("tidied")

@tool(timeout_s=0.01)
async def stubborn():
    global background
    background = asyncio.create_task(tidy())
    await for_ever()

print(asyncio.run(RecordingContext().run(stubborn)).text)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (0, "tidied\nTimed out after 0.01 s.\n")
    assert "The tool stubborn did not stop" in done.stderr


def test_the_command_outlives_an_exit_in_a_task_that_a_tool_started():
    program = """
import argparse, asyncio, os, signal, sys
from turnstream.cli.process import execute
from turnstream.testing import RecordingContext

async def leave():
    sys.exit(3)

async def parallel():
    await asyncio.gather(leave())

async def command(args):
    print((await RecordingContext().run(parallel)).text)
    os.kill(os.getpid(), signal.SIGTERM)
    await asyncio.Event().wait()

sys.exit(execute(argparse.Namespace(handler=command)))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (143, "It exited with status 3.\n")


async def test_a_call_leaves_the_loops_task_factory_alone():
    async def factory():
        return asyncio.get_running_loop().get_task_factory() is None

    assert (await run(factory)).text == "true"


async def test_a_tool_that_blocks_the_loop_is_named_and_keeps_its_result(monkeypatch, caplog):
    monkeypatch.setattr(containment, "BLOCKING_S", 0.02)

    async def fetch():
        time.sleep(0.02)
        return "fetched"

    @tool(timeout_s=0.01)
    async def directly():
        return await fetch()

    assert (await run(directly)).text == "fetched"
    assert "The tool directly blocked the event loop" in caplog.text


@pytest.mark.parametrize("sync", [True, False])
async def test_a_lazy_result_is_read_off_the_loop_and_no_further_once_the_call_is_over(sync):
    may_go_on, readers = threading.Event(), []

    def pages():
        while True:
            readers.append(threading.current_thread())
            may_go_on.wait(30)
            yield "page"

    async def pages_async():
        return {"pages": pages()}

    call = asyncio.create_task(run(tool((lambda: pages()) if sync else pages_async, name="t")))
    await until(lambda: readers)
    call.cancel()
    await asyncio.wait([call])
    may_go_on.set()
    await until(lambda: not readers[0].is_alive())
    assert len(readers) == 1


async def test_a_cursor_is_read_in_the_thread_that_made_it():
    def rows():
        return sqlite3.connect(":memory:").execute("select 1, 'a'")

    assert (await run(rows)).text == '[[1,"a"]]'


async def test_a_tool_may_use_anyio_and_sees_the_variables_that_a_hook_set():
    user = contextvars.ContextVar("user")

    async def sign_in(ctx, call):
        user.set("ada")

    async def whoami():
        async with anyio.create_task_group() as group:
            group.start_soon(anyio.sleep_forever)
            with anyio.move_on_after(0.001):
                await anyio.sleep_forever()
            group.cancel_scope.cancel()
        return user.get()

    assert not await failure_as_hook(sign_in)
    assert (await run(whoami)).text == "ada"
