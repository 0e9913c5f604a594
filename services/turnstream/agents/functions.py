"""Python functions as tools."""

import asyncio
import concurrent.futures
import functools
import inspect
import typing
from collections.abc import Callable, Coroutine
from typing import Annotated, Any, Generic, ParamSpec, TypeVar, Unpack, overload

import pydantic
from pydantic.json_schema import GenerateJsonSchema

from turnstream.agents.calling import call, describe, is_async
from turnstream.agents.tools import GuardedTool, ToolOptions, ToolSettings
from turnstream.protocol.errors import ConfigError
from turnstream.protocol.messages import ToolResult
from turnstream.protocol.tools import ToolContext, ToolReply
from turnstream.protocol.wire import JsonObject, encode

P = ParamSpec("P")
R = TypeVar("R")


class SyncToolContext:
    """`ToolContext` for a sync tool, which runs in a thread: the same members, without `await`.

    A thread cannot be stopped from outside. Once the call is aborted or has timed out, `cancelled` is true and
    the methods raise `concurrent.futures.CancelledError`.
    """

    def __init__(self, ctx: ToolContext) -> None:
        self.session_id = ctx.session_id
        self.run_id = ctx.run_id
        self.tool_call_id = ctx.tool_call_id
        self.idempotency_key = ctx.idempotency_key
        self.metadata = ctx.metadata
        self.traceparent = ctx.traceparent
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

    def _wait(self, start: Callable[[], Coroutine[Any, Any, R]]) -> R:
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


class FunctionTool(GuardedTool, Generic[P, R]):
    """A function with a schema. Calling it calls the function."""

    def __init__(self, function: Callable[P, R], name: str | None = None, **options: Unpack[ToolOptions]) -> None:
        if not callable(function):
            raise ConfigError("@tool takes a function. Give options by keyword, as in @tool(name=...).")
        original = function.func if isinstance(function, functools.partial) else function
        functools.update_wrapper(self, original, updated=())
        settings = ToolSettings(
            name=getattr(original, "__name__", type(original).__name__) if name is None else name,
            description=inspect.getdoc(original) or "",
            **options,
        )
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ConfigError(f"The tool {settings.name!r} yields. Return its result, and use ctx.progress on the way.")
        self._function = function
        try:
            self._arguments, self._context_names = _read_signature(function, original)
            schema = self._arguments.model_json_schema(schema_generator=_Untitled)
        except (pydantic.PydanticUserError, NameError, TypeError, ValueError) as error:
            raise ConfigError(
                f"The signature of the tool {settings.name!r} gives no schema: {describe(error).split('. ')[0]}. "
                "Use named parameters of types that pydantic can read from JSON, defined at the top of the module."
            ) from None
        del schema["title"]
        self.spec = settings.spec(schema)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._function(*args, **kwargs)

    def check(self, args: JsonObject) -> str | None:
        try:
            self._parse(args)
        except pydantic.ValidationError as error:
            return self._invalid((detail["loc"], detail["msg"]) for detail in error.errors())
        except Exception as error:  # A user's validator may raise anything.
            return self._invalid([((), describe(error))])
        return None

    def _parse(self, args: JsonObject) -> dict[str, Any]:
        parsed = self._arguments.model_validate_json(encode(args))
        return {field.alias or key: getattr(parsed, key) for key, field in self._arguments.model_fields.items()}

    async def _run(self, args: JsonObject, ctx: ToolContext) -> Any:
        if is_async(self._function):
            return await call(self._function, **self._parse(args), **dict.fromkeys(self._context_names, ctx))
        sync_ctx = SyncToolContext(ctx)
        try:
            return await call(self._function, **self._parse(args), **dict.fromkeys(self._context_names, sync_ctx))
        finally:
            sync_ctx._end()


@overload
def tool(
    function: Callable[P, R], /, *, name: str | None = None, **options: Unpack[ToolOptions]
) -> FunctionTool[P, R]: ...
@overload
def tool(
    *, name: str | None = None, **options: Unpack[ToolOptions]
) -> Callable[[Callable[P, R]], FunctionTool[P, R]]: ...
def tool(
    function: Callable[..., Any] | None = None, /, *, name: str | None = None, **options: Unpack[ToolOptions]
) -> Any:
    """Make a function a tool. Its signature is the schema, and its docstring the description.

    `approval` makes each call wait for a person's yes, for up to `approval_timeout_s`.
    `at_most_once` reports a call that a crash interrupted as unknown, instead of running it again.
    """
    if function is None:
        return lambda function: FunctionTool(function, name, **options)
    return FunctionTool(function, name, **options)


class _Untitled(GenerateJsonSchema):
    """Titles repeat the names, and cost tokens in every request."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _read_signature(
    function: Callable[..., Any], original: Callable[..., Any]
) -> tuple[type[pydantic.BaseModel], list[str]]:
    """The model of the arguments, and the names of the parameters that take the context."""
    namespace = getattr(
        inspect.unwrap(original if inspect.isroutine(original) else type(original).__call__), "__globals__", {}
    )
    # What a partial binds is the program's choice, and not for the model to see or override.
    bound = function.keywords if isinstance(function, functools.partial) else {}
    fields: dict[str, Any] = {}
    context_names = []
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name in bound:
            continue
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"{parameter.name} cannot be passed by name")
        hint = _resolve(parameter, namespace)
        if any(choice in (ToolContext, SyncToolContext) for choice in (hint, *typing.get_args(hint))):
            context_names.append(parameter.name)
            continue
        default = ... if parameter.default is parameter.empty else parameter.default
        # Under an alias, a parameter may have a name that pydantic keeps for itself, such as `schema`.
        fields[f"field_{position}"] = (Annotated[hint, pydantic.Field(alias=parameter.name)], default)
    config = pydantic.ConfigDict(extra="forbid")
    return pydantic.create_model("Arguments", __config__=config, **fields), context_names


def _resolve(parameter: inspect.Parameter, namespace: dict[str, Any]) -> Any:
    # One at a time, so that a return type imported only for type checkers does no harm.
    def holder() -> None: ...

    holder.__annotations__ = {"hint": Any if parameter.annotation is parameter.empty else parameter.annotation}
    contexts = {"ToolContext": ToolContext, "SyncToolContext": SyncToolContext}
    return typing.get_type_hints(holder, contexts | namespace, include_extras=True)["hint"]
