"""The files of deploy/ as local processes. Only addresses and folders are changed, to loopback and temporary ones."""

import os
import re
import shutil
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import yaml

from tests.recovery.servers import cluster_server
from tests.support.nats import free_port

DEPLOY = Path(__file__).parents[2] / "deploy"
# They begin like numbers, which the server would take an unquoted variable for.
SECRETS = {
    name: f"12e{position}{'ab' * 22}"
    for position, name in enumerate(
        ["SERVICE_PASSWORD", "CLIENT_PASSWORD", "AUDITOR_PASSWORD", "ROUTE_PASSWORD", "HTTP_TOKEN"]
    )
}


def compose_services():
    """With the variables filled in, as Compose does."""
    text = (DEPLOY / "compose.yaml").read_text()
    return yaml.safe_load(re.sub(r"\$\{(\w+)[^}]*\}", lambda match: SECRETS.get(match[1], ""), text))["services"]


def recent_server():
    binary, _, objection = cluster_server()
    if objection:
        pytest.skip(objection)
    return binary


def make_certificate(folder):
    if not shutil.which("openssl"):
        pytest.skip("needs the openssl command")
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -out tls.crt -keyout tls.key"
    command = ["openssl", *request.split(), "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return folder / "tls.crt"


def replaced(text, replacements):
    """In one pass, or the port 42229 that took the place of 4222 would be replaced again."""
    return re.sub("|".join(map(re.escape, replacements)), lambda match: replacements[match[0]], text)


class Node:
    """One server, with its own copy of deploy/nats."""

    def __init__(self, folder):
        self.folder = folder
        self.ports = {port: free_port() for port in (4222, 6222, 8222)}
        self.url, self.monitor = f"nats://127.0.0.1:{self.ports[4222]}", f"http://127.0.0.1:{self.ports[8222]}"
        local = {"/data": str(folder / "data"), "/etc/nats-tls": str(folder.parent)}
        for inside, outside in self.ports.items():
            local |= {f"{host}:{inside}": f"127.0.0.1:{outside}" for host in ("0.0.0.0", "127.0.0.1")}
        shutil.copytree(DEPLOY / "nats", folder)
        self.edit(local)

    def edit(self, replacements):
        for file in self.folder.glob("*.conf"):
            file.write_text(text := replaced(file.read_text(), replacements))
            assert "0.0.0.0" not in text

    @contextmanager
    def running(self, binary, config, env):
        with process([binary, "--config", config], self.folder, env, self.folder / "log") as self.process:
            self.wait_for_log("Server is ready")
            yield self

    def wait_for_log(self, text):
        deadline = time.monotonic() + 60
        while text not in (log := (self.folder / "log").read_text()):
            assert self.process.poll() is None and time.monotonic() < deadline, log
            time.sleep(0.01)


@contextmanager
def process(command, folder, env, log):
    with log.open("ab") as output:
        child = subprocess.Popen(command, cwd=folder, env=os.environ | env, stdout=output, stderr=output)
    try:
        yield child
    finally:
        child.kill()
        child.wait()


@contextmanager
def cluster(folder, edits):
    """The servers of compose.yaml, and what turns their addresses into local ones."""
    binary, services = recent_server(), compose_services()
    nodes = {name: Node(folder / name) for name in services if name.startswith("nats-")}
    local = {f"{name}:{port}": f"127.0.0.1:{to}" for name, node in nodes.items() for port, to in node.ports.items()}
    with ExitStack() as stack:
        for name, node in nodes.items():
            node.edit(edits)
            env = {key: replaced(value, local) for key, value in services[name]["environment"].items()}
            stack.enter_context(node.running(binary, Path(services[name]["command"][-1]).name, env))
        yield list(nodes.values()), local
