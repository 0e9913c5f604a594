"""Readers outlast an outage of any length, and a connection outlasts being dropped."""

import asyncio
from contextlib import aclosing

import pytest

import turnstream
from tests.client.stand_in import SESSION, StandIn
from tests.client.test_feed import publisher
from tests.support.nats import NatsServer
from tests.support.waiting import until
from turnstream.bus.connection import open_connection


@pytest.fixture
async def site(tmp_path, monkeypatch, short_silence):
    """A server, an api service on it, and a client whose commands give up at once."""
    monkeypatch.setattr("turnstream.client.outage.QUIET_FOR_S", 0.3)
    monkeypatch.setattr("turnstream.client.feed.reader._FETCH_S", 0.2)
    with NatsServer(tmp_path) as server:
        nc = await open_connection(server.url, name="stand-in")
        async with turnstream.connect(server.url, retry_for_s=0) as client:
            yield server, await StandIn(nc, client.namespace).start(), client
        await nc.close()


async def test_a_watcher_waits_for_nats_and_says_so(site, caplog):
    server, api, client = site
    api.commit()
    async with aclosing((await client.open_session(SESSION)).watch()) as events:
        assert (await anext(events)).seq == 1
        server.stop()
        second = asyncio.ensure_future(anext(events))
        await until(lambda: "The watcher of s1 is waiting" in caplog.text)
        api.commit()
        server.start()

        assert (await second).seq == 2
    assert "The watcher of s1 goes on" in caplog.text


@pytest.mark.parametrize("has_started", [True, False])
async def test_a_feed_reader_waits_for_nats_and_says_so(site, caplog, has_started):
    server, api, client = site
    publish = await publisher(api)
    async with client.feed(durable="desk") as feed:
        if has_started:
            await publish(api.commit("agent_start"))
            await anext(aiter(feed))
        server.stop()
        await until(lambda: not client.nc.is_connected)

        async def next_turn():
            return await anext(event async for event in feed if event.type == "turn_start")

        turn = asyncio.create_task(next_turn())
        await until(lambda: "The feed reader is waiting" in caplog.text)
        assert "where it stopped. Cannot read the feed (" in caplog.text
        server.start()
        await until(lambda: api.nc.stats["reconnects"])
        await publish(logged := api.commit())

        assert (await turn).seq == logged["seq"]
    assert "The feed reader goes on" in caplog.text


async def test_a_feed_reader_waits_out_a_restore_and_goes_on_from_the_restored_place(site, caplog):
    _, api, client = site
    jetstream, names = api.nc.jetstream(), api.subjects
    await (await publisher(api))(first := api.commit())
    async with client.feed(durable="desk") as feed:
        await anext(aiter(feed))
        await jetstream.add_stream(name=names.restoring_stream, subjects=["restoring"])
        await jetstream.delete_stream(names.feed_stream)
        second = asyncio.ensure_future(anext(aiter(feed)))
        await until(lambda: "The feed reader is waiting" in caplog.text)

        asked = await api.nc.subscribe(f"$JS.API.STREAM.INFO.{names.restoring_stream}")
        await (await publisher(api))(first, api.commit())
        await asked.next_msg(10)
        await jetstream.add_consumer(
            names.feed_stream, durable_name="desk", deliver_policy="by_start_sequence", opt_start_seq=2
        )
        await jetstream.delete_stream(names.restoring_stream)

        assert (await second).seq == 2


async def test_a_reader_with_no_name_keeps_its_place_when_nats_drops_its_consumer(site):
    _, api, client = site
    publish, jetstream = await publisher(api), api.nc.jetstream()
    await publish(*[api.commit() for _ in range(5)])
    async with client.feed() as feed:
        assert [(await anext(aiter(feed))).seq for _ in range(5)] == [1, 2, 3, 4, 5]
        [consumer] = await jetstream.consumers_info(api.subjects.feed_stream)
        await jetstream.delete_consumer(api.subjects.feed_stream, consumer.name)
        await publish(api.commit())

        assert (await anext(aiter(feed))).seq >= 5


async def test_a_connection_that_the_server_drops_with_an_error_comes_back(site):
    _, _, client = site
    await client.nc.publish("anywhere", bytes(client.nc.max_payload), headers={"Counts": "too"})

    await until(lambda: client.nc.stats["reconnects"] and client.nc.is_connected)
    assert (await client.open_session(SESSION)).id == SESSION
