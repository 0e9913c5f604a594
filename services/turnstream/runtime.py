"""Running any of the four services in this process."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator, Collection, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext, suppress
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, NoReturn

import nats.errors
import nats.micro
from nats.aio.client import Client as Connection
from nats.micro.service import Service

from turnstream.agents import Agent, Config, Storage, Tenants, Workers
from turnstream.agents.definition.digest import definition_digest
from turnstream.api import serve_api
from turnstream.bus.connection import open_connection
from turnstream.bus.nats_py import flush
from turnstream.client import Client, NatsOptions, connect
from turnstream.clock import Clock, system_clock
from turnstream.compaction import serve_compaction
from turnstream.fanout import serve_fanout
from turnstream.local import local_server
from turnstream.protocol.errors import CommandError, ConfigError
from turnstream.protocol.formats import FORMAT
from turnstream.protocol.subjects import DEFAULT_NAMESPACE
from turnstream.providers import AnyModel, LocalModel, Providers
from turnstream.scheduling.claims import Claims
from turnstream.scheduling.shares import Shares
from turnstream.secrecy import SECRETS
from turnstream.store import Store
from turnstream.store.tables.tenants import Limits
from turnstream.telemetry.address import Address
from turnstream.turns import serve_turns

if TYPE_CHECKING:
    from turnstream.telemetry.probes import Probes

SERVICES = ("api", "turns", "compaction", "fanout")

AGENT_KEY_PREFIX = "agent."
"""In a worker's discovery metadata, this and an agent's name is the key of the digest of its definition."""


class Services:
    def __init__(self, store: Store, claims: Claims, shares: Shares, http: str | None) -> None:
        self.store, self.claims, self.shares = store, claims, shares
        self.http = http
        """The HOST:PORT that HTTP is served on, with the port that the system chose for port 0."""

    async def until_disconnected(self) -> NoReturn:
        """Nothing else ends a service: work that fails is logged and tried again."""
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
    listener: socket.socket | None = None,
    clock: Clock = system_clock,
) -> AsyncIterator[Services]:
    """Run the services for the length of the block.

    They stop in reverse: first the workers drain, while the api still answers those who wait, then the feed,
    and HTTP last, so that probes are answered throughout. `listener` is a socket that is already bound to `http`.
    """
    if unknown := set(only) - set(SERVICES):
        raise ConfigError(f"There is no service {min(unknown)!r}. Choose from: {', '.join(SERVICES)}.")
    SECRETS.add(config.secrets())
    storage = config.storage
    async with AsyncExitStack() as stack:
        stack.push_async_callback(_flush, nc)
        store = await Store.open(
            nc,
            namespace,
            clock=clock,
            replicas=storage.replicas,
            max_live_sessions=storage.max_live_sessions,
            cache_bytes=storage.cache_mb * 2**20,
            overwrite_deleted=storage.overwrite_deleted,
            tenant_limits=Limits(**config.tenants.model_dump()),
        )
        stack.push_async_callback(store.close)
        claims, shares = Claims(store.bus, store.names, store.logs), Shares()
        await claims.open()
        stack.push_async_callback(claims.close)
        probes, bound = None, None
        if http:
            probes, bound = await stack.enter_async_context(_http(store, claims, shares, config, http, listener, only))
        providers = await stack.enter_async_context(Providers())
        micro = {name: await stack.enter_async_context(_discoverable(nc, name, namespace, config)) for name in only}
        if "fanout" in only:
            await stack.enter_async_context(serve_fanout(store, storage.feed_retention_s))
        # The api starts last, so that what it accepts finds its workers, but it has to outlast them.
        api = await stack.enter_async_context(AsyncExitStack())
        if "compaction" in only:
            await stack.enter_async_context(serve_compaction(store, claims, config, providers))
        if "turns" in only:
            await stack.enter_async_context(serve_turns(store, claims, shares, config, providers))
        if "api" in only:
            await api.enter_async_context(serve_api(store, claims, config, micro["api"]))
        await _flush(nc)
        with probes.serving() if probes else nullcontext():
            yield Services(store, claims, shares, bound)


@asynccontextmanager
async def serve(
    agents: Iterable[Agent],
    *,
    models: Mapping[str, AnyModel] | None = None,
    nats: str | None = None,
    options: NatsOptions | None = None,
    data: str | PathLike[str] | None = None,
    namespace: str = DEFAULT_NAMESPACE,
    storage: Storage | None = None,
    workers: Workers | None = None,
    tenants: Tenants | None = None,
    only: Collection[str] = SERVICES,
    http: str | None = None,
    clock: Clock = system_clock,
) -> AsyncIterator[Client]:
    """Host these agents for the length of the block, and yield a client.

    Without `nats`, a server of our own runs on loopback, storing under `data` or in the user's data folder.
    In a test, `clock` may be a `turnstream.testing.MovableClock`. With such a clock or a `ScriptedModel`, the default
    is a temporary folder, so that a test never answers your real sessions or fires their timers.
    """
    config = Config.of(agents, models, storage, workers, tenants)
    async with AsyncExitStack() as stack:
        is_scripted = any(isinstance(model, LocalModel) and model._is_for_tests for model in config.models.values())
        if not (nats or data) and (is_scripted or clock is not system_clock):
            data = stack.enter_context(TemporaryDirectory(prefix="turnstream-", ignore_cleanup_errors=True))
        url = nats or await stack.enter_async_context(local_server(Path(data) if data else None))
        options = options if nats else NatsOptions()
        nc = await open_connection(url, name="turnstream", options=options)
        stack.push_async_callback(nc.close)
        # A connection of its own, so that closing the client leaves the services running.
        client = await stack.enter_async_context(connect(url, namespace=namespace, options=options))
        await stack.enter_async_context(running(config, nc, namespace=namespace, only=only, http=http, clock=clock))
        yield client


@asynccontextmanager
async def _http(
    store: Store,
    claims: Claims,
    shares: Shares,
    config: Config,
    address: str,
    listener: socket.socket | None,
    only: Collection[str],
) -> AsyncIterator[tuple["Probes", str]]:
    from turnstream.telemetry.http import serve_http  # Imported here, since many processes serve no HTTP.
    from turnstream.telemetry.metrics import Metrics
    from turnstream.telemetry.probes import Probes

    nc, asked, app = store.bus.nc, Address.parse(address), None
    async with AsyncExitStack() as stack:
        listener = stack.enter_context(listener or asked.listen())
        bound = Address(asked.host, listener.getsockname()[1])
        # The server waits for its responses, and event streams end only when the gateway has closed.
        server = await stack.enter_async_context(AsyncExitStack())
        if "fanout" in only:
            from turnstream.gateway import gateway

            app = await stack.enter_async_context(
                gateway(nc, store.names.namespace, bound.host, bound.port, store.guards)
            )
        probes = Probes(nc, Metrics(store, claims, shares, config).scrape, app)
        await server.enter_async_context(serve_http(probes, listener))
        yield probes, str(bound)


@asynccontextmanager
async def _discoverable(nc: Connection, service: str, namespace: str, config: Config) -> AsyncIterator[Service]:
    # `doctor` reads these, to name the processes that must be upgraded before new features are used.
    metadata = {"namespace": namespace, "format": str(FORMAT), "host": f"{socket.gethostname()}:{os.getpid()}"}
    if service in ("turns", "compaction"):
        metadata |= {AGENT_KEY_PREFIX + name: definition_digest(config, agent) for name, agent in config.agents.items()}
    micro = await nats.micro.add_service(
        nc, name=f"turnstream-{service}", version=version("turnstream"), metadata=metadata
    )
    try:
        yield micro
    finally:
        with suppress(nats.errors.Error):
            await micro.stop()


async def _flush(nc: Connection) -> None:
    with suppress(nats.errors.Error):
        await flush(nc, timeout_s=2)
