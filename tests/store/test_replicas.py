"""The number of replicas belongs to the namespace, and not to the process that makes a stream."""

import pytest

import turnstream
from tests.deploy.support import recent_server
from tests.store import raw
from tests.support.nats import NatsCluster
from turnstream import Agent, Storage


@pytest.fixture(scope="module")
def cluster_url(tmp_path_factory):
    with NatsCluster(tmp_path_factory.mktemp("cluster"), binary=recent_server()) as cluster:
        yield cluster.url


async def replicas_after_a_run(url, namespace, configured):
    """Those of the shared streams, and those of the new session's."""
    storage = Storage(replicas=configured)
    async with turnstream.serve([Agent(name="default")], nats=url, namespace=namespace, storage=storage) as client:
        session = await client.create_session()
        await session.run("Hello.")
        found = {
            name: (await raw.api(client.nc, f"STREAM.INFO.{name}"))["config"]["num_replicas"]
            for name in await raw.streams(client.nc, namespace)
        }
    [own] = [count for name, count in found.items() if session.id in name]
    return {count for name, count in found.items() if "_LOG_" not in name}, own


@pytest.mark.slow
@pytest.mark.parametrize(
    ("configured", "expected"), [([None, 1], [3, 3]), ([1, None, 3, None], [1, 1, 3, 3]), ([3, 5], [3, 3])]
)
async def test_on_a_cluster_a_process_can_raise_the_number_but_never_lower_it(
    cluster_url, namespace, configured, expected
):
    found = [await replicas_after_a_run(cluster_url, namespace, count) for count in configured]

    assert found == [({count}, count) for count in expected]


async def test_a_number_that_the_server_cannot_keep_is_reported_and_breaks_nothing(nats_url, namespace, caplog):
    assert [await replicas_after_a_run(nats_url, namespace, count) for count in (None, 3)] == [({1}, 1)] * 2
    assert "storage.replicas is 3, but the namespace keeps 1" in caplog.text
