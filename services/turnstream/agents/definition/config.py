"""Everything that the services are told at start: agents, models and limits."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

from pydantic import Field

from turnstream.agents.definition.agent import Agent, Count, is_function, mcp_servers
from turnstream.protocol.errors import ConfigError
from turnstream.providers import VENDOR_KEY_VARIABLES, AnyModel, Model, as_model, named_model
from turnstream.providers.credentials import secrets_of
from turnstream.providers.names import NAME_FORMS
from turnstream.secrecy import Secret
from turnstream.settings import Seconds, Settings, repeated

DEFAULT_MODEL = "demo"
CHOSEN_MODEL = "(chosen for each run)"
"""Stands for the name of a model that is a function."""

_NATS_SECRETS = frozenset(f"TURNSTREAM_NATS{end}" for end in ("", "_CREDS", "_TOKEN", "_USER", "_PASSWORD", "_KEY"))
_HTTP_SECRETS = frozenset({"TURNSTREAM_HTTP_TOKEN"})


class Storage(Settings):
    """An idle session gives up its stream after `archive_after_s`, or sooner above `max_live_sessions`."""

    replicas: Annotated[int, Field(ge=1, le=5)] | None = None  # Unset, a new namespace has 3 on a cluster.
    archive_after_s: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 3_600
    max_live_sessions: Count = 1_000
    feed_retention_s: Seconds | None = None  # Unset, the feed keeps the retention that it has: 7 days when new.
    cache_mb: Annotated[int, Field(ge=0)] = 64
    overwrite_deleted: bool = False
    delete_after_s: Seconds | None = None


class Workers(Settings):
    """How much one process takes on at once, and how long it lets that finish when told to stop."""

    max_runs: Count = 2_000
    max_summaries: Count = 32
    drain_s: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 20


class Tenants(Settings):
    """The limits of a tenant for which `set_tenant` has set none."""

    max_runs: Count | None = None
    monthly_cost: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    max_bytes: Annotated[int, Field(ge=0)] | None = None


@dataclass(frozen=True)
class Config:
    agents: dict[str, Agent]
    models: dict[str, Model]
    storage: Storage
    workers: Workers
    tenants: Tenants
    given: dict[str, AnyModel]  # Each of `models` as the program gave it, which is how an agent refers to it.

    @classmethod
    def of(
        cls,
        agents: Iterable[Agent],
        models: Mapping[str, AnyModel] | None = None,
        storage: Storage | None = None,
        workers: Workers | None = None,
        tenants: Tenants | None = None,
    ) -> "Config":
        """Check that the parts fit. A `Model` that an agent holds is named by its id, unless `models` names it."""
        agents = list(agents)
        if not all(isinstance(agent, Agent) for agent in agents):
            raise ConfigError('Give a list of agents, as in [Agent(name="default")].')
        if name := repeated(agent.name for agent in agents):
            raise ConfigError(f"Two agents are named {name!r}. Rename one.")
        named = dict(models or {})
        for name, model in named.items():
            if not isinstance(model, AnyModel):
                raise ConfigError(f"models.{name}: Give a Model or a Provider, not a {type(model).__name__}.")
        for agent in agents:
            for choice in (agent.model, agent.compaction.model, *agent.fallback):
                if isinstance(choice, AnyModel) and not any(choice is model for model in named.values()):
                    named[_free_name(as_model(choice).id, named)] = choice
        usable = {name: as_model(model) for name, model in named.items()}
        config = cls(
            {agent.name: agent for agent in agents},
            usable,
            storage or Storage(),
            workers or Workers(),
            tenants or Tenants(),
            named,
        )
        for agent in agents:
            config._require(config.model_name(agent), f"agents.{agent.name}.model")
            config._require(config.summary_model_name(agent), f"agents.{agent.name}.compaction.model")
            for name in config.fallback_names(agent):
                config._require(name, f"agents.{agent.name}.fallback")
        return config

    def model(self, name: str) -> Model | None:
        return self.models[name] if name in self.models else named_model(name)

    def model_name(self, agent: Agent) -> str:
        return CHOSEN_MODEL if is_function(agent.model) else self._name_of(agent.model) or DEFAULT_MODEL

    def summary_model_name(self, agent: Agent) -> str | None:
        return self._name_of(agent.compaction.model)

    def fallback_names(self, agent: Agent) -> list[str]:
        return list(filter(None, map(self._name_of, agent.fallback)))

    @cached_property
    def model_names(self) -> list[str]:
        """The models that are configured or that a hosted agent uses: all that a guest by value may name."""
        used = [
            name
            for agent in self.agents.values()
            for name in (self.model_name(agent), self.summary_model_name(agent), *self.fallback_names(agent))
        ]
        return list(dict.fromkeys([*self.models, *(name for name in used if name and name != CHOSEN_MODEL)]))

    @cached_property
    def secret_variables(self) -> frozenset[str]:
        """The environment variables that a shell must not see."""
        models = filter(None, map(self.model, self.model_names))
        names: list[str | None] = [name for model in models for name in model._secret_variables()]
        for agent in self.agents.values():
            for server in mcp_servers(agent):
                names += [server.token_env, *server.pass_env, *server._referenced_variables]
        return VENDOR_KEY_VARIABLES | _NATS_SECRETS | _HTTP_SECRETS | frozenset(filter(None, names))

    def secrets(self) -> Iterator[Secret]:
        """The credentials of the models and MCP servers, and any other that the environment plainly holds."""
        for model in filter(None, map(self.model, self.model_names)):
            yield from secrets_of(model)
        for agent in self.agents.values():
            for server in mcp_servers(agent):
                yield from server._secrets()
        for name, value in os.environ.items():
            if name in _HTTP_SECRETS or name.endswith("_API_KEY"):
                yield Secret(value)

    def _name_of(self, choice: object) -> str | None:
        if choice is None or isinstance(choice, str):
            return choice
        # By identity: two scripted models may be equal, and each still has its own place in its script.
        return next(name for name, model in self.given.items() if model is choice)

    def _require(self, name: str | None, key: str) -> None:
        if name is not None and name != CHOSEN_MODEL and self.model(name) is None:
            choices = ", ".join([*self.models, DEFAULT_MODEL, *NAME_FORMS])
            raise ConfigError(f"{key}: No such model. Add it under [models], or use one of: {choices}.")


def _free_name(wanted: str, taken: Mapping[str, object]) -> str:
    numbered = (f"{wanted}-{number}" for number in itertools.count(2))
    return next(name for name in itertools.chain([wanted], numbered) if name not in taken)
