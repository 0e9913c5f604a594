"""In a cluster, a session's events go on the feed in batches, each stored whole or not at all."""

import asyncio

import pytest

from tests.support.nats import NatsCluster
from tests.support.stack import caller
from turnstream.bus.core import NoAnswer
from turnstream.store import Store
from turnstream.store.format.commits import Announcement

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with NatsCluster(tmp_path_factory.mktemp("cluster")) as started:
        yield started


@pytest.fixture
async def store(cluster, namespace):
    async with caller(cluster.url, namespace) as api:
        if (api.nc.connected_server_version.major, api.nc.connected_server_version.minor) < (2, 12):
            pytest.skip("nats-server has batches from 2.12")
        opened = await Store.open(api.nc, namespace, replicas=3)
        yield opened
        await opened.close()


def events(first, last):
    return [("hash", Announcement("turn_start", seq, 1, b"%d" % seq)) for seq in range(first, last + 1)]


async def on_feed(store):
    return [message async for message in store.streams.scan(store.names.feed_stream, store.names.feed())]


async def test_many_events_take_few_batches(store):
    await store.feed.publish("s", events(1, 200))

    stored = await on_feed(store)
    assert [int(message.data) for message in stored] == list(range(1, 201))
    assert [int(message.data) for message in stored if message.header("Nats-Batch-Commit")] == [128, 200]


async def test_events_that_follow_repeated_ones_are_stored(store):
    await store.feed.publish("s", events(1, 3))

    await store.feed.publish("s", events(2, 6))

    assert [int(message.data) for message in await on_feed(store)] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("lost", ["1", "3", "5"])
async def test_a_lost_message_leaves_no_gap(store, monkeypatch, lost):
    send, dropped = store.streams.send, []

    def lossy(subject, data, headers=None):
        if (headers or {}).get("Nats-Batch-Sequence") != lost:
            return send(subject, data, headers)
        dropped.append(data)
        return asyncio.ensure_future(time_out())

    async def time_out():
        raise NoAnswer("it was lost")

    monkeypatch.setattr(store.streams, "send", lossy)

    await store.feed.publish("s", events(1, 5))

    assert dropped == [lost.encode()]
    assert [int(message.data) for message in await on_feed(store)] == [1, 2, 3, 4, 5]
