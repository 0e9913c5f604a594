"""NATS servers that restart, die or lose their leaders."""

from types import SimpleNamespace

import pytest

from tests.recovery.deployment import deployed, done_by
from tests.recovery.servers import cluster_server
from tests.store import raw
from tests.support.nats import NatsCluster, NatsServer
from turnstream.bus.server import check_server_version
from turnstream.protocol.errors import ConfigError

pytestmark = pytest.mark.slow

EVERYTHING = "api,turns,compaction,fanout"


async def test_four_separate_processes_work_together_and_ride_out_a_restart_of_nats(tmp_path):
    with NatsServer(tmp_path / "nats") as server:
        async with deployed(server.url, "apart", tmp_path) as site:
            processes = await site.start("turns", "api", "compaction", "fanout")
            session = await site.session("call quick")
            await site.begin(session, "gated")

            server.stop()
            site.open_gate()
            server.start()

            assert await site.settled(session) == ["completed"] * 2
            assert len(site.executions("gated")) == 1
            assert (await site.send(f"{session}.compact", wait=True, requestId="c"))["summary"]
            await site.run(session, "hello")
            assert await site.settled(session) == ["completed"] * 3
            assert [one.process.poll() for one in processes] == [None] * 4


async def test_after_a_kill_of_everything_the_history_is_the_same_and_the_run_goes_on(tmp_path):
    with NatsServer(tmp_path / "nats") as server:
        async with deployed(server.url, "whole", tmp_path) as site:
            [first] = await site.start(EVERYTHING)
            session = await site.session("hello", "call quick")
            await site.begin(session, "gated")
            await site.send(f"{session}.follow_up", message="acknowledged a moment before")
            before = await site.events(session)

            server.kill()
            first.kill()
            site.open_gate()
            server.start()
            [second] = await site.start(EVERYTHING)

            assert await site.settled(session) == ["completed"] * 4
            assert (await site.events(session))[: len(before)] == before
            assert await site.results(session) == [done_by(first), done_by(second)]
            assert await site.session("and on") == session


async def test_a_cluster_elects_new_leaders_in_the_middle_of_a_run_and_no_tool_runs_twice(tmp_path):
    binary, _, objection = cluster_server()
    if objection:
        pytest.skip(objection)
    with NatsCluster(tmp_path / "nats", binary=binary) as cluster:
        async with deployed(cluster.url, "three", tmp_path, replicas=3) as site:
            await site.start(EVERYTHING, EVERYTHING)
            session = await site.session("call quick")
            await site.begin(session, "gated")
            names = await raw.streams(site.api.nc, "three")
            infos = {name: await raw.api(site.api.nc, f"STREAM.INFO.{name}") for name in names}
            assert {info["config"]["num_replicas"] for info in infos.values()} == {3}
            [leader] = [info["cluster"]["leader"] for name, info in infos.items() if session in name]

            cluster.servers[int(leader.removeprefix("node"))].kill()
            site.open_gate()
            await site.send(f"{session}.prompt", message="meanwhile", streamingBehavior="followUp", requestId="r")

            assert await site.settled(session) == ["completed"] * 3
            assert len(site.executions("gated")) == 1


@pytest.mark.parametrize(
    ("version", "clustered", "refusal"),
    [
        ((2, 9, 25), False, "2.9.25 is too old. Upgrade it to 2.10.0 or later."),
        ((2, 10, 26), True, "2.10.26 is too old for a cluster. Upgrade it to 2.10.27 or later."),
    ],
)
def test_an_old_server_is_refused_by_name(version, clustered, refusal):
    server = SimpleNamespace(**dict(zip(("major", "minor", "patch"), version, strict=True)))
    bus = SimpleNamespace(nc=SimpleNamespace(connected_server_version=server), clustered=clustered)

    with pytest.raises(ConfigError, match=refusal):
        check_server_version(bus, replicas=1)
