"""Capabilities: instructions, tools and slash commands that travel together."""

import functools
import inspect
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Generic, ParamSpec, TypeVar, overload

from pydantic import PlainValidator

from turnstream.agents.calling.containment import CallFailed, guarded
from turnstream.agents.calling.threads import accepts, call
from turnstream.agents.tools.functions import tool
from turnstream.agents.tools.remote import RemoteTool
from turnstream.agents.tools.results import plain_json
from turnstream.protocol.errors import CommandError, ConfigError
from turnstream.protocol.limits import MAX_RESULT_BYTES
from turnstream.protocol.replies import SlashCommandInfo
from turnstream.protocol.tools import GuestGone, Tool
from turnstream.protocol.wire import JsonObject, clip, encode
from turnstream.secrecy import SECRETS
from turnstream.settings import Name, Seconds, Settings

log = logging.getLogger(__name__)

P = ParamSpec("P")
R = TypeVar("R")


@dataclass(frozen=True)
class CommandContext:
    """The session that a slash command runs for, with its metadata and tenant."""

    session_id: str
    metadata: JsonObject
    tenant: str | None = None


class CommandSettings(Settings):
    name: Name
    timeout_s: Seconds


class SlashCommand(Generic[P, R]):
    """A function that users run as `/name args`. Calling it calls the function."""

    def __init__(self, function: Callable[P, R], name: str | None, timeout_s: float) -> None:
        if not callable(function):
            raise ConfigError("@command takes a function. Give options by keyword, as in @command(name=...).")
        functools.update_wrapper(self, function, updated=())
        settings = CommandSettings(name=name or getattr(function, "__name__", ""), timeout_s=timeout_s)
        counts = [count for count in (2, 1, 0) if accepts(function, count)]
        if not counts:
            raise ConfigError(f"The command {settings.name!r} must take (), (args) or (args, ctx).")
        self.info = SlashCommandInfo(name=settings.name, description=inspect.getdoc(function) or "")
        self._function: Callable[..., R] = function
        self._count, self._timeout_s = counts[0], settings.timeout_s

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._function(*args, **kwargs)

    async def execute(self, args: str, ctx: CommandContext) -> Any:
        """The output as plain JSON, or `CommandError`."""
        function = functools.partial(self._function, *(args, ctx)[: self._count])
        try:
            return await guarded(lambda: call(function, _output), f"The command /{self.info.name}", self._timeout_s)
        except (CallFailed, GuestGone) as failure:
            log.info("/%s failed.", self.info.name, exc_info=failure.__cause__, extra={"session_id": ctx.session_id})
            raise CommandError("failed", f"/{self.info.name} failed: {clip(str(failure), 2_000)}") from None


def _output(value: Any) -> Any:
    output = plain_json(value)
    if len(data := encode(output)) > MAX_RESULT_BYTES:
        raise ValueError(f"Its output is larger than {MAX_RESULT_BYTES:,} bytes.")
    return SECRETS.remove(output) if SECRETS.may_be_in(data) else output


@overload
def command(function: Callable[P, R], /, *, name: str | None = None, timeout_s: float = ...) -> SlashCommand[P, R]: ...
@overload
def command(*, name: str | None = None, timeout_s: float = ...) -> Callable[[Callable[P, R]], SlashCommand[P, R]]: ...
def command(function: Callable[..., Any] | None = None, /, *, name: str | None = None, timeout_s: float = 20) -> Any:
    """Make a function a slash command. It takes `()`, `(args: str)` or `(args: str, ctx: CommandContext)`."""
    if function is None:
        return lambda function: SlashCommand(function, name, timeout_s)
    return SlashCommand(function, name, timeout_s)


def as_tool(value: object) -> Tool | RemoteTool:
    if isinstance(value, Tool | RemoteTool):
        return value
    if callable(value) and not isinstance(value, type | SlashCommand):
        return tool(value)
    raise ValueError(f"Give a function, a @tool or a RemoteTool, not a {type(value).__name__}")


def as_command(value: object) -> SlashCommand[..., Any]:
    if isinstance(value, SlashCommand):
        return value
    if callable(value) and not isinstance(value, type | Tool):
        return command(value)
    raise ValueError(f"Give a function or a @command, not a {type(value).__name__}")


def each(convert: Callable[[Any], Any]) -> PlainValidator:
    """Validate a list item by item, into a tuple."""

    def validate(values: object) -> tuple[Any, ...]:
        if not isinstance(values, list | tuple):
            raise ValueError("Give a list")
        return tuple(map(convert, values))

    return PlainValidator(validate)


Tools = Annotated[Sequence[Tool | RemoteTool | Callable[..., Any]], each(as_tool)]


class Capability(Settings):
    """What an agent gains by listing it: its instructions are added to the agent's, and so are its tools."""

    instructions: str = ""
    tools: Tools = ()
    commands: Annotated[Sequence[Callable[..., Any]], each(as_command)] = ()
    name: str | None = None
