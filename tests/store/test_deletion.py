import json

import pytest

from tests.store import raw
from tests.store.rig import call, rigged
from tests.support.stack import Refused
from tests.support.waiting import until
from turnstream.protocol.errors import CommandError
from turnstream.protocol.events import SessionDeleted, SessionInfoChanged
from turnstream.testing import Hold

SECRET = "a-secret-to-be-forgotten"


async def places_of(rig, text):
    """The streams in which any subject, header or body has this text."""
    return {
        stream.split("_")[1]
        for stream in await raw.streams(rig.nc, rig.namespace)
        if any(text in repr(message) for message in await raw.messages(rig.nc, stream))
    }


@pytest.mark.parametrize("archived", [False, True], ids=["live", "archived"])
async def test_delete_leaves_the_content_in_no_stream_and_only_a_tombstone_on_the_feed(rig, archived):
    bystander = await rig.session("unrelated")
    session = await rig.session(SECRET, name=SECRET, key=SECRET, metadata={"note": SECRET}, requestId="r1")
    await rig.archive(session)
    await rig.run(session, SECRET * 50_000)
    await rig.events(session)
    await rig.feed(session)
    if archived:
        await rig.archive(session)
    assert await places_of(rig, SECRET) == {"BLOBS", "EVENTS", "TRANSFERS", "CATALOG" if archived else "LOG"}

    await rig.api.call(session, "delete", wait=True)

    assert await places_of(rig, SECRET) == set()
    assert await rig.live_streams(session) == []
    [tombstone] = await rig.events(session)
    assert tombstone.keys() == {"type", "sessionId", "seq", "time", "head", "hash"}
    assert [message.json for message in await rig.feed(session)] == [tombstone]
    assert raw.first_appearances(await rig.feed(bystander)) == await rig.events(bystander)


@pytest.mark.parametrize("overwrite", [False, True])
async def test_nats_overwrites_what_is_deleted_only_if_that_is_set(rig, overwrite):
    await rig.start(overwrite_deleted=overwrite)
    session = await rig.session(SECRET)
    await rig.archive(session)
    removals = [
        await rig.nc.subscribe(f"$JS.API.STREAM.MSG.DELETE.{rig.namespace.upper()}_{name}")
        for name in ("EVENTS", "BLOBS")
    ]
    await rig.state(session)  # By its reply, the server has the subscriptions.

    await rig.api.call(session, "delete", wait=True)

    assert [json.loads((await one.next_msg(10)).data)["no_erase"] for one in removals] == [not overwrite] * 2


async def test_a_deleted_session_stays_deleted_in_every_replica_and_frees_its_key(rig, nats_url, namespace):
    session = await rig.session("one", key="ticket-1", requestId="r1")
    await rig.feed(session)
    async with rigged(nats_url, namespace, only=["compaction"]) as other:
        stale = await other.store.logs.current(session)
        deleted = await rig.api.call(session, "delete", wait=True)
        with pytest.raises(CommandError, match="was deleted"):
            await stale.commit(lambda step: step.emit(SessionInfoChanged(name="back")))

    assert await rig.api.call(session, "delete", wait=True) == deleted
    for command, body in [("get_state", {}), ("get_commits", {}), ("prompt", {"message": "x"}), ("fork", {})]:
        with pytest.raises(Refused, match=r"not_found.*was deleted"):
            await rig.api.call(session, command, **body)
    await rig.api.create(key="ticket-1", requestId="r1")
    successor = await rig.api.create(key="ticket-1")
    assert [info["sessionId"] for info in await rig.listed()] == [successor] != [session]


async def test_deleting_a_running_session_stops_it_and_nothing_comes_back_on_the_feed(rig):
    session, hold = await rig.session(), Hold()
    rig.model.add([SECRET, hold])
    await rig.api.call(session, "prompt", message=SECRET)
    await hold.reached()

    await rig.api.call(session, "delete", wait=True)
    await rig.start()

    assert await places_of(rig, SECRET) == set()
    assert [message.json["type"] for message in await rig.feed(session)] == ["session_deleted"]


@pytest.mark.parametrize("archived", [False, True], ids=["live", "archived"])
async def test_a_fork_outlives_its_parent(rig, archived):
    parent = await rig.session(call("repeat", text="x", times=400_000))
    if archived:
        await rig.archive(parent)
    fork = await rig.fork(parent)
    events = await rig.events(fork)

    await rig.api.call(parent, "delete", wait=True)
    await rig.start()

    assert await rig.events(fork) == events
    assert await rig.run(fork, "more") == "Heard 5 messages."
    await rig.verify(fork)


async def test_include_forks_reaches_every_descendant_even_past_one_already_deleted(rig):
    root = await rig.session("unrelated")
    parent, sibling = await rig.fork(root), await rig.fork(root)
    await rig.run(parent, SECRET)
    child, archived_child = await rig.fork(parent), await rig.fork(parent)
    await rig.fork(child)
    await rig.archive(archived_child)
    await rig.api.call(child, "delete", wait=True)

    await rig.api.call(parent, "delete", wait=True, includeForks=True)

    assert [info["sessionId"] for info in await rig.listed()] == [sibling, root]
    assert await places_of(rig, SECRET) == set()


async def test_the_sweep_finishes_a_delete_that_got_no_further_than_its_closing_commit(rig, monkeypatch):
    monkeypatch.setattr("turnstream.store.lifecycle.delete.PASSES_AFTER_MS", (0, 3_600_000))
    session = await rig.session(SECRET)
    await rig.feed(session)
    log = await rig.store.logs.current(session)
    await log.commit(lambda step: step.emit(SessionDeleted(head=step.state.seq, hash=log.hash)))
    await rig.start()

    async def erased():
        return not await places_of(rig, SECRET)

    await until(erased, what="the erasure")
    assert [message.json["type"] for message in await rig.feed(session)] == ["session_deleted"]
