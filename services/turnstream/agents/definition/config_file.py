"""Reading a configuration file."""

import importlib
import operator
import sys
import tomllib
import traceback
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import pydantic

from turnstream.agents.calling.containment import describe
from turnstream.agents.definition.agent import Agent
from turnstream.agents.definition.config import Config, Storage, Tenants, Workers
from turnstream.agents.mcp.server import McpServer
from turnstream.agents.mcp.variables import expand
from turnstream.agents.tools.common import ToolOptions
from turnstream.agents.tools.functions import tool
from turnstream.agents.tools.remote import RemoteTool
from turnstream.protocol.errors import ConfigError
from turnstream.providers import Model
from turnstream.settings import Settings, SettingsError, suggestion

T = TypeVar("T")
Table = dict[str, Any]


class _Sections(Settings):
    models: dict[str, Table] = pydantic.Field(default={})
    agents: dict[str, Table] = pydantic.Field(default={})
    tools: dict[str, Table] = pydantic.Field(default={})
    mcp: dict[str, Table] = pydantic.Field(default={})
    storage: Storage = pydantic.Field(default_factory=Storage)
    workers: Workers = pydantic.Field(default_factory=Workers)
    tenants: Tenants = pydantic.Field(default_factory=Tenants)


def load_config(path: Path | None) -> Config:
    """Read a TOML file, importing what it names. With no file, or no agents in it, the demo agent is hosted."""
    if path is None:
        return Config.of([_demo_agent()])
    try:
        return _read(tomllib.loads(Path(path).read_text(encoding="utf-8-sig")), Path(path).resolve().parent)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Check the path of the configuration file.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid TOML: {error}. Correct it there; text needs quotes.") from None
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def _demo_agent() -> Agent:
    async def add(a: int, b: int) -> int:
        """Add two numbers."""
        return a + b

    return Agent(name="default", tools=[tool(add)])


def _read(document: Table, folder: Path) -> Config:
    sections = _build("", _Sections, document, _Sections.model_fields)
    models = {name: _model(name, table) for name, table in sections.models.items()}
    tools = {name: _remote_tool(name, table) for name, table in sections.tools.items()}
    servers = {name: _mcp_server(name, table, folder) for name, table in sections.mcp.items()}
    references: list[tuple[str, str | None, Mapping[str, object]]] = [
        ("tools", "tools", tools),
        ("capabilities", "mcp", servers),
        ("hooks", None, {}),
    ]
    agents = []
    for name, table in sections.agents.items():
        key = f"agents.{name}"
        resolved: Table = {
            field: _resolve(f"{key}.{field}", table[field], section, declared, folder)
            for field, section, declared in references
            if field in table
        }
        resolved |= {field: _import(f"{key}.{field}", path, folder) for field, path in _import_paths(table).items()}
        if isinstance(skills := table.get("skills"), list) and all(isinstance(path, str) for path in skills):
            resolved["skills"] = [folder / Path(path).expanduser() for path in skills]
        agents.append(_build(key, Agent, _named(key, name, table) | resolved, Agent.model_fields))
    return Config.of(agents or [_demo_agent()], models, sections.storage, sections.workers, sections.tenants)


def _import_paths(agent: Table) -> dict[str, str]:
    """Instructions and a model may be text themselves, so a function for them is given as `{function = "path"}`."""
    paths = {field: agent.get(field) for field in ("output_type", "deps")}
    for field in ("instructions", "model", "version", "deps"):
        if isinstance(value := agent.get(field), dict) and value.keys() == {"function"}:
            paths[field] = value["function"]
    return {field: path for field, path in paths.items() if isinstance(path, str)}


def _model(name: str, table: Table) -> Model:
    # A file gets shared and committed, so it may name a key's variable but never hold the key.
    return _build(f"models.{name}", Model, table, [key for key in Model.model_fields if key != "api_key"])


def _remote_tool(name: str, table: Table) -> RemoteTool:
    key = f"tools.{name}"
    if "description" not in table:
        raise ConfigError(f"{key}.description: Field required. Tell the model what the tool does.")
    return _build(
        key, RemoteTool, _named(key, name, table), ["description", "schema", "deferred", *ToolOptions.__annotations__]
    )


def _mcp_server(name: str, table: Table, folder: Path) -> McpServer:
    key = f"mcp.{name}"
    table, variables = expand(key, table)
    if "command" in table and isinstance(cwd := table.get("cwd", ""), str):
        table = table | {"cwd": folder / cwd}
    match table.get("headers"):
        case {"function": str(path), **others}:
            if others:
                raise ConfigError(f"{key}.headers: Give a function or values, not both. Have it return them all.")
            table = table | {"headers": _import(f"{key}.headers", path, folder)}
    server = _build(key, McpServer, _named(key, name, table), McpServer.model_fields)
    server._referenced_variables = variables
    return server


def _named(key: str, name: str, table: Table) -> Table:
    if "name" in table:
        raise ConfigError(f"{key}.name: The table's heading gives the name. Remove this key.")
    return {"name": name} | table


def _build(key: str, make: Callable[..., T], table: Table, known_keys: Iterable[str]) -> T:
    """Make a table's object, and report its mistakes by their keys in the file."""
    known = list(known_keys)
    problems = [(name, f"Unknown key. {suggestion(name, known)}") for name in table if name not in ("name", *known)]
    if not problems:
        try:
            return make(**table)
        except SettingsError as error:
            problems = error.problems
    raise ConfigError(" ".join(f"{f'{key}.{inner}'.strip('.')}: {text}" for inner, text in problems))


def _resolve(key: str, names: object, section: str | None, declared: Mapping[str, object], folder: Path) -> list[Any]:
    """What each name stands for: a table of the file, or an import path."""
    names = [names] if isinstance(names, str) else names
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ConfigError(f'{key}: Give a list of names, such as ["mymodule:name"].')
    found = []
    for name in names:
        if name in declared:
            found.append(declared[name])
        elif ":" in name:
            value = _import(key, name, folder)
            found += value if isinstance(value, list | tuple) else [value]
        else:
            table = f", or add a [{section}.{name}] table" if section else ""
            module, _, attribute = name.rpartition(".")
            path = f"{module or 'mymodule'}:{attribute}"
            raise ConfigError(f'{key}: {name!r} is unknown. Give an import path such as "{path}"{table}.')
    return found


def _import(key: str, path: str, folder: Path) -> object:
    module_name, _, attribute = path.partition(":")
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
            remedy = "Put it beside the configuration file or install it, and name it without .py."
            raise ConfigError(f"{key}: There is no module {module_name!r}. {remedy}") from None
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        place = f" at {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
        raise ConfigError(
            f"{key}: Importing {module_name!r} failed{place}: {type(error).__name__}: {describe(error)}"
        ) from None
    try:
        return operator.attrgetter(attribute)(module)
    except AttributeError:
        public = [name for name in vars(module) if not name.startswith("_")]
        raise ConfigError(f"{key}: {module!r} has no {attribute!r}. {suggestion(attribute, public)}") from None
