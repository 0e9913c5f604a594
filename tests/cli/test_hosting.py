import os
import signal
from pathlib import Path

import pytest

import turnstream
from tests.cli.support import SHOP, Cli, call
from turnstream.agents import Agent, Storage

pytestmark = pytest.mark.slow


async def test_a_running_services_agent_is_not_replaced_by_the_folders(cli, client):
    (cli.folder / "turnstream.toml").write_text("[agents.default]\n")
    before = await client.agents()
    run = cli("run", call("echo", text="from the shop"))
    assert "returned: from the shop" in run.out
    assert "not turnstream.toml" in run.err
    assert await client.agents() == before


async def test_serve_tells_clients_how_to_connect_and_a_borrower_outlives_it(alone):
    serve = alone.start("serve", "--json").wait_for("NATS_URL")
    url_file = Path(os.environ["XDG_DATA_HOME"], "turnstream/nats/url")
    assert str(url_file) in serve.err
    assert url_file.with_name("token").read_text().strip() not in serve.err
    async with turnstream.connect(url_file.read_text().strip()) as client:
        assert [agent.name for agent in await client.agents()] == ["default"]

    chat = alone.start("chat")
    chat.type("What is 1 + 1?\n")
    chat.wait_for("returned: 2")
    os.killpg(serve.popen.pid, signal.SIGINT)  # As a terminal sends it.
    serve.finish()

    chat.type("What is 2 + 2?\n")
    assert "returned: 4" in chat.finish().out


async def test_on_a_shared_server_the_built_in_agent_never_replaces_one_whose_worker_left(
    tmp_path, nats_url, namespace
):
    with Cli(tmp_path, "--nats", nats_url, "--namespace", namespace) as cli:
        api = cli.start("serve", "--only", "api")
        worker = cli.start("serve", "--config", SHOP, "--only", "turns").wait_for("Serving")
        api.wait_for("Serving")
        worker.popen.terminate()
        worker.finish()

        assert "give its --config" in cli("run", "hello", status=1).err
        async with turnstream.connect(nats_url, namespace=namespace) as client:
            [agent] = [agent for agent in await client.agents() if agent.name == "default"]
        assert "refund" in agent.tools


def refund():
    """Refund an order."""


async def leave_deployed(name="default", **where):
    """A deployment whose only process has stopped."""
    async with turnstream.serve([Agent(name=name, tools=[refund])], **where) as client:
        return await client.agents()


@pytest.mark.parametrize(
    ("command", "file", "deployed"),
    [
        (["run", "hello"], None, "default"),
        (["chat"], "", "default"),
        (["run", "hello"], "[agents.default]\n", "default"),
        (["run", "hello"], "", "support"),
        (["serve"], None, "default"),
        (["serve", "--only", "compaction"], "[storage]\ncache_mb = 1\n", "support"),
    ],
)
async def test_a_stopped_deployment_is_not_served_with_another_definition(
    tmp_path, nats_url, namespace, command, file, deployed
):
    [before] = await leave_deployed(deployed, nats=nats_url, namespace=namespace)
    if file is not None:
        (tmp_path / "turnstream.toml").write_text(file)
    with Cli(tmp_path, "--nats", nats_url, "--namespace", namespace) as cli:
        assert "give its --config" in cli(*command, status=1).err
    async with turnstream.serve([], nats=nats_url, namespace=namespace, only=["api"]) as client:
        assert [(agent.name, agent.digest) for agent in await client.agents()] == [(deployed, before.digest)]


async def test_a_stopped_deployment_is_served_with_its_own_file(tmp_path, nats_url, namespace):
    with Cli(tmp_path, "--nats", nats_url, "--namespace", namespace, "--config", SHOP) as cli:
        for _ in range(2):
            assert "returned: again" in cli("run", call("echo", text="again")).out


async def test_on_the_local_server_the_built_in_agent_follows_a_first_program_but_not_a_deployment(alone):
    async with turnstream.serve([Agent(name="default")]):
        pass
    alone("run", "hello")

    await leave_deployed()
    assert "--namespace demo" in alone("run", "hello", status=1).err
    alone("run", "hello", "--namespace", "demo")


async def test_the_built_in_agent_stops_when_a_real_one_arrives(tmp_path, nats_url, namespace):
    with Cli(tmp_path, "--nats", nats_url, "--namespace", namespace) as cli:
        serve = cli.start("serve").wait_for("Serving")
        await leave_deployed(nats=nats_url, namespace=namespace)
        assert "give its --config" in serve.finish(1).err


async def test_standing_in_registers_no_other_agent_and_keeps_the_feeds_retention(tmp_path, nats_url, namespace):
    (tmp_path / "turnstream.toml").write_text("[agents.one]\n[agents.other]\n[storage]\nfeed_retention_s = 60\n")
    month = Storage(feed_retention_s=30 * 86_400)
    async with turnstream.serve([], nats=nats_url, namespace=namespace, storage=month):
        pass
    with Cli(tmp_path, "--nats", nats_url, "--namespace", namespace) as cli:
        cli("run", "--agent", "one", "hello")
    async with turnstream.serve([], nats=nats_url, namespace=namespace, only=["api"]) as client:
        assert [agent.name for agent in await client.agents()] == ["one"]
        feed = await client.nc.jetstream().stream_info(f"{namespace.upper()}_EVENTS")
    assert feed.config.max_age == month.feed_retention_s


async def test_a_second_signal_stops_serve_without_waiting_for_its_work(tmp_path, nats_url, namespace):
    with Cli(tmp_path, "--nats", nats_url, "--namespace", namespace) as cli:
        serve = cli.start("serve", "--config", SHOP).wait_for("Serving")
        async with turnstream.connect(nats_url, namespace=namespace) as client:
            async for event in (await client.create_session()).stream(call("hold", until=tmp_path / "never")):
                if event.type == "tool_execution_start":
                    break
        serve.popen.terminate()
        serve.wait_for("Stopping").popen.terminate()
        serve.finish(128 + signal.SIGTERM)
