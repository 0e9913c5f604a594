"""Services for tests: in this process or as real processes, driven over plain NATS."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import nats.errors

from tests.support.waiting import until
from turnstream.agents import Config
from turnstream.bus.connection import open_connection
from turnstream.clock import system_clock
from turnstream.runtime import SERVICES, running

ROOT = Path(__file__).parents[2]


class Refused(Exception):
    def __init__(self, error):
        super().__init__(f"{error['code']}: {error['message']}")
        self.code, self.message = error["code"], error["message"]


class Caller:
    """A client in any language: JSON over NATS, with no retries."""

    def __init__(self, nc, namespace):
        self.nc, self.namespace = nc, namespace

    async def request(self, subject, body, timeout_s=30):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        reply = json.loads((await self.nc.request(f"{self.namespace}.api.{subject}", data, timeout_s)).data)
        if reply.keys() == {"error"}:
            raise Refused(reply["error"])
        return reply

    async def call(self, session, command, /, **body):
        return await self.request(f"{session}.{command}", body)

    async def create(self, **body):
        return (await self.request("create", body))["sessionId"]

    async def ready(self, agent="default"):
        """Wait until the api service answers and the agent has a worker."""

        async def online():
            try:
                return any(a["name"] == agent and a["online"] for a in (await self.request("agents", {}, 2))["agents"])
            except (nats.errors.Error, Refused):
                return False

        await until(online, what=f"the agent {agent}", timeout_s=60)

    async def events(self, session):
        found = []
        while True:
            page = await self.call(session, "get_events", after=len(found))
            found += page["events"]
            if len(found) >= page["head"]:
                return found

    async def listen(self, subject):
        """A list that grows with each message on this subject of the namespace."""
        heard = []

        async def keep(message):
            heard.append(json.loads(message.data))

        await self.nc.subscribe(f"{self.namespace}.{subject}", cb=keep)
        await asyncio.sleep(0)  # nats-py's ping overtakes what it has not yet written.
        await self.nc.flush()
        return heard


@asynccontextmanager
async def caller(url, namespace):
    nc = await open_connection(url, name="test")
    try:
        yield Caller(nc, namespace)
    finally:
        await nc.close()


@asynccontextmanager
async def replica(url, namespace, *agents, only=SERVICES, clock=system_clock, **config):
    """Services in this process, with a connection and caches of their own."""
    async with (
        caller(url, namespace) as own,
        running(Config.of(agents, **config), own.nc, namespace=namespace, only=only, clock=clock) as services,
    ):
        yield services


class ServiceProcess:
    """`turnstream serve` as a child process, with its output in `log`. Leaving the block kills it."""

    def __init__(self, url, namespace, config_file, *flags, env=None):
        self._command = [sys.executable, "-m", "turnstream", "serve", "--nats", url, "--namespace", namespace]
        self._command += ["--config", str(config_file), *flags]
        self._env = os.environ | {"PYTHONPATH": str(ROOT)} | (env or {})
        self.log = Path(config_file).with_name(f"service-{id(self)}.log")

    def start(self):
        with self.log.open("ab") as output:
            self.process = subprocess.Popen(self._command, stdout=output, stderr=output, env=self._env)
        return self

    def signal(self, number):
        self.process.send_signal(number)

    def kill(self):
        self.signal(signal.SIGKILL)
        self.process.wait()

    __enter__ = start

    def __exit__(self, *_):
        self.kill()
