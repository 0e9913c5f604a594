"""Running any of the four services in this process."""

import asyncio
from collections.abc import AsyncIterator, Collection, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import NoReturn

import nats.errors
import nats.micro
from nats.aio.client import Client as Connection
from nats.micro.service import Service

from turnstream.agents import Agent, Config, Storage, Workers
from turnstream.api import serve_api
from turnstream.client import Client, NatsOptions
from turnstream.client.connection import open_connection
from turnstream.compaction import serve_compaction
from turnstream.fanout import serve_fanout
from turnstream.local import local_server
from turnstream.protocol.errors import CommandError, ConfigError
from turnstream.protocol.subjects import DEFAULT_NAMESPACE
from turnstream.providers import Model, Providers
from turnstream.store import Store
from turnstream.turns import serve_turns

SERVICES = ("api", "turns", "compaction", "fanout")


class Services:
    def __init__(self, store: Store) -> None:
        self.store = store

    async def failed(self) -> NoReturn:
        """Wait for as long as the services can work."""
        while not self.store.bus.nc.is_closed:
            await asyncio.sleep(0.5)
        raise CommandError(
            "unavailable", "The NATS server closed the connection for good. Check its log and the credentials."
        )


@asynccontextmanager
async def running(
    config: Config,
    nc: Connection,
    *,
    namespace: str = DEFAULT_NAMESPACE,
    only: Collection[str] = SERVICES,
    http: str | None = None,
) -> AsyncIterator[Services]:
    """Run the services for the length of the block.

    They stop in reverse: first the workers drain, while the api still answers those who wait, and the feed last.
    """
    if unknown := set(only) - set(SERVICES):
        raise ConfigError(f"There is no service {min(unknown)!r}. Choose from: {', '.join(SERVICES)}.")
    storage = config.storage
    async with AsyncExitStack() as stack:
        stack.push_async_callback(_flush, nc)
        store = await Store.open(
            nc,
            namespace,
            replicas=storage.replicas,
            max_live_sessions=storage.max_live_sessions,
            cache_bytes=storage.cache_mb * 2**20,
        )
        stack.push_async_callback(store.close)
        providers = await stack.enter_async_context(Providers())
        micro = {name: await stack.enter_async_context(_discoverable(nc, name, namespace)) for name in only}
        if "fanout" in only:
            await stack.enter_async_context(serve_fanout(store, storage.feed_retention_s))
        # The api starts last, so that what it accepts finds its workers, but it has to outlast them.
        api = await stack.enter_async_context(AsyncExitStack())
        if "compaction" in only:
            await stack.enter_async_context(serve_compaction(store, config, providers))
        if "turns" in only:
            await stack.enter_async_context(serve_turns(store, config, providers))
        if "api" in only:
            await api.enter_async_context(serve_api(store, config, micro["api"]))
        await _flush(nc)
        yield Services(store)


@asynccontextmanager
async def serve(
    agents: Iterable[Agent],
    *,
    models: Mapping[str, Model] | None = None,
    nats: str | None = None,
    options: NatsOptions | None = None,
    data: str | PathLike[str] | None = None,
    namespace: str = DEFAULT_NAMESPACE,
    storage: Storage | None = None,
    workers: Workers | None = None,
    only: Collection[str] = SERVICES,
    http: str | None = None,
) -> AsyncIterator[Client]:
    """Host these agents for the length of the block, and yield a client.

    Without `nats`, a server of our own runs on loopback, storing under `data` or in the user's data folder.
    """
    config = Config.of(agents, models, storage, workers)
    async with AsyncExitStack() as stack:
        url = nats or await stack.enter_async_context(local_server(Path(data) if data else None))
        nc = await open_connection(url, name="turnstream", options=options if nats else NatsOptions())
        stack.push_async_callback(nc.close)
        await stack.enter_async_context(running(config, nc, namespace=namespace, only=only, http=http))
        yield Client(nc, namespace)


@asynccontextmanager
async def _discoverable(nc: Connection, service: str, namespace: str) -> AsyncIterator[Service]:
    micro = await nats.micro.add_service(
        nc, name=f"turnstream-{service}", version=version("turnstream"), metadata={"namespace": namespace}
    )
    try:
        yield micro
    finally:
        with suppress(nats.errors.Error):
            await micro.stop()


async def _flush(nc: Connection) -> None:
    with suppress(nats.errors.Error):
        await nc.flush(2)
