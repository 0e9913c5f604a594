"""One customer's share of the store's room leaves some for the others."""

import pytest

from tests.store.rig import rigged
from tests.store.test_full_store import limited_to
from tests.support.nats import NatsCluster, NatsServer
from turnstream import Client, CommandError
from turnstream.bus.capacity import Capacity
from turnstream.pools import Holder, on_behalf_of
from turnstream.store.tables import room

TEXT = "x" * 100_000


@pytest.fixture
async def client(tmp_path, monkeypatch):
    monkeypatch.setattr(room, "MEASURE_EVERY_S", 0)
    with limited_to(NatsServer(tmp_path), "10MB") as server:
        async with rigged(server.url, "small") as rig:
            yield Client(rig.api.nc, "small")


async def append(client, session, request_id):
    return await client.request("append_entry", {"customType": "t", "data": TEXT, "requestId": request_id}, session.id)


async def fill(client, session):
    """How many entries were taken, and why the next was not."""
    for number in range(100):
        try:
            await append(client, session, f"r{number}")
        except CommandError as error:
            return number, error
    raise AssertionError("Nothing was refused.")


async def test_a_user_and_then_their_tenant_are_refused_while_the_store_has_room_for_others(client):
    own, colleagues, others = [await client.create_session(tenant=name) for name in ("noisy", "noisy", "quiet")]

    with on_behalf_of(Holder.of("noisy", "ann")):
        taken, refusal = await fill(client, own)
        assert (refusal.code, refusal.message[:29]) == ("too_large", "This token has used its share")
        assert 10 < taken < 25
        assert await append(client, own, "r0")  # A repeat still gets its reply.
    taken, refusal = await fill(client, colleagues)

    assert taken and refusal.message.startswith("This tenant has used its share")
    assert (await others.run("Hello.")).text
    await own.delete()


async def test_forks_count_for_their_size_and_cannot_fill_the_store(client):
    session, others = [await client.create_session(tenant=name) for name in ("noisy", "quiet")]
    for number in range(5):
        await append(client, session, f"r{number}")

    with pytest.raises(CommandError, match="This tenant has used its share"):
        for _ in range(13):
            await session.fork()

    assert await append(client, others, "r0")


@pytest.mark.slow
async def test_a_cluster_tells_its_size_with_no_limit_on_the_account(tmp_path):
    with NatsCluster(tmp_path, "jetstream { max_file_store: 10MB }") as cluster:
        async with rigged(cluster.urls[0], "small", only=["api"]) as rig:
            streams = rig.store.streams
            before = await streams.config("SMALL_TRANSFERS")

            _, size_bytes = await Capacity(streams, "small").used_and_size()

            assert size_bytes == pytest.approx(10 * 2**20, rel=0.02)
            assert await streams.config("SMALL_TRANSFERS") == before
