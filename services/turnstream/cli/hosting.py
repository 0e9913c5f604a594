"""A command uses the services that are running. For any that is missing, or that leaves later, it stands in."""

import asyncio
from argparse import Namespace
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING

import nats.errors

from turnstream.cli.options import config_path, connected
from turnstream.client import Client
from turnstream.protocol.errors import ConfigError
from turnstream.protocol.subjects import Subjects

# The services take a while to import, which a command that finds them running need not wait for.
if TYPE_CHECKING:
    from turnstream.agents import Config
    from turnstream.store import Store

_LOOK_INTERVAL_S = 1


def load(args: Namespace) -> "Config":
    from turnstream.agents import load_config

    return load_config(config_path(args))


def require_key(config: "Config", model_name: str) -> None:
    model = config.model(model_name)
    if model is None:
        choices = ", ".join([*config.model_names, "anthropic/ID", "openai/ID", "ollama/ID"])
        raise ConfigError(f"There is no model {model_name!r}. Use one of: {choices}.")
    if problem := model.missing_key():
        raise ConfigError(problem)


async def open_store(client: Client, args: Namespace) -> "Store":
    from turnstream.store import Store

    return await Store.open(client.nc, client.namespace, replicas=load(args).storage.replicas)


@asynccontextmanager
async def service(args: Namespace) -> AsyncIterator[Client]:
    """A client whose commands are answered. No agent is hosted."""
    async with connected(args) as client, standing_in_for_api(client, args):
        yield client


@asynccontextmanager
async def standing_in_for_api(client: Client, args: Namespace) -> AsyncIterator[bool]:
    """Gives whether another process answered at the start."""
    watching = True

    async def config_if_missing() -> "Config | None":
        nonlocal watching
        try:
            if watching:
                await client.nc.request(Subjects(client.namespace).api("agents"), timeout=_LOOK_INTERVAL_S)
        except nats.errors.NoRespondersError:
            return replace(load(args), agents={})  # Only a worker may say what an agent is.
        except nats.errors.Error:
            # A user who may not even ask could not serve either.
            watching = "permissions violation" not in str(client.nc.last_error)
        return None

    config = await config_if_missing()
    async with standing_in(client, ("api",), config, config_if_missing):
        yield config is None


@asynccontextmanager
async def standing_in(
    client: Client,
    only: tuple[str, ...],
    config: "Config | None",
    config_later: Callable[[], Awaitable["Config | None"]],
) -> AsyncIterator[None]:
    """Run these services during the block: at once if there is a `config`, or else when `config_later` gives one."""
    ready = asyncio.Event()

    async def stand_in(config: "Config | None") -> None:
        while config is None:
            ready.set()
            await asyncio.sleep(_LOOK_INTERVAL_S)
            config = await config_later()
        from turnstream.runtime import running

        async with running(config, client.nc, namespace=client.namespace, only=only) as services:
            ready.set()
            with suppress(asyncio.CancelledError):  # The command is over, so drain.
                await services.until_disconnected()

    async with asyncio.TaskGroup() as group:
        task = group.create_task(stand_in(config))
        await ready.wait()
        yield
        task.cancel()
