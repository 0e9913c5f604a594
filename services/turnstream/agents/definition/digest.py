"""A short name for an agent's definition, by which two processes can tell whether they host the same agent."""

import json
from collections.abc import Mapping
from hashlib import sha256
from pathlib import PurePath

import msgspec
from pydantic import BaseModel, SecretStr

from turnstream.agents.definition.agent import Agent, is_function, output_of
from turnstream.agents.definition.capabilities import SlashCommand
from turnstream.agents.definition.config import Config
from turnstream.agents.tools.remote import RemoteTool
from turnstream.protocol.tools import Tool


def definition_digest(config: Config, agent: Agent) -> str:
    """Twelve hexadecimal digits that change with the instructions, the models, the tools or any other setting.

    The digest may be shown to anyone, so nothing goes into it that may hold a secret: no `SecretStr`, and no field that
    is declared with `repr=False`, such as an address. A function counts by its name, and not by its code.
    """
    models = [name and config.model(name) for name in (config.model_name(agent), config.summary_model_name(agent))]
    # A model counts by its settings, however the agent names it.
    compaction = agent.compaction.model_copy(update={"model": None})
    output = output_of(agent)
    function = agent.model if is_function(agent.model) else None
    changes = {
        "model": function,
        "compaction": compaction,
        "output_type": None,
        "output_schema": output and output.schema,
    }
    definition = [agent.model_copy(update=changes), *models]
    return sha256(json.dumps(_as_json(definition), sort_keys=True).encode()).hexdigest()[:12]


def _as_json(value: object) -> object:
    match value:
        case float() if value.is_integer():
            return int(value)
        case None | str() | int() | float():
            return value
        case BaseModel():
            return _as_json(_chosen_settings(value))
        case Tool() | RemoteTool():
            return _as_json(msgspec.to_builtins(value.spec))
        case SlashCommand():
            return msgspec.to_builtins(value.info)
        case Mapping():
            return {str(key): _as_json(item) for key, item in value.items()}
        case list() | tuple():
            return [_as_json(item) for item in value]
        case PurePath():
            return str(value)
    return getattr(value, "__qualname__", type(value).__qualname__)


def _chosen_settings(settings: BaseModel) -> dict[str, object]:
    """Defaults are left out, so that a later version with more settings gives the same digest."""
    return {
        name: value
        for name, field in type(settings).model_fields.items()
        if field.repr
        and not isinstance(value := getattr(settings, name), SecretStr)
        and value != field.get_default(call_default_factory=True, validated_data=vars(settings))
    }
