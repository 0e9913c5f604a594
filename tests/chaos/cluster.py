"""The NATS servers of a trial. They reach each other only through relays, so that any link can be cut."""

import itertools
import json
import random
import shutil
import socket
from contextlib import ExitStack, suppress

import nats.errors

from tests.chaos.processes import Relay
from tests.chaos.relay import HOST, listen
from tests.store import raw
from tests.support.nats import NatsCluster, NatsServer

PINGS = 'ping_interval: "2s"\nping_max: 2\n'
"""As in `deploy/`."""
_PORTS = range(20_000, 32_000, 50)
"""Blocks below the ports that the system hands out, so that nothing takes a node's port while the node is dead."""


class Cluster(NatsCluster):
    """Three nodes, or one."""

    def __init__(self, folder, size, binary):
        self._folder, self._stack = folder, ExitStack()
        self._ports = self._reserve_ports()
        self.servers = [NatsServer(folder / "nats" / f"node{node}", PINGS, binary) for node in range(size)]
        self.links = {}
        for server in self.servers:
            server.port = next(self._ports)
        if size > 1:
            self._join_through_relays()

    def start(self):
        return super().start() if self.links else self.servers[0].start()

    def link_for(self, name):
        """A relay to every node, and the URL that goes through it."""
        targets = {next(self._ports): server.port for server in self.servers}
        url = ",".join(f"nats://{HOST}:{port}" for port in targets)
        return self._stack.enter_context(Relay(self._folder, name, targets)), url

    def links_of(self, server):
        return [link for pair, link in self.links.items() if server in pair]

    def back_up(self):
        """A cold copy of every node's files."""
        self.stop()
        for server in self.servers:
            shutil.copytree(server.directory / "jetstream", server.directory / "backup")
        self._start_again()

    def restore(self):
        for server in self.servers:
            server.kill()
        for server in self.servers:
            shutil.rmtree(server.directory / "jetstream")
            (server.directory / "backup").rename(server.directory / "jetstream")
        self._start_again()

    async def is_whole(self, nc):
        """Whether each shared stream has a leader, and followers that have caught up."""
        try:
            listed = await raw.api(nc, "STREAM.LIST")
        except (nats.errors.Error, raw.Refusal):
            return False
        groups = [one.get("cluster", {}) for one in listed["streams"] or [] if "_LOG_" not in one["config"]["name"]]
        return not self.links or (
            groups
            and not any("_LOG_" not in name for name in listed.get("missing") or [])
            and all(group.get("leader") and all(one["current"] for one in group["replicas"]) for group in groups)
        )

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self._stack.close()
            raise
        return self

    def __exit__(self, *_):
        for server in self.servers:
            server.kill()
        self._stack.close()

    def _start_again(self):
        for server in self.servers:
            server.start()

    def _join_through_relays(self):
        listens, routes = {server: next(self._ports) for server in self.servers}, {one: [] for one in self.servers}
        for number, (a, b) in enumerate(itertools.combinations(self.servers, 2)):
            to_a, to_b = next(self._ports), next(self._ports)
            routes[a].append(f"nats://{HOST}:{to_b}")
            routes[b].append(f"nats://{HOST}:{to_a}")
            relay = Relay(self._folder, f"route-{number}", {to_a: listens[a], to_b: listens[b]})
            self.links[a, b] = self._stack.enter_context(relay)
        # Nodes tell each other and their clients where they are. That must not open a way around the relays.
        nowhere = self._stack.enter_context(socket.socket())
        nowhere.bind((HOST, next(self._ports)))
        self._monitor_ports = [next(self._ports) for _ in self.servers]
        for server, monitor in zip(self.servers, self._monitor_ports, strict=True):
            server.config += (
                f"server_name: {server.directory.name}\nhttp: {HOST}:{monitor}\n"
                f"cluster {{ name: chaos, listen: {HOST}:{listens[server]}, routes: {json.dumps(routes[server])},\n"
                f'  advertise: "{HOST}:{nowhere.getsockname()[1]}", no_advertise: true }}\n'
            )

    def _reserve_ports(self):
        """Holding a block's first port tells other trials that the block is taken."""
        for first in random.sample(_PORTS, len(_PORTS)):
            block = range(first + 1, first + _PORTS.step)
            with suppress(OSError):
                self._stack.enter_context(listen(first))
                for port in block:
                    listen(port).close()
                return iter(block)
        raise RuntimeError(f"No block of {_PORTS.step} ports is free from {_PORTS.start} to {_PORTS.stop}.")
