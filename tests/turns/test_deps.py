"""Deps that are entered around each call, as a transaction is."""

import asyncio
import sqlite3
import threading
from contextlib import asynccontextmanager, closing, contextmanager, nullcontext, suppress

import pytest

from tests.support.desk import seen
from tests.support.waiting import until
from turnstream import Hooks, SyncToolContext, ToolContext
from turnstream.agents.calling import containment
from turnstream.testing import Call


@pytest.fixture
def steps():
    return []


@pytest.fixture(params=["generator", "contextmanager", "async generator", "asynccontextmanager", "returned"])
def transaction(request, steps):
    """It swallows the call's error, and fails to commit if the session's metadata says so."""

    def plain(ctx):
        steps.append("begin")
        try:
            yield "connection"
        except BaseException as error:
            steps.append(f"rollback for {type(error).__name__}")
        else:
            if ctx.metadata.get("conflict") and "work" in steps:
                raise ValueError("The commit failed.")
            steps.append("commit")

    async def awaited(ctx):
        with contextmanager(plain)(ctx) as connection:
            yield connection

    return {
        "generator": plain,
        "contextmanager": contextmanager(plain),
        "async generator": awaited,
        "asynccontextmanager": asynccontextmanager(awaited),
        "returned": lambda ctx: contextmanager(plain)(ctx),
    }[request.param]


@pytest.mark.parametrize("sync", [True, False])
async def test_each_call_commits_or_rolls_back_before_its_result_is_logged(desk, transaction, steps, sync):
    def work(ctx: SyncToolContext, fail: bool = False):
        steps.append("work")
        if fail:
            raise KeyError("row")
        return ctx.deps

    async def work_async(ctx: ToolContext, fail: bool = False):
        return work(ctx, fail)

    function = work if sync else work_async
    calls = Call(function.__name__), Call(function.__name__, fail=True), "Done.", Call(function.__name__)
    session = await desk.start(*calls, tools=[function], deps=transaction)
    await session.run()
    assert steps[-6:] == ["begin", "work", "commit", "begin", "work", "rollback for KeyError"]
    assert [seen(request)[-1] for request in desk.model.requests[1:]] == ["connection", "KeyError('row')"]

    steps.clear()
    await session.set_metadata(metadata={"conflict": True})
    await session.run()
    ended = (await session.events("tool_execution_end"))[-1]
    assert (ended["isError"], seen(desk.model.requests[-1])[-1]) == (True, "The commit failed.")


async def test_an_aborted_call_rolls_back_even_if_it_swallows_its_cancellation(desk, transaction, steps):
    async def transfer():
        steps.append("half")
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()

    session = await desk.start(Call("transfer"), tools=[transfer], deps=transaction)
    await session.prompt(message="Go.")
    await until(lambda: "half" in steps)
    await session.abort(wait=True)

    assert steps[-2:] == ["half", "rollback for CancelledError"]


async def test_an_aborted_thread_keeps_its_deps_until_it_ends_and_then_rolls_back(
    desk, transaction, steps, monkeypatch
):
    monkeypatch.setattr(containment, "GRACE_S", 0.01)
    go_on = threading.Event()

    def transfer(ctx: SyncToolContext):
        steps.append("half")
        go_on.wait(30)
        steps.append(f"cancelled: {ctx.cancelled}")

    session = await desk.start(Call("transfer"), tools=[transfer], deps=transaction)
    await session.prompt(message="Go.")
    await until(lambda: "half" in steps)
    await session.abort(wait=True)
    go_on.set()

    await until(lambda: steps[-3:] == ["half", "cancelled: True", "rollback for CancelledError"])


def yielded(ctx):
    with closing(sqlite3.connect(":memory:")) as connection:
        yield connection


@pytest.mark.parametrize("database", [yielded, lambda ctx: closing(sqlite3.connect(":memory:"))])
async def test_plain_deps_share_the_thread_of_a_plain_tool_hook_or_function(desk, database):
    def query(ctx: SyncToolContext):
        return ctx.deps.execute("select 'found'").fetchone()[0]

    hooks = Hooks(post_tool_use=lambda ctx, call, reply: f"{reply.text}, {query(ctx)}")
    session = await desk.start(Call("query"), tools=[query], deps=database, hooks=hooks, instructions=query)
    await session.run()

    assert (desk.model.requests[1].system, seen(desk.model.requests[1])[-1]) == ("found", "found, found")


@pytest.mark.parametrize("wrap", [lambda client: client, nullcontext])
async def test_a_shared_client_is_handed_over_and_never_closed(desk, wrap):
    with closing(sqlite3.connect(":memory:")) as client:

        async def uses_it(ctx: ToolContext):
            return ctx.deps is client

        # To leave this connection as a context manager would commit.
        client.executescript("create table t(n); begin; insert into t values (1);")
        session = await desk.start(Call("uses_it"), tools=[uses_it], deps=lambda ctx: wrap(client))
        await session.run()

        assert (seen(desk.model.requests[1])[-1], client.in_transaction) == ("true", True)


async def test_deps_that_cannot_be_entered_fail_the_call_and_leave_an_advisory_hook_with_none(desk, steps):
    def away(ctx):
        raise ConnectionError("The database is away.")
        yield

    def work():
        steps.append("work")

    hooks = Hooks(run_end=lambda ctx, outcome: steps.append(ctx.deps))
    session = await desk.start(Call("work"), tools=[work], deps=away, hooks=hooks)
    await session.run()

    await until(lambda: steps == [None])
    assert seen(desk.model.requests[1])[-1] == "The database is away."
