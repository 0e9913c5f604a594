import json
from unittest.mock import AsyncMock

import pytest

from tests.store import raw
from tests.store.rig import rigged
from tests.support.nats import NatsServer
from tests.support.stack import Refused, replica
from tests.support.waiting import until
from turnstream import Agent
from turnstream.store.lifecycle import delete
from turnstream.testing import Hold


def limited_to(server, size):
    server.config = f"jetstream {{ store_dir: {json.dumps(str(server.directory))}, max_file_store: {size} }}"
    return server


@pytest.fixture
async def small(tmp_path):
    with limited_to(NatsServer(tmp_path), "2MB") as server:
        async with rigged(server.url, "small") as rig:
            rig.server = server
            yield rig


async def fill(rig, session):
    """Append until not even a small entry fits. Returns the acknowledged seqs."""
    acknowledged = []
    for size in (100_000, 1):
        with pytest.raises(Refused, match=r"unavailable: The store is full.*max_file_store"):
            while len(acknowledged) < 2_000:
                reply = await rig.api.call(session, "append_entry", customType="filler", data="x" * size)
                acknowledged.append(reply["seq"])
    return acknowledged


async def test_a_full_store_says_so_keeps_what_it_acknowledged_and_goes_on_once_it_has_room(small):
    session, running, hold = await small.session("one"), await small.session(), Hold()
    small.model.add([hold, "finished at last"])
    await small.api.call(running, "prompt", message="wait")
    await hold.reached()

    acknowledged = await fill(small, session)
    hold.release()
    for subject, body in [("create", {}), (f"{session}.prompt", {"message": "two"}), (f"{session}.fork", {})]:
        with pytest.raises(Refused, match="The store is full"):
            await small.api.request(subject, body)
    events = await small.events(session)
    assert [event["seq"] for event in events if event["type"] == "entry_appended"] == acknowledged

    limited_to(small.server, "100MB").restart()

    await small.api.ready()
    assert (await small.settled(running))["text"] == "finished at last"
    assert await small.events(session) == events
    assert raw.first_appearances(await small.feed(session)) == events
    assert await small.run(session, "two") == "Heard 3 messages."
    assert [info["sessionId"] for info in await small.listed()] == [running, session]


async def test_services_start_on_a_full_store_so_that_it_can_be_read(small):
    session = await small.session("one")
    acknowledged = await fill(small, session)

    await small.start()

    assert (await small.verify(session)).head == acknowledged[-1]
    async with replica(small.server.url, small.namespace, Agent(name="not-yet-registered")):
        pass


@pytest.mark.parametrize("kind", ["idle", "archived", "running", "waiting"])
async def test_a_delete_frees_a_full_store(small, kind):
    session, filler = await small.session("one", key="k"), await small.session()
    await small.api.call(session, "append_entry", customType="filler", data="x" * 300_000)
    await small.feed(session)
    await small.start(only=["api", "turns"])  # Or the filler's events would take the room, on their way to the feed.
    if kind == "archived":
        await small.archive(session)
    elif kind == "running":
        small.model.add([hold := Hold()])
        await small.api.call(session, "prompt", message="wait")
        await hold.reached()
    elif kind == "waiting":
        await small.ask_for_refund(session)
    acknowledged = await fill(small, filler)
    before = await small.state(session)

    await small.api.call(session, "delete", wait=True)

    [tombstone] = await small.events(session)
    assert (tombstone["type"], tombstone["head"] >= before["seq"]) == ("session_deleted", True)
    assert [message.json for message in await small.feed(session)] == [tombstone]
    assert [info["sessionId"] for info in await small.listed()] == [filler]
    assert await small.api.create(key="k") != session
    assert (await small.verify(filler)).head == acknowledged[-1]
    assert not await raw.streams(small.nc, small.namespace, "DELETING")


async def test_the_sweep_finishes_a_delete_on_a_full_store_whose_process_died(small, monkeypatch):
    session = await small.session("one")
    await fill(small, session)
    with monkeypatch.context() as patch, pytest.raises(SystemError):
        patch.setattr(delete, "finish_pending", AsyncMock(side_effect=SystemError))
        await small.start(only=["compaction"])
        await delete.delete(small.store, await small.store.logs.current(session))

    await small.start()

    async def finished():
        return not await raw.streams(small.nc, small.namespace, "DELETING")

    await until(finished, what="the pending delete")
    assert await small.listed() == [] and await used_bytes(small) < 50_000


async def test_a_pending_delete_comes_after_what_the_session_logged_once_there_was_room(small):
    session = await small.session("one")
    pending = await delete._tombstone_for(small.store, await small.store.logs.current(session), "")
    await small.run(session, "two")
    head = (await small.state(session))["seq"]

    await delete.finish_pending(small.store, pending)

    assert [event["seq"] for event in await small.events(session)] == [head + 1]


async def test_deleting_a_session_gives_its_room_back(small):
    await small.session("one")
    session = await small.session()
    for _ in range(3):
        await small.api.call(session, "append_entry", customType="filler", data="x" * 100_000)
        await small.archive(session)
    assert await used_bytes(small) > 500_000

    await small.api.call(session, "delete", wait=True)

    assert await used_bytes(small) < 50_000


async def used_bytes(rig):
    return (await raw.api(rig.nc, "INFO"))["storage"]
