"""Python functions as tools."""

import asyncio
import concurrent.futures
import functools
import inspect
import types
import typing
from collections.abc import Awaitable, Callable
from typing import Any, Generic, ParamSpec, TypeVar, Unpack, overload

import pydantic

from turnstream.agents.calling.containment import describe, when_call_is_over
from turnstream.agents.calling.deps import with_deps
from turnstream.agents.calling.starting import confirm_start, may_start, report_form
from turnstream.agents.calling.threads import RunInThread, call, is_async
from turnstream.agents.tools.common import GuardedTool, ToolOptions, ToolSettings
from turnstream.agents.tools.results import as_reply, form_of
from turnstream.agents.tools.signatures import GivenSignature, Signature
from turnstream.folders.files import SyncFiles
from turnstream.protocol.commands import TimerOptions
from turnstream.protocol.errors import ConfigError
from turnstream.protocol.messages import ToolResult
from turnstream.protocol.tools import Defer, DepsT, ToolContext, ToolReply
from turnstream.protocol.wire import JsonObject

P = ParamSpec("P")
R = TypeVar("R")


class SyncToolContext(Generic[DepsT]):
    """`ToolContext` for a sync tool, which runs in a thread: the same members, without `await`.

    A thread cannot be stopped from outside. Once the call is aborted or has timed out, `cancelled` is true and
    the methods raise `concurrent.futures.CancelledError`.
    """

    def __init__(self, ctx: ToolContext[DepsT]) -> None:
        self.deps = ctx.deps
        self.session_id = ctx.session_id
        self.run_id = ctx.run_id
        self.tool_call_id = ctx.tool_call_id
        self.idempotency_key = ctx.idempotency_key
        self.wait_id = ctx.wait_id
        self.metadata = ctx.metadata
        self.tenant = ctx.tenant
        self.traceparent = ctx.traceparent
        self.files = SyncFiles(lambda use: self._wait(lambda: use(ctx.files)))
        self.cancelled = False
        self._ctx = ctx
        self._loop = asyncio.get_running_loop()
        self._steps: set[asyncio.Task[Any]] = set()

    def progress(self, update: str | ToolResult) -> None:
        self._wait(lambda: self._ctx.progress(update))

    def call(self, name: str, /, **args: Any) -> ToolReply:
        return self._wait(lambda: self._ctx.call(name, **args))

    def append_entry(self, custom_type: str, data: Any) -> None:
        self._wait(lambda: self._ctx.append_entry(custom_type, data))

    def schedule(self, timer_id: str, message: str, **options: Unpack[TimerOptions]) -> int:
        return self._wait(lambda: self._ctx.schedule(timer_id, message, **options))

    def unschedule(self, timer_id: str) -> None:
        self._wait(lambda: self._ctx.unschedule(timer_id))

    def _start(self, function: Callable[[], R]) -> R:
        while not may_start(self._ctx):  # The thread may have been long in starting.
            self._wait(lambda: confirm_start(self._ctx))
        return function()

    def _wait(self, start: Callable[[], Awaitable[R]]) -> R:
        async def step() -> R:
            task = asyncio.current_task()
            if self.cancelled or task is None:
                raise asyncio.CancelledError
            self._steps.add(task)
            task.add_done_callback(self._steps.discard)
            return await start()

        if self.cancelled:
            raise concurrent.futures.CancelledError
        return asyncio.run_coroutine_threadsafe(step(), self._loop).result()

    def _end(self) -> None:
        self.cancelled = True
        for step in self._steps:
            step.cancel()


class FunctionOptions(ToolOptions, total=False):
    description: str
    schema: JsonObject
    durable: bool


class FunctionTool(GuardedTool, Generic[P, R]):
    """A function with a schema. Calling it calls the function."""

    def __init__(self, function: Callable[P, R], name: str | None = None, **options: Unpack[FunctionOptions]) -> None:
        if not callable(function):
            raise ConfigError("@tool takes a function. Give options by keyword, as in @tool(name=...).")
        original = function.func if isinstance(function, functools.partial) else function
        functools.update_wrapper(self, original, updated=())
        fields: dict[str, Any] = {"description": inspect.getdoc(original) or "", **options}
        schema, self.durable = fields.pop("schema", None), bool(fields.pop("durable", False))
        name = getattr(original, "__name__", type(original).__name__) if name is None else name
        settings = ToolSettings(name=name, **fields)
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ConfigError(f"The tool {settings.name!r} yields. Return its result, and use ctx.progress on the way.")
        if self.durable and not is_async(function):
            raise ConfigError(f"The durable tool {name!r} must be an `async def`, since a thread cannot be stopped.")
        if self.durable and settings.at_most_once:
            raise ConfigError(f"The durable tool {name!r} runs again. Put at_most_once on the tools that it calls.")
        self._function, self._options = function, options
        self._signature = _derived(function, name) if schema is None else _given(function, name, schema)
        self.spec = settings.spec(self._signature.schema)

    def __get__(self, instance: object, owner: type | None = None) -> "FunctionTool[..., R]":
        """`@tool` on a method gives each instance a tool that is bound to it."""
        if instance is None or list(inspect.signature(self._function).parameters)[:1] != ["self"]:
            return self
        return FunctionTool(types.MethodType(self._function, instance), self.spec.name, **self._options)

    @functools.cached_property
    def returns(self) -> JsonObject | None:  # type: ignore[override]
        try:
            hint = typing.get_type_hints(self._function)["return"]
            if {hint, *typing.get_args(hint)} & {ToolReply, ToolResult, Defer}:
                return None
            return pydantic.TypeAdapter(hint).json_schema(mode="serialization")
        except (KeyError, NameError, TypeError, pydantic.PydanticUserError):
            return None

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._function(*args, **kwargs)

    async def check(self, args: JsonObject) -> str | None:
        if isinstance(self._signature, GivenSignature) and (problems := await self._signature.checker.check(args)):
            return self._invalid(problems)
        try:
            self._signature.bind(args, None)
        except pydantic.ValidationError as error:
            return self._invalid((detail["loc"], detail["msg"]) for detail in error.errors())
        except BaseException as error:  # A user's validator may raise anything.
            return self._invalid([((), describe(error))])
        return None

    async def _run(self, args: JsonObject, ctx: ToolContext) -> ToolReply:
        def reply_of(value: Any) -> ToolReply:
            report_form(ctx, form_of(value, reply := as_reply(value)))
            return reply

        async def work(deps: Any, run: RunInThread) -> ToolReply:
            ctx.deps = deps
            sync_ctx = None if is_async(self._function) else SyncToolContext(ctx)
            positional, keywords = self._signature.bind(args, sync_ctx or ctx)
            bound = functools.partial(self._function, *positional, **keywords)
            if sync_ctx:
                when_call_is_over(sync_ctx._end)
            await confirm_start(ctx)
            return await call(functools.partial(sync_ctx._start, bound) if sync_ctx else bound, reply_of, run)

        return await with_deps(ctx.deps, work)


def _derived(function: Callable[..., Any], name: str) -> Signature:
    try:
        return Signature(function, (ToolContext, SyncToolContext))
    except (pydantic.PydanticUserError, NameError, TypeError, ValueError) as error:
        raise ConfigError(
            f"The signature of the tool {name!r} gives no schema: {describe(error).split('. ')[0]}. "
            "Use types that pydantic can read from JSON, and define them before the tool."
        ) from None


def _given(function: Callable[..., Any], name: str, schema: object) -> GivenSignature:
    if not isinstance(schema, dict):
        raise ConfigError(f"The schema of the tool {name!r} must be a dict, such as a model's model_json_schema().")
    try:
        return GivenSignature(function, (ToolContext, SyncToolContext), schema)
    except ValueError as error:
        raise ConfigError(f"The schema of the tool {name!r} cannot be used. {error}.") from None
    except TypeError as error:
        raise ConfigError(f"The tool {name!r} does not fit its schema: {error}. Have it take **arguments.") from None


@overload
def tool(
    function: Callable[P, R], /, *, name: str | None = None, **options: Unpack[FunctionOptions]
) -> FunctionTool[P, R]: ...
@overload
def tool(
    *, name: str | None = None, **options: Unpack[FunctionOptions]
) -> Callable[[Callable[P, R]], FunctionTool[P, R]]: ...
def tool(
    function: Callable[..., Any] | None = None, /, *, name: str | None = None, **options: Unpack[FunctionOptions]
) -> Any:
    """Make a function a tool. Its signature is the schema, and its docstring the description.

    `schema` and `description` replace those. With `schema`, the function gets the model's JSON, by keyword.
    `approval` makes each call wait for a person's yes, for up to `approval_timeout_s`.
    `at_most_once` reports a call that a crash interrupted as unknown, instead of running it again.
    `durable` lets the tool's own calls wait. It then runs again from the top, and is given their logged results.
    `on_demand` keeps the tool out of the model's requests until `search_tools` has found it.
    """
    if function is None:
        return lambda function: FunctionTool(function, name, **options)
    return FunctionTool(function, name, **options)
