"""Events go on the feed in batches, which sessions share, and each of which is stored whole or not at all."""

import asyncio

import pytest

from tests.support.nats import NatsCluster
from tests.support.stack import caller
from turnstream.bus.continuity import Interrupted
from turnstream.store import Store
from turnstream.store.format.commits import Announcement

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with NatsCluster(tmp_path_factory.mktemp("cluster")) as started:
        yield started


@pytest.fixture(params=[1, 3], ids=["one server", "cluster"])
def replicas(request):
    return request.param


@pytest.fixture
def url(request, replicas, nats_url):
    return request.getfixturevalue("cluster").url if replicas > 1 else nats_url


@pytest.fixture
async def store(url, replicas, namespace):
    async with caller(url, namespace) as api:
        if (api.nc.connected_server_version.major, api.nc.connected_server_version.minor) < (2, 12):
            pytest.skip("nats-server has batches from 2.12")
        opened = await Store.open(api.nc, namespace, replicas=replicas)
        yield opened
        await opened.close()


def events(first, last):
    return [("hash", Announcement("turn_start", seq, 1, b"%d" % seq)) for seq in range(first, last + 1)]


async def on_feed(store):
    return [message async for message in store.streams.scan(store.names.feed_stream, store.names.feed())]


async def seqs_of(store, session):
    return [
        int(message.data) async for message in store.streams.scan(store.names.feed_stream, store.names.feed(session))
    ]


async def test_many_events_take_few_batches(store):
    await store.feed.publish("s", events(1, 600))

    stored = await on_feed(store)
    assert [int(message.data) for message in stored] == list(range(1, 601))
    assert [int(message.data) for message in stored if message.header("Nats-Batch-Commit")] == [512, 600]


async def test_events_that_follow_repeated_ones_are_stored(store):
    await store.feed.publish("s", events(1, 3))

    await store.feed.publish("s", events(2, 40))

    assert await seqs_of(store, "s") == list(range(1, 41))


async def test_sessions_share_a_batch(store):
    await asyncio.gather(*(store.feed.publish(session, events(1, 10)) for session in "abcde"))

    assert len({message.header("Nats-Batch-Id") for message in await on_feed(store)} - {""}) == 1
    assert [await seqs_of(store, session) for session in "abcde"] == [list(range(1, 11))] * 5


async def test_one_sessions_repeat_costs_the_others_in_its_batch_nothing(store):
    await store.feed.publish("c", events(1, 2))

    await asyncio.gather(*(store.feed.publish(session, events(1, 10)) for session in "abcde"))

    assert [await seqs_of(store, session) for session in "abcde"] == [list(range(1, 11))] * 5


async def test_a_session_whose_sender_is_cancelled_is_still_stored(store):
    sender, other = (asyncio.create_task(store.feed.publish(session, events(1, 100))) for session in "ab")
    asyncio.get_running_loop().call_soon(lambda: asyncio.get_running_loop().call_soon(sender.cancel))

    await other

    assert sender.cancelled()
    assert list(dict.fromkeys(await seqs_of(store, "b"))) == list(range(1, 101))  # Both batches may be stored.


async def test_events_that_must_not_outlast_a_break_go_in_no_other_sessions_batch(store):
    continuity = store.bus.continuity

    async def fenced():
        with continuity.unbroken():
            continuity.note_break()
            await store.feed.publish("old", events(1, 40))

    _, error = await asyncio.gather(store.feed.publish("new", events(1, 40)), fenced(), return_exceptions=True)

    assert isinstance(error, Interrupted)
    assert (await seqs_of(store, "new"), await seqs_of(store, "old")) == (list(range(1, 41)), [])


@pytest.mark.parametrize("lost", ["1", "20", "40"])
async def test_a_lost_message_leaves_no_gap(store, monkeypatch, lost):
    publish, dropped = store.bus.nc.publish, []

    async def lossy(subject, data=b"", reply="", headers=None):
        if (headers or {}).get("Nats-Batch-Sequence") == lost:
            dropped.append(data)
        else:
            await publish(subject, data, reply, headers)

    monkeypatch.setattr(store.bus.nc, "publish", lossy)

    await store.feed.publish("s", events(1, 40))

    assert dropped == [lost.encode()]
    assert await seqs_of(store, "s") == list(range(1, 41))


@pytest.mark.parametrize("replicas", [1])
async def test_one_server_gets_no_batch_if_what_is_deleted_must_be_overwritten(store):
    careful = await Store.open(store.bus.nc, store.names.namespace, overwrite_deleted=True)

    await careful.feed.publish("s", events(1, 100))

    assert [message.header("Nats-Batch-Id") for message in await on_feed(store)] == [""] * 100
    await careful.close()
