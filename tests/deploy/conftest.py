import signal
import sys
import time
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import pytest

from tests.deploy.support import DEPLOY, cluster, compose_services, make_certificate, process, replaced
from tests.support.nats import free_port
from turnstream.runtime import SERVICES


@pytest.fixture(scope="package")
def deployment(tmp_path_factory):
    """compose.yaml with TLS turned on: three servers, and a process for each service."""
    folder = tmp_path_factory.mktemp("deployment")
    ca = make_certificate(folder)
    with ExitStack() as stack:
        nodes, local = stack.enter_context(cluster(folder, {'# include "tls.conf"': 'include "tls.conf"'}))
        web = stack.enter_context(httpx.Client(trust_env=False))

        def wait_for(url, child, log):
            deadline = time.monotonic() + 60
            while True:
                try:
                    return web.get(url).raise_for_status()
                except httpx.HTTPError:
                    assert child.poll() is None and time.monotonic() < deadline, log.read_text()
                    time.sleep(0.05)

        def confine_client_to(session_id):
            for node in nodes:
                node.edit({"SESSION": session_id})
                node.process.send_signal(signal.SIGHUP)
                node.wait_for_log("Reloaded server configuration")

        for node in nodes:
            wait_for(f"{node.monitor}/healthz", node.process, node.folder / "log")
        addresses, environments, children = {}, {}, {}
        for name in SERVICES:
            service, addresses[name] = compose_services()[name], f"127.0.0.1:{free_port()}"
            arguments = [word.replace("0.0.0.0:8080", addresses[name]) for word in service["command"]]
            env = {key: replaced(value, local) for key, value in service["environment"].items()}
            environments[name] = env | {"TURNSTREAM_NATS_CA": str(ca)}
            command = [sys.executable, "-m", "turnstream", *arguments]
            children[name] = stack.enter_context(process(command, DEPLOY, environments[name], folder / f"{name}.log"))
        for name in SERVICES:
            wait_for(f"http://{addresses[name]}/readyz", children[name], folder / f"{name}.log")
        yield SimpleNamespace(
            folder=folder,
            nodes=nodes,
            ca=ca,
            addresses=addresses,
            env=environments["api"],
            confine_client_to=confine_client_to,
        )
