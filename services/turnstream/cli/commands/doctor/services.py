"""Checks of the services, their agents, and the models that the configuration names."""

import asyncio
from contextlib import suppress

import msgspec

from turnstream.agents import Config
from turnstream.agents.definition.digest import definition_digest
from turnstream.bus.discovery import Replica
from turnstream.cli.commands.doctor import processes, sessions
from turnstream.cli.commands.doctor.findings import Finding, Status
from turnstream.client import Client
from turnstream.protocol.errors import CommandError
from turnstream.protocol.messages import TextContent, UserMessage
from turnstream.protocol.replies import AgentInfo
from turnstream.providers import Draft, LocalModel, Model, ModelError, ModelRequest, Providers
from turnstream.runtime import SERVICES
from turnstream.store.names import Names
from turnstream.store.tables.queues import AGENT_QUEUES
from turnstream.telemetry.jetstream import JetStream, Unanswered

_MODEL_S = 30
_PROBE = ModelRequest(
    messages=[UserMessage(content=[TextContent(text="Say OK.")], input_id="", timestamp=0)],
    max_tokens=16,  # The fewest that OpenAI takes.
    max_wait_s=0,  # A rate limit is reported, not waited out.
)


async def check(client: Client, config: Config | None, *, is_local: bool) -> list[Finding]:
    replicas = await processes.discover(client)
    missing = processes.missing_services(replicas)
    if '"$srv.' in str(client.nc.last_error):
        detail, remedy = "This user may not discover services.", "Run this with the services' credentials."
        return [Finding("services", "unknown", detail, remedy), *await _agents(client, config, [])]
    if is_local and not replicas:
        return [Finding("services", "ok", "None is running. `run` and `chat` start what they need.")]
    if missing:
        detail = f"In the namespace {client.namespace}, nothing answers for: {', '.join(missing)}."
        found = Finding("services", "failed", detail, f"Run `turnstream serve --only {','.join(missing)}`.")
    else:
        found = Finding("services", "ok", f"{', '.join(SERVICES)} all answer.")
    findings = [found, processes.check_formats(replicas), *await _agents(client, config, replicas)]
    return findings if "api" in missing else findings + await sessions.check(client)


async def _agents(client: Client, config: Config | None, replicas: list[Replica]) -> list[Finding]:
    try:
        listed = {agent.name: agent for agent in await client.agents()}
    except CommandError as error:
        return [Finding.of_error("agents", error, "unknown")]
    names = sorted({*listed, *(config.agents if config else ())})
    findings = [_agent(name, listed.get(name), config, processes.definitions(replicas, name)) for name in names]
    for agent in listed.values():
        for tool, reason in (agent.tools_left_out or {}).items():
            detail = f"The agent {agent.name} does not offer it. {reason.rstrip('.')}."
            remedy = "Correct it on its MCP server, or in that server's [mcp] table."
            findings.append(Finding(f"tool {tool}", "warning", detail, remedy))
    if replicas:  # A user who may not discover services may not ask JetStream either.
        with suppress(Unanswered):  # The checks of the server report that.
            findings += await _retired_with_work(client, leave_out=names)
    return findings


def _agent(name: str, listed: AgentInfo | None, config: Config | None, definitions: dict[str, str]) -> Finding:
    check, configured = f"agent {name}", config.agents.get(name) if config else None
    if not (listed and listed.online):
        detail = "It has no worker, so its prompts wait."
        remedy = "Run the turns service with a configuration that has it"
        if config and not configured:
            return Finding(check, "warning", detail, f"{remedy}, or run `turnstream retire {name}`.")
        return Finding(check, "failed", detail, f"{remedy}.")
    if len(definitions) > 1:
        versions = "; ".join(f"{digest} in {workers}" for digest, workers in definitions.items())
        detail = f"Its workers have different definitions, and any may take a turn: {versions}."
        return Finding(check, "warning", detail, "Restart them with one configuration, or give each a name of its own.")
    if config and configured:
        remedy = "Restart its workers with this configuration."
        if (model := config.model_name(configured)) != listed.model:
            detail = f"Its worker uses the model {listed.model}, and the configuration says {model}."
            return Finding(check, "warning", detail, remedy)
        if definitions and definition_digest(config, configured) not in definitions:
            return Finding(check, "warning", "Its workers' definition is not the configuration's.", remedy)
    return Finding(check, "ok", f"A worker hosts it, with the model {listed.model}.")


async def _retired_with_work(client: Client, *, leave_out: list[str]) -> list[Finding]:
    """A prompt can race with `retire`."""
    jetstream, names, findings = JetStream(client.nc), Names(client.namespace), []
    retired = await jetstream.subjects(names.stream("registry"), names.subject("registry", "retired", "*"))
    for name in sorted({subject.rpartition(".")[2] for subject in retired} - set(leave_out)):
        items = [await jetstream.subjects(names.stream(one), names.subject(one, name, ">")) for one in AGENT_QUEUES]
        items.append(await jetstream.subjects(names.stream("line"), names.subject("line", "ticket", name, ">")))
        if sessions := sorted({subject.split(".")[-2] for subjects in items for subject in subjects}):
            detail = f"It is retired, and work waits for it in {len(sessions):,} sessions, such as {sessions[0]}."
            remedy = f"Host it until that is done, or run `turnstream retire {name} --abort`."
            findings.append(Finding(f"agent {name}", "warning", detail, remedy))
    return findings


async def models(config: Config | None, *, call: bool) -> list[Finding]:
    """Calls each model with this machine's keys and network, which may not be the workers'."""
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
