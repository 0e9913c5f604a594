"""Real nats-server processes on loopback."""

import contextlib
import json
import signal
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

from turnstream.local.binary import find_nats_server

START_TIMEOUT_S = 60
CLUSTER_STARTS = 2
POLL_INTERVAL_S = 0.01


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class NatsServer:
    """One JetStream server. `config` is appended to its configuration file; it keeps its port and store for life."""

    def __init__(self, directory, config="", binary=None):
        self.directory = Path(directory)
        self.config = config
        self.binary = str(binary or find_nats_server())
        self.port = -1  # The server picks a free one at its first start.
        self.log = self.directory / "nats-server.log"
        self._process = None

    @property
    def url(self):
        return f"nats://127.0.0.1:{self.port}"

    @property
    def pid(self):
        return self._process.pid

    @property
    def version(self):
        """For example (2, 10, 27)."""
        printed = subprocess.check_output([self.binary, "--version"], text=True)
        return tuple(int(part) for part in printed.rpartition("v")[2].partition("-")[0].split("."))

    def start(self):
        """Start the server, and wait until it takes connections."""
        self.directory.mkdir(parents=True, exist_ok=True)
        config_file = self.directory / "nats-server.conf"
        config_file.write_text(f"ports_file_dir: {json.dumps(str(self.directory))}\n{self.config}\n")
        command = [self.binary, "-c", config_file, "-a", "127.0.0.1", "-p", str(self.port), "-js"]
        if "store_dir" not in self.config:
            command += ["-sd", self.directory]
        with self.log.open("ab") as log:
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            self.port = int(self._wait_for_ports()["nats"][0].rpartition(":")[2])
        except BaseException:
            self.kill()
            raise
        return self

    def stop(self):
        if self._process and self._process.poll() is None:
            self._process.send_signal(signal.SIGCONT)  # A test may have frozen it.
            self._process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(10)
            self.kill()

    def kill(self):
        self._process.kill()
        self._process.wait()

    def restart(self):
        self.stop()
        return self.start()

    def _wait_for_ports(self):
        deadline = time.monotonic() + START_TIMEOUT_S
        while self._process.poll() is None and time.monotonic() < deadline:
            for file in self.directory.glob(f"*_{self.pid}.ports"):
                with contextlib.suppress(json.JSONDecodeError):  # Still being written.
                    return json.loads(file.read_text())
            time.sleep(POLL_INTERVAL_S)
        raise RuntimeError(f"nats-server did not start:\n{self.log.read_text()[-2000:]}")

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()


class NatsCluster:
    """Three servers, in `servers`. `url` names them all, separated by commas."""

    def __init__(self, directory, config="", binary=None):
        route_ports = [free_port() for _ in range(3)]
        self._monitor_ports = [free_port() for _ in range(3)]
        routes = json.dumps([f"nats://127.0.0.1:{port}" for port in route_ports])
        self.servers = [
            NatsServer(
                Path(directory) / f"node{node}",
                f"server_name: node{node}\n"
                f"http: 127.0.0.1:{self._monitor_ports[node]}\n"
                f"cluster {{ name: test, listen: 127.0.0.1:{route_ports[node]}, routes: {routes} }}\n{config}",
                binary,
            )
            for node in range(3)
        ]

    @property
    def urls(self):
        return [server.url for server in self.servers]

    @property
    def url(self):
        return ",".join(self.urls)

    def start(self):
        """Start the servers, and wait until JetStream has a leader that sees them all."""
        try:
            # About one new cluster in fifty on 2.10 leaves its third server out of JetStream until a restart.
            for _ in range(CLUSTER_STARTS):
                for server in self.servers:
                    server.start()
                if self._forms_within(START_TIMEOUT_S / CLUSTER_STARTS):
                    return self
                self.stop()
        except BaseException:
            self.stop()
            raise
        raise RuntimeError(f"No leader sees the whole cluster:\n{self.servers[0].log.read_text()[-2000:]}")

    def _forms_within(self, seconds):
        deadline = time.monotonic() + seconds
        while not any(self._leads_everyone(port) for port in self._monitor_ports):
            if time.monotonic() > deadline:
                return False
            time.sleep(5 * POLL_INTERVAL_S)
        return True

    def stop(self):
        for server in self.servers:
            server.stop()

    @staticmethod
    def _leads_everyone(monitor_port):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://127.0.0.1:{monitor_port}/jsz", timeout=5) as response:
            followers = json.load(response).get("meta_cluster", {}).get("replicas") or []
        return len(followers) == 2 and all(one["current"] and not one.get("offline") for one in followers)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()
