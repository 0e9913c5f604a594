"""Newer servers cut a leaf link that carries a message past max_payload, even a reply of JetStream's own."""

import asyncio
import socket

import pytest

from tests.support.nats import NatsServer
from tests.support.waiting import until
from turnstream.bus.connection import NatsOptions, open_connection
from turnstream.bus.core import Bus
from turnstream.bus.streams import Streams

MAX_PAYLOAD = 65_536


@pytest.fixture
async def streams(tmp_path):
    """The hub's streams, from a leaf. The test fails if any message that reached the leaf was too large."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        link = f"127.0.0.1:{free.getsockname()[1]}"
    limit = f"max_payload: {MAX_PAYLOAD}"
    hub = f"{limit}\njetstream {{ domain: hub }}\nleafnodes {{ listen: {link} }}"
    leaf = f'{limit}\njetstream {{ domain: leaf }}\nleafnodes {{ remotes: [{{ url: "nats://{link}" }}] }}'
    with NatsServer(tmp_path / "hub", hub), NatsServer(tmp_path / "leaf", leaf) as server:
        await until(lambda: "Leafnode connection created" in server.log.read_text())
        nc = await open_connection(server.url, name="test", options=NatsOptions(jetstream_domain="hub"))
        await (bus := Bus(nc)).open()
        await (streams := Streams(bus, 1)).create("S", "s.>")
        try:
            yield streams
            assert "Leafnode connection closed" not in server.log.read_text()
        finally:
            await bus.close()
            await nc.close()


async def test_more_subjects_than_fit_in_a_reply_are_listed(streams):
    subjects = [f"s.timer.{number:060}" for number in range(2_500)]
    await asyncio.gather(*(streams.publish(subject, b"") for subject in [*subjects, "s.other"]))

    assert await streams.subjects("S", "s.timer.*") == subjects
    assert await streams.subjects("S", "s.other") == ["s.other"]


async def test_the_largest_message_that_we_store_is_read_back(streams):
    await streams.publish("s.large", data := bytes(streams.bus.max_stored_bytes), {"Note": "x" * 1_000})

    assert (await streams.last("S", "s.large")).data == data


async def test_a_larger_message_that_an_earlier_release_stored_is_found_and_copied(streams):
    await streams.publish("s.large", data := bytes(streams.bus.max_bytes), {"Note": "kept"})

    assert [one.seq async for one in streams.scan_heads("S", "s.*")] == [1]
    [[copy]] = [batch async for batch in streams.skim("S", 0)]
    assert (copy.data, copy.header("Note")) == (data, "kept")
