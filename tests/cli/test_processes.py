"""`turnstream serve --processes`."""

import re
import signal

import httpx
import psutil
import pytest

import turnstream
from tests.cli.support import SHOP, Cli, call
from tests.support.waiting import until

pytestmark = pytest.mark.slow


@pytest.fixture
def cli(tmp_path, nats_url, namespace):
    with Cli(tmp_path, "--nats", nats_url, "--namespace", namespace) as cli:
        yield cli


async def serving(serve, starts):
    await until(lambda: serve.err.count("Serving the gateway") == starts, what="the processes", timeout_s=60)
    return psutil.Process(serve.popen.pid).children()


async def test_a_child_that_dies_is_replaced_and_a_signal_drains_them_all(cli, nats_url, namespace, tmp_path):
    serve = cli.start("serve", "--config", SHOP, "--processes", 2, "--http", "127.0.0.1:0")
    first, second = await serving(serve, 2)
    first.kill()
    children = await serving(serve, 3)
    [url] = set(re.findall(r"http://[0-9.:]+/", serve.err))
    assert len(children) == 2 and second in children
    assert httpx.get(f"{url}readyz", trust_env=False).status_code == 200

    async with turnstream.connect(nats_url, namespace=namespace) as client:
        session = await client.create_session()
        async for event in session.stream(call("hold", until=tmp_path / "gate")):
            if event.type == "tool_execution_start":
                serve.popen.send_signal(signal.SIGTERM)
                await until(lambda: serve.err.count("Stopping when") == 2, what="the drain")
                (tmp_path / "gate").touch()
            assert event.type != "run_resumed"

    serve.finish()
    assert not any(child.is_running() for child in children)


async def test_children_do_not_outlive_a_supervisor_that_is_killed(cli):
    serve = cli.start("serve", "--processes", 2, "--http", "127.0.0.1:0")
    children = await serving(serve, 2)

    serve.popen.kill()

    await until(lambda: not any(child.is_running() and child.status() != "zombie" for child in children))


def test_children_that_cannot_start_end_the_command(cli, tmp_path):
    (tmp_path / "turnstream.toml").write_text("[storage]\nreplicas = 3\n")

    assert "could not start" in cli("serve", "--processes", 2, status=1).err
