import asyncio
import concurrent.futures
import datetime
import functools
import subprocess
import sys
import threading
from typing import Annotated, Literal

import pydantic
import pytest

from tests.support.waiting import until
from turnstream.agents import GuestGone, SyncToolContext, tool
from turnstream.protocol.errors import ConfigError
from turnstream.protocol.tools import ToolContext
from turnstream.testing import RecordingContext


class Address(pydantic.BaseModel):
    city: str


@tool
async def add(a: int, b: int = 1) -> int:
    """Add two numbers."""
    return a + b


async def run(function, /, **args):
    return await RecordingContext().run(function, **args)


def test_the_signature_is_the_schema_and_leaves_out_the_context():
    @tool(name="ship_it", approval=True, approval_timeout_s=60, at_most_once=True, timeout_s=5)
    def ship(
        order: Annotated[int, pydantic.Field(description="Its number.")],
        ctx: "ToolContext",
        speed: Literal["slow", "fast"] = "slow",
        boxes: int = pydantic.Field(default=1, gt=0),
    ) -> "OnlyForTypeCheckers":  # noqa: F821
        """Ship an order."""

    spec = ship.spec
    assert (spec.name, spec.description) == ("ship_it", "Ship an order.")
    assert (spec.approval, spec.approval_timeout_s, spec.at_most_once, spec.timeout_s) == (True, 60, True, 5)
    assert spec.schema == {
        "type": "object",
        "properties": {
            "order": {"type": "integer", "description": "Its number."},
            "speed": {"type": "string", "enum": ["slow", "fast"], "default": "slow"},
            "boxes": {"type": "integer", "exclusiveMinimum": 0, "default": 1},
        },
        "required": ["order"],
        "additionalProperties": False,
    }


async def test_a_tool_can_still_be_called_as_a_function():
    assert await add(2, b=3) == 5
    assert add.__name__ == "add"


async def test_arguments_arrive_as_their_types_whatever_they_are_named():
    def deliver(to: Address, day: datetime.date, schema: str, model_config: int, _hidden: bool, self: int = 0):
        return [to.city, day.weekday(), schema, model_config, _hidden, self]

    reply = await run(deliver, to={"city": "Oslo"}, day="2024-01-01", schema="s", model_config=1, _hidden=True, self=2)
    assert reply.text == '["Oslo",0,"s",1,true,2]'


async def test_bad_arguments_are_each_named_and_the_tool_does_not_run():
    reply = await run(add, b="many", c=3)
    assert reply.is_error
    assert reply.text == await add.check({"b": "many", "c": 3})
    assert all(f"- {name}: " in reply.text for name in "abc")
    assert await add.check({"a": 1}) is None


async def test_methods_partials_and_wrapped_functions_are_tools():
    class Shop:
        async def price(self, item: str):
            return f"{item}: 3"

    def query(sql: str, database: str):
        return f"{sql} on {database}"

    async def greet(name: str, ctx: ToolContext):
        await ctx.progress("greeting")
        return f"hello {name}"

    bound = functools.partial(query, database="main")
    assert (await run(Shop().price, item="tea")).text == "tea: 3"
    assert (await run(bound, sql="q")).text == "q on main"
    assert (await run(bound, sql="q", database="other")).is_error
    assert (await run(functools.wraps(greet)(lambda **args: greet(**args)), name="Ada")).text == "hello Ada"


def takes_a_lock(lock: threading.Thread): ...
def takes_the_unknown(thing: "Missing"): ...  # noqa: F821
def yields():
    yield 1


@pytest.mark.parametrize(
    ("define", "named"),
    [
        (lambda: tool(takes_a_lock), "Thread"),
        (lambda: tool(takes_the_unknown), "Missing"),
        (lambda: tool(yields), "ctx.progress"),
        (lambda: tool(lambda: 1), "letters, digits"),
        (lambda: tool("name"), "by keyword"),
        (lambda: tool(timeout_s=0)(yields), "timeout_s"),
        (lambda: tool(aproval=True)(yields), "Did you mean 'approval'"),
    ],
)
def test_a_tool_that_cannot_work_is_refused_where_it_is_defined(define, named):
    with pytest.raises(ConfigError, match=named):
        define()


@pytest.mark.parametrize("sync", [True, False])
@pytest.mark.parametrize(
    ("error", "text"),
    [
        (RuntimeError("boom"), "boom"),
        (ValueError(), "ValueError"),
        (KeyError("id"), "KeyError('id')"),
        (TimeoutError("the database is slow"), "the database is slow"),
        (ExceptionGroup("group", [OSError("disk")]), "disk"),
        (SystemExit(2), "status 2"),
        (StopIteration(), "StopIteration"),
        (asyncio.CancelledError(), "cancelled"),
    ],
)
async def test_whatever_a_tool_raises_is_an_error_reply(error, text, sync):
    def fail():
        raise error

    async def fail_async():
        fail()

    reply = await run(fail if sync else fail_async)
    assert reply.is_error
    assert text in reply.text


async def test_a_slow_tool_times_out():
    @tool(timeout_s=0.01)
    async def stuck():
        await asyncio.Event().wait()

    reply = await run(stuck)
    assert (reply.is_error, reply.text) == (True, "Timed out after 0.01 s.")


async def test_cancellation_and_a_gone_guest_pass_through():
    started = asyncio.Event()

    async def stuck():
        started.set()
        await asyncio.Event().wait()

    async def orphan():
        raise GuestGone

    call = asyncio.create_task(run(stuck))
    await started.wait()
    call.cancel()
    with pytest.raises(asyncio.CancelledError):
        await call
    with pytest.raises(GuestGone):
        await run(orphan)


async def test_hundreds_of_sync_tools_run_at_once():
    everyone = threading.Barrier(300)

    @tool
    def meet():
        return everyone.wait(timeout=30)

    replies = await asyncio.gather(*(run(meet) for _ in range(300)))
    assert sorted(int(reply.text) for reply in replies) == list(range(300))


async def test_a_sync_tool_uses_its_context_without_await():
    def work(ctx: SyncToolContext):
        ctx.progress(ctx.idempotency_key)
        ctx.append_entry("note", ctx.metadata)
        return ctx.call("add", a=2)

    ctx = RecordingContext(tools=[add], metadata={"user": 7}, idempotency_key="k")
    assert (await ctx.run(work)).text == "3"
    assert ([update.text for update in ctx.updates], ctx.entries) == (["k"], [("note", {"user": 7})])


async def test_a_cancelled_sync_tool_is_woken_and_writes_nothing_more():
    started, stopped = asyncio.Event(), []

    async def stuck():
        started.set()
        await asyncio.Event().wait()

    def work(ctx: SyncToolContext):
        for step in (lambda: ctx.call("stuck"), lambda: ctx.append_entry("late", 1)):
            try:
                step()
            except concurrent.futures.CancelledError:
                stopped.append(ctx.cancelled)

    ctx = RecordingContext(tools=[stuck])
    call = asyncio.create_task(ctx.run(work))
    await started.wait()
    call.cancel()
    await until(lambda: stopped == [True, True])
    assert ctx.entries == []


def test_a_stuck_sync_tool_does_not_block_exit_and_optional_libraries_stay_unloaded():
    program = """
import asyncio, sys, threading
from turnstream.agents import tool
from turnstream.testing import RecordingContext

@tool(timeout_s=0.01)
def stuck():
    threading.Event().wait()

print(asyncio.run(RecordingContext().run(stuck)).text, {"jsonschema", "mcp"} & set(sys.modules))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("Timed out after 0.01 s. set()\n", "")
