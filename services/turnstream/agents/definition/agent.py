"""The definition of an agent."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Generic, Self, TypeGuard

from nats.aio.client import Client as Nats
from pydantic import Field, PlainValidator, field_validator, model_validator
from typing_extensions import TypeVar

from turnstream.agents.calling.context import ContextFunction, SessionContext
from turnstream.agents.calling.threads import accepts
from turnstream.agents.definition.capabilities import Capability, Tools, as_tool, each
from turnstream.agents.definition.hooks import Hooks
from turnstream.agents.definition.toolbox import Toolbox, open_toolbox
from turnstream.agents.definition.versions import checked_version
from turnstream.agents.mcp.server import McpServer
from turnstream.agents.tools.output import Output
from turnstream.agents.tools.remote import RemoteTool
from turnstream.agents.tools.results import plain_json
from turnstream.agents.tools.waiting_tools import ASK_USER
from turnstream.engine.policy import DEFAULT_RESERVE_TOKENS
from turnstream.protocol.errors import ConfigError
from turnstream.protocol.files import FILE_TOOLS
from turnstream.protocol.messages import QueueMode, ThinkingLevel
from turnstream.protocol.subjects import Subjects
from turnstream.protocol.tools import FINAL_RESULT, RUN_CODE, SEARCH_TOOLS, GuestDefinition, Tool
from turnstream.protocol.wire import JsonObject, valid_text
from turnstream.providers import AnyModel
from turnstream.settings import ListOf, Name, Seconds, Settings, repeated

if TYPE_CHECKING:
    from typing_extensions import TypeForm

OutputT = TypeVar("OutputT", default=Any)


def _as_model(value: object) -> object:
    if value is None or isinstance(value, AnyModel) or (isinstance(value, str) and value):
        return value
    raise ValueError('Give a name, such as "anthropic/ID" or that of a [models] table, a Model or a Provider')


def is_function(choice: object) -> TypeGuard[ContextFunction]:
    return callable(choice) and not isinstance(choice, AnyModel | type)


def _as_function(value: object) -> object:
    if not (callable(value) and accepts(value, 1)):
        raise ValueError("Give a function that takes (ctx)")
    return value


def _as_own_model(value: object) -> object:
    return _as_function(value) if is_function(value) else _as_model(value)


def _as_instructions(value: object) -> object:
    if not (isinstance(value, str) or callable(value)):
        raise ValueError("Give text, or a function that takes (ctx)")
    return value if isinstance(value, str) else _as_function(value)


def _as_version(value: object) -> object:
    if callable(value):
        return _as_function(value)
    return None if value is None else checked_version(value)


def _as_deps(value: object) -> object:
    return None if value is None else _as_function(value)


def _as_memory(value: object) -> object:
    if value is None or (isinstance(value, str) and value):
        return value
    if not callable(value):
        raise ValueError('Give the metadata key that says whose memory it is, such as "user", or a function of (ctx)')
    return _as_function(value)


def _as_fallback(value: object) -> object:
    return _as_model(value or "")  # Only an agent's own model may be None.


def _as_capability(value: object) -> Capability | McpServer:
    if isinstance(value, Capability | McpServer):
        return value
    raise ValueError(f"Give a Capability or an McpServer, not a {type(value).__name__}")


def _as_hooks(value: object) -> tuple[Hooks, ...]:
    hooks = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not all(isinstance(item, Hooks) for item in hooks):
        raise ValueError("Give Hooks, as in Hooks(pre_tool_use=function), or a list of them")
    return hooks


ModelChoice = Annotated[str | AnyModel | None, PlainValidator(_as_model)]
ModelFunction = Callable[[SessionContext], str | AnyModel | Awaitable[str | AnyModel]]
InstructionsFunction = Callable[[SessionContext], str | Awaitable[str | None] | None]
MemoryFunction = Callable[[SessionContext], str | int | Awaitable[str | int | None] | None]
VersionFunction = Callable[[SessionContext], str | Awaitable[str]]
Count = Annotated[int, Field(gt=0)]
Amount = Annotated[int, Field(ge=0)]


class Retry(Settings):
    """A transient model failure is tried again after a delay that doubles each time, varied by `jitter`.

    With `for_s`, that goes on for so long after the first failure, whatever `max_retries` is.
    """

    max_retries: Amount = 3
    for_s: Seconds | None = None
    base_delay_ms: Amount = 2_000
    max_delay_ms: Amount = 300_000
    jitter: Annotated[float, Field(ge=0, le=1)] = 0.2


class Compaction(Settings):
    """Older messages are summarised, by `model` or else the session's, when under `reserve_tokens` are left."""

    enabled: bool = True
    reserve_tokens: Amount = DEFAULT_RESERVE_TOKENS
    keep_recent_tokens: Amount = 20_000
    model: ModelChoice = None


class Budget(Settings):
    """What one run, and a whole session, may use together with all that descends from it. None is no limit."""

    run_tokens: Count | None = None
    run_cost: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    session_tokens: Count | None = None


class Agent(Settings, Generic[OutputT]):
    """Instructions, a default model, tools, capabilities and hooks, under a name.

    With no `model`, a hosted agent uses "demo" and a guest uses its host's. While the model is failing or refuses
    the account, those in `fallback` are asked, in order. `subagents` names the agents that it may hand tasks to, each
    of which it knows by its `description`. With `output_type` or `output_schema`, its answers are data of that shape.

    `memory` is the metadata key whose value says which sessions share the folder `/memory`.

    `instructions`, `model`, `version`, `memory` and `deps` may be functions, sync or async, of a `SessionContext`. One
    that raises, or takes longer than `function_timeout_s`, fails that run.
    """

    name: Name
    model: Annotated[str | AnyModel | ModelFunction | None, PlainValidator(_as_own_model)] = None
    fallback: Annotated[Sequence[str | AnyModel], each(_as_fallback)] = ()
    description: str = ""
    version: Annotated[str | VersionFunction | None, PlainValidator(_as_version)] = None
    record_requests: bool = False
    instructions: Annotated[str | InstructionsFunction, PlainValidator(_as_instructions)] = ""
    deps: Annotated[ContextFunction | None, PlainValidator(_as_deps)] = None
    function_timeout_s: Seconds = 30
    if TYPE_CHECKING:
        output_type: TypeForm[OutputT] = None  # type: ignore[assignment]
    else:
        output_type: Any = None
    output_schema: JsonObject | None = None
    tools: Tools = ()
    capabilities: Annotated[Sequence[Capability | McpServer], each(_as_capability)] = ()
    hooks: Annotated[Hooks | Sequence[Hooks], PlainValidator(_as_hooks)] = ()
    subagents: ListOf[Name] = ()
    ask_user: bool = False
    code: bool = False
    workspace: bool = False
    skills: ListOf[Annotated[Path, Field(strict=False)]] = ()
    memory: Annotated[str | MemoryFunction | None, PlainValidator(_as_memory)] = None
    client_tools: bool = False
    thinking_level: ThinkingLevel = "off"
    steering_mode: QueueMode = "all"
    follow_up_mode: QueueMode = "one-at-a-time"
    shell: bool = False
    shell_timeout_s: Seconds = 600
    max_turns: Count = 100
    allow_incomplete: bool = False
    retry: Retry = Field(default_factory=Retry)
    compaction: Compaction = Field(default_factory=Compaction)
    budget: Budget = Field(default_factory=Budget)

    @field_validator("output_type")
    @classmethod
    def _has_a_schema(cls, kind: object) -> object:
        if isinstance(kind, dict | str):
            raise ValueError("Give a type, such as a pydantic model. A JSON Schema goes in output_schema")
        if kind is not None:
            Output.of_type(kind)
        return kind

    @field_validator("output_schema")
    @classmethod
    def _is_a_schema(cls, schema: JsonObject | None) -> JsonObject | None:
        return None if schema is None else Output(plain_json(schema)).schema

    @model_validator(mode="before")
    @classmethod
    def _folders_bring_a_workspace(cls, given: Any) -> Any:
        if not (isinstance(given, dict) and (key := next(filter(given.get, ("skills", "memory")), None))):
            return given
        if given.get("workspace") is False:
            raise ValueError(f"The model reads its {key} as files. Take out `workspace = false`, or `{key}`")
        return {"workspace": True} | given

    @model_validator(mode="after")
    def _names_are_distinct(self) -> Self:
        if self.output_type is not None and self.output_schema is not None:
            raise ValueError("Give output_type or output_schema, not both")
        if FINAL_RESULT in tool_names(self) and output_of(self):
            raise ValueError(f"An agent with typed output has a tool named {FINAL_RESULT} already. Rename yours")
        if self.name in self.subagents:
            raise ValueError("An agent cannot be its own sub-agent. Take it out of `subagents`, or add a second agent")
        if self.workspace and (name := repeated(tool_names(self))) in FILE_TOOLS:
            raise ValueError(f"An agent with a workspace has a tool named {name} already. Rename yours")
        if name := repeated(tool_names(self)):
            raise ValueError(f"Two tools are named {name!r}. Drop one, or rename it with tool(function, name=...)")
        if name := repeated(server.name for server in mcp_servers(self)):
            raise ValueError(f"Two MCP servers are named {name!r}. Rename one")
        return self

    @contextlib.asynccontextmanager
    async def _as_guest(
        self, nc: Nats, subjects: Subjects
    ) -> AsyncIterator[tuple[GuestDefinition, Mapping[str, Tool]]]:
        """For the client, which cannot import this package."""
        if self.deps or callable(self.instructions) or is_function(self.model) or callable(self.version):
            raise ConfigError(
                f"The guest {self.name!r} cannot have functions for instructions, model, version or deps. "
                "Host it, or make an Agent with the values for this run."
            )
        if any(callable(server.headers) for server in mcp_servers(self)):
            raise ConfigError(f"The guest {self.name!r} cannot have a function for headers. Give this run's values.")
        if not isinstance(self.model, str | None):
            raise ConfigError(f"The guest {self.name!r} cannot bring a Model. Name one that the host has configured.")
        if self.fallback:
            raise ConfigError(f"The guest {self.name!r} has a fallback, which would not be used. Put it on the host.")
        if self.subagents or self.ask_user:
            raise ConfigError(
                f"The guest {self.name!r} cannot have sub-agents or ask_user. Host it, and name it instead."
            )
        if self.workspace:
            raise ConfigError(f"The guest {self.name!r} cannot bring a workspace. Set it on the host agent.")
        if self.hooks:
            raise ConfigError(f"The guest {self.name!r} has hooks, which would not run. Put them on the host agent.")
        async with toolbox_of(self, nc, subjects) as toolbox:
            tools = await toolbox.tools()
            if self.code or any(tool.durable for tool in tools.values()):
                raise ConfigError(f"The guest {self.name!r} cannot have code or durable tools. Host it, and name it.")
            definition = GuestDefinition(
                name=self.name,
                instructions=instructions_of(self),
                tools=[tool.spec for tool in tools.values()],
                model=self.model,
                thinking_level=self.thinking_level if "thinking_level" in self.model_fields_set else None,
            )
            yield definition, tools


def instructions_of(agent: Agent, computed: str = "") -> str:
    """`computed` is what the agent's function gave, if it has one."""
    own = computed if callable(agent.instructions) else agent.instructions
    parts = [own, *(capability.instructions for capability in agent.capabilities)]
    return valid_text("\n\n".join(part for part in parts if part.strip()))


def output_of(agent: Agent) -> Output | None:
    if agent.output_type is not None:
        return Output.of_type(agent.output_type)
    return None if agent.output_schema is None else Output(agent.output_schema)


def mcp_servers(agent: Agent) -> list[McpServer]:
    return [capability for capability in agent.capabilities if isinstance(capability, McpServer)]


def toolbox_of(agent: Agent, nc: Nats, subjects: Subjects) -> contextlib.AbstractAsyncContextManager[Toolbox]:
    return open_toolbox(declared_tools(agent), mcp_servers(agent), nc, subjects)


def tool_names(agent: Agent) -> list[str]:
    names = [*(tool.spec.name for tool in declared_tools(agent)), *[ASK_USER] * agent.ask_user, *agent.subagents]
    names += FILE_TOOLS if agent.workspace else ()
    names += [RUN_CODE] * agent.code
    return [*names, SEARCH_TOOLS] if has_tools_on_demand(agent) else names


def has_tools_on_demand(agent: Agent) -> bool:
    specs = (tool.spec for tool in declared_tools(agent))
    return any(spec.on_demand for spec in specs) or any(server.on_demand for server in mcp_servers(agent))


def may_have_tool(agent: Agent, name: str) -> bool:
    """Whether the agent declares it, or it could be one of a server whose tools differ from user to user."""
    prefixes = tuple(f"{server.name}__"[:55] for server in mcp_servers(agent) if callable(server.headers))
    return name in tool_names(agent) or name.startswith(prefixes)


def declared_tools(agent: Agent) -> list[Tool | RemoteTool]:
    lists = [
        agent.tools,
        *(capability.tools for capability in agent.capabilities if isinstance(capability, Capability)),
    ]
    return [as_tool(tool) for tools in lists for tool in tools]
