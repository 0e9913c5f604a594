"""A damaged log is reported, holds up no other, and can be forked from its last good point and deleted."""

import json

import pytest

from tests.store import raw
from tests.support.stack import Refused
from turnstream.store.lifecycle.rebuild import rebuild_catalog
from turnstream.store.tables import segments


async def subject_of(rig, session):
    [stream] = await rig.live_streams(session)
    return (await raw.api(rig.nc, f"STREAM.INFO.{stream}"))["config"]["subjects"][0]


async def break_the_chain(rig, session):
    await rig.write_as_another_version(session, [], prev="0" * 64)


async def add_garbage(rig, session):
    await rig.nc.jetstream().publish(await subject_of(rig, session), b"\xff not JSON")


async def lose_the_stream(rig, session):
    await raw.api(rig.nc, f"STREAM.DELETE.{(await rig.live_streams(session))[0]}")


async def lose_a_blob(rig, session):
    await rig.store.blobs.remove_kind(session, (await subject_of(rig, session)).rpartition(".")[2])


async def lose_a_segment(rig, session):
    await rig.archive(session)
    last = max(await segments.stored(rig.store.blobs, session), key=lambda segment: segment.last)
    await rig.store.blobs.remove(session, segments.KIND, last.name)


async def two_turns(rig):
    """The first is archived, in a segment of its own. The second is live, and begins with a large commit."""
    session = await rig.session("1" * 600_000)
    await rig.archive(session)
    await rig.store.blobs.remove_kind(session, "snapshot")
    await rig.run(session, "2" * 300_000)
    await rig.feed(session)
    return session


@pytest.mark.slow
@pytest.mark.parametrize(
    ("damage", "turns_kept"),
    [(break_the_chain, 1), (add_garbage, 2), (lose_the_stream, 1), (lose_a_blob, 1), (lose_a_segment, 0)],
)
async def test_a_damaged_session_is_forked_from_its_last_good_point_and_deleted(rig, damage, turns_kept):
    healthy, session = await rig.session("one"), await two_turns(rig)
    await damage(rig, session)
    await rig.store.blobs.remove_kind(session, "snapshot")
    await rig.start()

    with pytest.raises(Refused, match=r"is damaged.*Fork it"):
        await rig.api.call(session, "prompt", message="three")
    listed = {info["sessionId"]: info.get("unreadable") for info in await rig.listed()}
    assert listed[healthy] is None and (listed[session] or damage is lose_a_segment)
    await rebuild_catalog(rig.store, lambda _: None)

    with pytest.raises(Refused, match="its last good point is"):
        await rig.fork(session, seq=1_000)
    fork = await rig.fork(session)
    await rig.api.call(session, "delete", wait=True)

    assert await rig.run(fork, "again") == f"Heard {2 * turns_kept + 1} messages."
    await rig.verify(fork)
    with pytest.raises(Refused, match="was deleted"):
        await rig.state(session)
    assert not await rig.live_streams(session) and not await segments.stored(rig.store.blobs, session)
    assert [message.json["type"] for message in await raw.feed(rig.nc, rig.namespace, session)] == ["session_deleted"]


async def test_a_session_with_no_good_point_says_so_and_can_be_deleted(rig):
    session = await rig.session("one", key="k")
    await lose_the_stream(rig, session)

    with pytest.raises(Refused, match="no good point"):
        await rig.fork(session)
    await rig.api.call(session, "delete", wait=True)

    assert await rig.api.create(key="k") != session


async def test_a_fork_does_not_copy_damage_that_a_snapshot_hides(rig):
    session = await rig.session("one", "two")
    await rig.archive(session)
    await (await rig.store.logs.current(session)).save_snapshot()
    [segment] = await segments.stored(rig.store.blobs, session)
    data = await rig.store.blobs.get(session, segments.KIND, segment.name)
    await rig.store.blobs.put(session, segments.KIND, segment.name, data.replace(b'"two"', b'"2"'))
    await rig.start()

    fork = await rig.fork(session)

    await rig.verify(fork)
    assert await rig.run(fork, "again") == "Heard 3 messages."


async def test_a_catalog_that_names_a_stream_which_was_archived_heals(rig):
    session = await rig.session("one")
    live = (await rig.store.catalog.locations.get(session)).value
    await rig.archive(session)
    await rig.store.catalog.locations.put(session, live)
    await rig.start()

    assert await rig.run(session, "two") == "Heard 3 messages."
    assert "unreadable" not in json.dumps(await rig.listed())
    await rig.verify(session)


async def test_two_passing_misses_of_a_stream_are_not_taken_for_damage(rig, monkeypatch):
    chain = rig.store.logs.new(await rig.session()).chain
    length, last_message = await chain.length(), chain._last_message

    for now in 0, 20:
        misses = [None, None]

        async def missing_at_first(generation, misses=misses):
            return misses.pop() if misses else await last_message(generation)

        monkeypatch.setattr(chain, "_last_message", missing_at_first)
        monkeypatch.setattr("turnstream.store.log.chain.monotonic", lambda now=now: now)
        assert await chain.length() == length
