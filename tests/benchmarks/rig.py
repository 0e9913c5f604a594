"""What the benchmarks share: a model server, a NATS server and `turnstream serve`, as real processes on loopback."""

import asyncio
import json
import subprocess
import sys
import tempfile
import zlib
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from pathlib import Path

import psutil

from tests.support.nats import NatsCluster, NatsServer
from tests.support.stack import ROOT, ServiceProcess, caller
from tests.support.waiting import until

NAMESPACE = "turnstream"
INSTRUCTIONS = "You are a helpful assistant."

CONFIG = """
[models.main]
api = "{api}"
base_url = "{base_url}"
id = "scripted"
context_window = {context_window}
{price}

[agents.default]
model = "main"
instructions = "{instructions}"
tools = ["tests.benchmarks.tools:add", "tests.benchmarks.tools:fill"]
{more}
"""
PRICE = "price = { input = 1, output = 2 }"
LIMITS = "[tenants]\nmax_runs = 100\nmonthly_cost = 1_000_000"
TENANTS = 10

DEPLOYMENTS = {"plain": {}, "tenants": {"tenants": True}, "cluster": {"tenants": True, "cluster": True}}
"""The options of `rig` for the three ways in which speed is measured."""


@contextmanager
def model_process(*flags, module="tests.support.model_server"):
    """Yields the server's URL."""
    with subprocess.Popen([sys.executable, "-m", module, *flags], stdout=subprocess.PIPE, text=True, cwd=ROOT) as model:
        try:
            yield model.stdout.readline().strip()
        finally:
            model.kill()


class Rig:
    """turnstream as a caller in any language meets it."""

    def __init__(self, server, service, api, tenants=False):
        self.server, self.service, self.api = server, service, api
        self._sessions, self._tenants = {}, tenants

    async def run(self, name, prompt):
        """The answer's deltas, until the run is settled and stored."""
        if name not in self._sessions:
            fields = {"tenant": f"tenant {zlib.crc32(name.encode()) % TENANTS}"} if self._tenants else {}
            self._sessions[name] = session, events = await self.api.create(**fields), asyncio.Queue()
            await self.api.nc.subscribe(f"{NAMESPACE}.live.{session}.*", cb=events.put)
        session, events = self._sessions[name]
        await self.api.call(session, "prompt", message=prompt)
        while not (message := await events.get()).subject.endswith(".agent_settled"):
            if message.subject.endswith(".message_update"):
                update = json.loads(message.data)["assistantMessageEvent"]
                if update["type"] == "text_delta":
                    yield update["delta"]

    def session_id(self, name):
        return self._sessions[name][0]

    def stored_bytes(self, name):
        """The files of the session's stream. The feed is a copy with a retention of its own."""
        server = self.server.servers[0] if isinstance(self.server, NatsCluster) else self.server
        blocks = server.directory.glob(f"jetstream/*/streams/*{self._sessions[name][0]}*/msgs/*.blk")
        return sum(block.stat().st_size for block in blocks)

    async def until_fed(self):
        """Wait until the feed has the end of each session's run."""
        subjects = [f"{NAMESPACE}.events.{session}.agent_settled" for session, _ in self._sessions.values()]

        async def fed():
            info = await self.api.nc.jetstream().stream_info(f"{NAMESPACE.upper()}_EVENTS", subjects_filter=">")
            return set(subjects) <= set(info.state.subjects or ())

        await until(fed, what="the feed")

    async def restart(self):
        """A new process, whose caches are empty."""
        self.service.kill()
        self.service.start()
        await self.api.ready()

    def rss_mb(self):
        return psutil.Process(self.service.process.pid).memory_info().rss / 1e6


@asynccontextmanager
async def rig(
    model_url,
    *,
    api="openai-chat",
    more="",
    context_window=10_000_000,
    fsync=True,
    flags=(),
    tenants=False,
    cluster=False,
):
    """All four services in one process. `more` is appended to the configuration, and `flags` to `serve`.

    With `tenants`, the sessions belong to ten tenants that have both limits. A `cluster` keeps three copies.
    """
    more += f"\n{LIMITS}" * tenants + "\n[storage]\nreplicas = 3" * cluster
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="turnstream-benchmark-")))
        server = (NatsCluster if cluster else NatsServer)(
            folder / "nats", "jetstream { sync_interval: always }" if fsync else ""
        )
        stack.enter_context(server)
        config = folder / "turnstream.toml"
        base_url = model_url if api == "anthropic-messages" else f"{model_url}/v1"
        config.write_text(
            CONFIG.format(
                api=api,
                base_url=base_url,
                context_window=context_window,
                instructions=INSTRUCTIONS,
                more=more,
                price=PRICE * tenants,
            )
        )
        service = stack.enter_context(ServiceProcess(server.url, NAMESPACE, config, *flags))
        api = await stack.enter_async_context(caller(server.url, NAMESPACE))
        await api.ready()
        yield Rig(server, service, api, tenants)
