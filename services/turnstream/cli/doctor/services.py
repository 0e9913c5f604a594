"""Checks of the services, their agents, and the models that the configuration names."""

import asyncio
from contextlib import suppress

import msgspec

from turnstream.agents import Config
from turnstream.cli.doctor.findings import Finding, Status
from turnstream.client import Client
from turnstream.protocol.errors import CommandError
from turnstream.protocol.messages import TextContent, UserMessage
from turnstream.providers import Draft, LocalModel, Model, ModelError, ModelRequest, Providers
from turnstream.runtime import SERVICES

_DISCOVERY_S = 2
_MODEL_S = 30
_PROBE = ModelRequest(
    messages=[UserMessage(content=[TextContent(text="Say OK.")], input_id="", timestamp=0)],
    max_tokens=16,  # The fewest that OpenAI takes.
)


class _Ping(msgspec.Struct):
    name: str
    metadata: dict[str, str] | None = None


async def check(client: Client, config: Config | None, *, is_local: bool) -> list[Finding]:
    missing = await _missing_services(client)
    if '"$srv.' in str(client.nc.last_error):
        detail, remedy = "This user may not discover services.", "Run this with the services' credentials."
        found = Finding("services", "unknown", detail, remedy)
    elif is_local and len(missing) == len(SERVICES):
        return [Finding("services", "ok", "None is running. `run` and `chat` start what they need.")]
    elif missing:
        detail = f"In the namespace {client.namespace}, nothing answers for: {', '.join(missing)}."
        found = Finding("services", "failed", detail, f"Run `turnstream serve --only {','.join(missing)}`.")
    else:
        found = Finding("services", "ok", f"{', '.join(SERVICES)} all answer.")
    return [found, *await _agents(client, config)]


async def _missing_services(client: Client) -> list[str]:
    missing = {f"turnstream-{name}": name for name in SERVICES}
    replies = await client.nc.subscribe(inbox := client.nc.new_inbox())
    await client.nc.publish("$SRV.PING", reply=inbox)
    with suppress(TimeoutError):
        async with asyncio.timeout(_DISCOVERY_S):
            while missing and (data := (await replies.next_msg(None)).data):  # Empty if nobody listens.
                with suppress(msgspec.DecodeError):  # Any service in the account may answer.
                    ping = msgspec.json.decode(data, type=_Ping)
                    if (ping.metadata or {}).get("namespace") == client.namespace:
                        missing.pop(ping.name, None)
    return list(missing.values())


async def _agents(client: Client, config: Config | None) -> list[Finding]:
    try:
        hosted = {agent.name: agent for agent in await client.agents()}
    except CommandError as error:
        return [Finding.of_error("agents", error, "unknown")]
    configured, findings = config.agents if config else {}, []
    for name in sorted({*hosted, *configured}):
        check, agent = f"agent {name}", hosted.get(name)
        if not (agent and agent.online):
            # An agent that has left the configuration stays listed, for the sessions that it had.
            status: Status = "warning" if config and name not in configured else "failed"
            remedy = "Run the turns service with a configuration that has it."
            findings.append(Finding(check, status, "It has no worker, so its prompts wait.", remedy))
        elif config and name in configured and (model := config.model_name(configured[name])) != agent.model:
            detail = f"Its worker uses the model {agent.model}, and the configuration says {model}."
            findings.append(Finding(check, "warning", detail, "Restart its workers with this configuration."))
        else:
            findings.append(Finding(check, "ok", f"A worker hosts it, with the model {agent.model}."))
    return findings


async def models(config: Config | None, *, call: bool) -> list[Finding]:
    """With this machine's keys and network, which may not be the workers'."""
    if not config:
        return [Finding("models", "unknown", "No configuration was read.", "Name the services' file with --config.")]
    agents = config.agents.values()
    used = {name for agent in agents for name in (config.model_name(agent), config.summary_model_name(agent))}

    async def one(name: str, model: Model) -> Finding:
        check = f"model {name}"
        bad: Status = "failed" if name in used else "warning"
        if isinstance(model, LocalModel):
            return Finding(check, "ok", "It runs in the worker, and needs no key.")
        if problem := model.missing_key():
            return Finding.of_error(check, problem, bad)
        if not call:
            return Finding(check, "unknown", "It lacks no key, and was not called.", "Leave out --no-model-calls.")
        try:
            async with asyncio.timeout(_MODEL_S), Providers() as providers:
                await providers.complete(model, msgspec.structs.replace(_PROBE, memo={}), Draft())
        except ModelError as error:
            return Finding.of_error(check, error.message, bad)
        except TimeoutError:
            return Finding(check, bad, f"It gave no answer in {_MODEL_S} s.", "Check its base_url and its server.")
        return Finding(check, "ok", f"{model.id} answered a call from this machine.")

    return await asyncio.gather(*(one(name, model) for name in config.model_names if (model := config.model(name))))
