import pytest

import turnstream
from tests.client.stand_in import StandIn
from turnstream.bus.connection import open_connection


@pytest.fixture
async def api(nats_url, namespace):
    nc = await open_connection(nats_url, name="stand-in")
    yield await StandIn(nc, namespace).start()
    await nc.close()


@pytest.fixture
async def client(nats_url, namespace):
    async with turnstream.connect(nats_url, namespace=namespace) as client:
        yield client


@pytest.fixture
def short_silence(monkeypatch):
    monkeypatch.setattr("turnstream.client.following.live.SILENCE_S", 0.05)
