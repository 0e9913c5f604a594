"""A command uses the services that are running. If one is missing, or stops later, the command runs it itself."""

import asyncio
from argparse import Namespace
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING

import nats.errors

from turnstream.cli.options import config_path, connected, named_server
from turnstream.client import Client
from turnstream.protocol.errors import ConfigError
from turnstream.protocol.subjects import Subjects

# The services take a while to import, which a command that finds them running need not wait for.
if TYPE_CHECKING:
    from turnstream.agents import Config
    from turnstream.runtime import Services
    from turnstream.store import Store

_CHECK_INTERVAL_S = 1


def load(args: Namespace) -> "Config":
    from turnstream.agents import load_config

    return load_config(config_path(args))


def require_key(config: "Config", model_name: str) -> None:
    from turnstream.agents.definition.config import CHOSEN_MODEL
    from turnstream.providers.names import NAME_FORMS

    if model_name == CHOSEN_MODEL:
        return
    model = config.model(model_name)
    if model is None:
        choices = ", ".join([*config.model_names, *NAME_FORMS])
        raise ConfigError(f"There is no model {model_name!r}. Use one of: {choices}.")
    if problem := model.missing_key():
        raise ConfigError(problem)


async def open_store(client: Client, args: Namespace) -> "Store":
    from turnstream.store import Store
    from turnstream.store.tables.tenants import Limits

    config = load(args)
    limits = Limits(**config.tenants.model_dump())
    return await Store.open(client.nc, client.namespace, replicas=config.storage.replicas, tenant_limits=limits)


async def check_may_host(client: Client, args: Namespace, config: "Config") -> None:
    """Refuse to bring the built-in agent to a deployment, as would happen if the file were missing or empty."""
    from turnstream.cli.hosting import built_in

    if built_in.is_hosted_by(config):
        store = await open_store(client, args)
        try:
            await built_in.refuse_a_deployment(store, shared_server=bool(named_server(args)))
        finally:
            await store.close()


async def keep_serving(services: "Services", args: Namespace, config: "Config") -> None:
    from turnstream.cli.hosting import built_in

    if built_in.is_hosted_by(config):
        await built_in.serve_until_replaced(services, shared_server=bool(named_server(args)))
    await services.until_disconnected()


@asynccontextmanager
async def service(args: Namespace) -> AsyncIterator[Client]:
    """A client whose commands are answered. No agent is hosted."""
    async with connected(args) as client, api_if_missing(client, args):
        yield client


@asynccontextmanager
async def api_if_missing(client: Client, args: Namespace) -> AsyncIterator[None]:
    """Run the api service whenever no other process does."""
    may_ask = True

    async def config_if_missing() -> "Config | None":
        nonlocal may_ask
        try:
            if may_ask:
                await client.nc.request(Subjects(client.namespace).api("agents"), timeout=_CHECK_INTERVAL_S)
        except nats.errors.NoRespondersError:
            return replace(load(args), agents={})  # Registering an agent is left to its workers.
        except nats.errors.Error:
            # A NATS user who may not send this request could not run the service either.
            may_ask = "permissions violation" not in str(client.nc.last_error)
        return None

    config = await config_if_missing()
    async with services_if_missing(client, args, ("api",), config, config_if_missing):
        yield


@asynccontextmanager
async def services_if_missing(
    client: Client,
    args: Namespace,
    only: tuple[str, ...],
    config: "Config | None",
    config_later: Callable[[], Awaitable["Config | None"]],
) -> AsyncIterator[None]:
    """Run these services during the block: at once if there is a `config`, or else when `config_later` gives one."""
    ready = asyncio.Event()

    async def run_when_needed(config: "Config | None") -> None:
        while config is None:
            ready.set()
            await asyncio.sleep(_CHECK_INTERVAL_S)
            config = await config_later()
        from turnstream.runtime import running

        # Erasing old sessions and events is left to `serve`, since this folder's file may not be the deployment's.
        keeping = config.storage.model_copy(update={"delete_after_s": None, "feed_retention_s": None})
        config = replace(config, storage=keeping)
        async with running(config, client.nc, namespace=client.namespace, only=only) as services:
            ready.set()
            with suppress(asyncio.CancelledError):  # The command is over, so drain.
                await keep_serving(services, args, config)

    async with asyncio.TaskGroup() as group:
        task = group.create_task(run_when_needed(config))
        await ready.wait()
        yield
        task.cancel()
