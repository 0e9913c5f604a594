"""The tool itself, what the model is told of it, and the interpreters that it runs in."""

import sys
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from weakref import WeakKeyDictionary

import pydantic_monty as monty

from turnstream.agents.tools.common import GuardedTool
from turnstream.agents.tools.schemas import Schema
from turnstream.pools import Pool
from turnstream.protocol.tools import RUN_CODE, SEARCH_TOOLS, Tool, ToolContext, ToolReply, ToolSpec
from turnstream.protocol.wire import JsonObject
from turnstream.turns.code.script import Script
from turnstream.turns.code.signatures import function_names, signature
from turnstream.turns.execution import Execution

MAX_INTERPRETERS = 64
COMPUTE_S = 30
MEMORY_BYTES = 256 * 1024 * 1024
MAX_STOPS = 2_000_000
"""Calls, file operations and looks at the clock, in one script."""

_SCHEMA: JsonObject = {
    "type": "object",
    "properties": {"code": {"type": "string", "maxLength": 200_000}},
    "required": ["code"],
}

_ABOUT = f"""Run a Python script, to compute, or to call tools in a loop or in parallel. The result is what it prints, \
and its last expression. Nothing is kept from one script to the next.

It is a part of Python, with no network and no packages. It has asyncio (gather with no keywords, create_task, wait, \
sleep), base64, bisect, collections, copy, csv, dataclasses, datetime, decimal, functools, hashlib, itertools, json, \
math, pathlib, random, re, statistics, time and typing. It lacks io, string, operator, enum and asyncio.Semaphore. \
It may compute for {COMPUTE_S} s, in {MEMORY_BYTES >> 20} MB."""

_FILES = """open() and pathlib reach the session's files. Give no encoding: any is read, and a spreadsheet reads as \
CSV under a line with each sheet's name. What the script itself writes is saved only if it succeeds."""

_CALLS = """Each tool is an async function with keyword arguments. Use await at the top level, and gather a few dozen \
calls at a time. JSON arrives as dicts and lists. A call that fails raises RuntimeError. A call may wait for a \
person, and the script then goes on by itself."""

_ON_DEMAND = f"Tools that {SEARCH_TOOLS} finds are functions too, with _ in place of -."


class Sandbox:
    """The interpreters of one process. Each is a child process, which runs one script at a time."""

    def __init__(self, interpreters: monty.AsyncMonty) -> None:
        self._interpreters, self._turns = interpreters, Pool("scripts", MAX_INTERPRETERS)
        self._signatures: WeakKeyDictionary[Tool, tuple[str, str]] = WeakKeyDictionary()
        self.schema = Schema(_SCHEMA)

    def tool(self, tools: Mapping[str, Tool], *, has_files: bool) -> Tool:
        """`run_code`, for scripts that may call these tools."""
        functions = function_names(tools)
        shown = [
            self._signature(name, tools[tool]) for name, tool in functions.items() if not tools[tool].spec.on_demand
        ]
        parts = [
            _ABOUT,
            _FILES * has_files,
            _CALLS * bool(tools),
            "\n".join(shown),
            _ON_DEMAND * (SEARCH_TOOLS in tools),
        ]
        return RunCode(self, functions, "\n\n".join(filter(None, parts)))

    def _signature(self, function: str, tool: Tool) -> str:
        if (known := self._signatures.get(tool)) is None or known[0] != function:
            known = self._signatures[tool] = function, signature(function, tool)
        return known[1]

    @asynccontextmanager
    async def interpreter(self, seed: str) -> AsyncIterator[monty.AsyncMontySession]:
        async with (
            self._turns.turn(),
            self._interpreters.checkout(
                limits={"max_feed_duration_secs": COMPUTE_S, "max_memory": MEMORY_BYTES, "max_suspensions": MAX_STOPS},
                os_policy={"datetime": "call_host", "sleep": "call_host", "random_start": {"seed": seed}},
            ) as session,
        ):
            yield session


@asynccontextmanager
async def open_sandbox() -> AsyncIterator[Sandbox]:
    # Where it can be measured, only a script's own time counts, so that a busy machine does not fail a replay.
    async with monty.AsyncMonty(
        max_processes=MAX_INTERPRETERS,
        execution_clock="cpu" if sys.platform == "linux" else "wall",
        request_timeout=8 * COMPUTE_S,
    ) as interpreters:
        yield Sandbox(interpreters)


class RunCode(GuardedTool):
    durable = True

    def __init__(self, sandbox: Sandbox, functions: Mapping[str, str], description: str) -> None:
        self._sandbox, self._functions, self._schema = sandbox, functions, sandbox.schema
        self.spec = ToolSpec(name=RUN_CODE, description=description, schema=_SCHEMA)

    async def _run(self, args: JsonObject, ctx: ToolContext) -> ToolReply:
        assert isinstance(ctx, Execution)
        async with self._sandbox.interpreter(seed=ctx.idempotency_key) as session:
            return await Script(ctx, self._functions).run(session, args["code"])
