"""What every kind of tool shares: its options, and the promise that a call ends in a clean reply."""

import asyncio
import concurrent.futures
import logging
from abc import abstractmethod
from collections.abc import Iterable
from typing import TypedDict

from turnstream.agents.calling.containment import CallFailed, guarded
from turnstream.agents.tools.results import error_reply
from turnstream.agents.tools.schemas import Schema, listed
from turnstream.engine.run.work import Superseded
from turnstream.protocol.errors import CommandError
from turnstream.protocol.tools import Tool, ToolContext, ToolReply, ToolSpec
from turnstream.protocol.wire import JsonObject
from turnstream.settings import Name, Seconds, Settings

log = logging.getLogger(__name__)

_NOT_THE_TOOLS_FAULT = (CallFailed, CommandError, Superseded, asyncio.CancelledError, concurrent.futures.CancelledError)


class ToolOptions(TypedDict, total=False):
    timeout_s: float
    approval: bool
    approval_timeout_s: float | None
    at_most_once: bool
    on_demand: bool


class ToolSettings(Settings):
    name: Name
    description: str
    timeout_s: Seconds = 300
    approval: bool = False
    approval_timeout_s: Seconds | None = None
    at_most_once: bool = False
    on_demand: bool = False

    def spec(self, schema: JsonObject) -> ToolSpec:
        return ToolSpec(schema=schema, **self.model_dump())


class GuardedTool(Tool):
    _schema: Schema | None = None

    async def check(self, args: JsonObject) -> str | None:
        problems = await self._schema.check(args) if self._schema else None
        return self._invalid(problems) if problems else None

    async def invoke(self, args: JsonObject, ctx: ToolContext) -> ToolReply:
        if problem := await self.check(args):
            return error_reply(problem)
        timeout_s = None if self.durable else self.spec.timeout_s  # The worker times what lies between its calls.
        try:
            return await guarded(lambda: self._run(args, ctx), f"The tool {self.spec.name}", timeout_s)
        except CallFailed as failure:
            # A traceback is for the tool's author. It says nothing about a server that is away, or a lost claim.
            cause = None if isinstance(failure.__cause__, _NOT_THE_TOOLS_FAULT) else failure.__cause__
            log.info("The tool %s failed.", self.spec.name, exc_info=cause, extra={"session_id": ctx.session_id})
            return error_reply(str(failure))

    @abstractmethod
    async def _run(self, args: JsonObject, ctx: ToolContext) -> ToolReply:
        """Do the work, with arguments that passed `check`, and return what `as_reply` makes of it. It may raise."""

    def _invalid(self, problems: Iterable[tuple[Iterable[object], str]]) -> str:
        """Word the mistakes in a call's arguments, each given as a path and a message."""
        return listed(f"Invalid arguments for {self.spec.name}:", problems, "arguments")
