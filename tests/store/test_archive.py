import asyncio
import gc
import json

import pytest

from tests.store import raw
from tests.store.rig import call, rigged
from tests.support.waiting import until
from turnstream.api.upkeep.sweep import Sweep
from turnstream.bus.core import NoAnswer
from turnstream.protocol.events import SessionInfoChanged
from turnstream.store.format.commits import Commit
from turnstream.store.log.session_log import SessionLog
from turnstream.testing import Hold


async def test_an_archived_session_reads_the_same_and_reads_wake_nothing(rig):
    session = await rig.session("one", call("repeat", text="two"), key="ticket-1")
    point = next(event["seq"] for event in await rig.events(session) if event["type"] == "agent_settled")

    async def read():
        reads = [("get_events", {}), ("get_messages", {}), ("get_messages", {"seq": point}), ("get_commands", {})]
        return [await rig.api.call(session, command, **body) for command, body in [*reads, ("get_state", {"seq": 9})]]

    before = await read()
    await rig.archive(session)
    await rig.start()

    assert await read() == before
    assert await rig.api.request("create", {"key": "ticket-1"}) == {"sessionId": session, "created": False}
    assert await rig.api.call(session, "resume_pending") == {"pending": False}
    await rig.fork(session)
    await rig.api.call(session, "republish")
    await rig.verify(session)
    assert await rig.live_streams(session) == []


async def test_each_wake_is_a_new_stream_that_goes_on_from_the_whole_history(rig):
    session, streams = await rig.session(), []
    for round_ in range(4):
        assert await rig.run(session, "again") == f"Heard {2 * round_ + 1} messages."
        [stream] = await rig.live_streams(session)
        streams.append(stream)
        assert len(await raw.messages(rig.nc, stream)) < 6, "nothing is copied back"
        await rig.archive(session)
        if round_ % 2:
            await rig.start()

    assert len(set(streams)) == 4
    assert raw.first_appearances(await rig.feed(session)) == await rig.events(session)
    assert (await rig.verify(session)).hash == (await rig.state(session))["hash"]
    assert sum(".segment." in blob.subject for blob in await rig.stored("BLOBS")) == 1


async def test_archiving_removes_the_chunks_of_a_large_commit_that_was_never_logged(rig, monkeypatch):
    session = await rig.session("one")
    log, publish = await rig.store.logs.current(session), rig.store.streams.publish

    async def dying(subject, data, headers=None, **how):
        if data and subject.endswith(".0"):
            raise ConnectionAbortedError
        return await publish(subject, data, headers)

    with monkeypatch.context() as patch, pytest.raises(ConnectionAbortedError):
        patch.setattr(rig.store.streams, "publish", dying)
        await log.commit(lambda step: step.emit(SessionInfoChanged(name="x" * 700_000)))
    assert any(blob.subject.endswith(".1") for blob in await rig.stored("BLOBS"))
    await rig.archive(session)

    assert {blob.subject.split(".")[3] for blob in await rig.stored("BLOBS")} == {"segment"}


async def test_a_blob_whose_removal_was_interrupted_is_found_and_removed_again(rig, monkeypatch):
    blobs, remove = rig.store.blobs, rig.store.streams.remove
    await blobs.put("owner", "segment", "old", bytes(700_000))

    async def dying(*arguments, **how):
        await remove(*arguments)
        raise ConnectionAbortedError

    with monkeypatch.context() as patch, pytest.raises(ConnectionAbortedError):
        patch.setattr(rig.store.streams, "remove", dying)
        await blobs.remove("owner", "segment", "old")
    for owner, name in await blobs.names("segment"):
        await blobs.remove(owner, "segment", name)

    assert await rig.stored("BLOBS") == []


async def test_a_request_repeated_after_archiving_has_no_second_effect(rig):
    session = await rig.session()
    body = {"message": "one", "requestId": "r1", "wait": True}
    first = await rig.api.call(session, "prompt", **body)
    await rig.archive(session)
    await rig.start()

    assert await rig.api.call(session, "prompt", **body) == first
    assert await rig.live_streams() == []


async def test_writers_that_race_with_each_other_and_with_archiving_lose_and_double_nothing(rig, nats_url, namespace):
    session, written = await rig.session(), []

    async def write(writer):
        for number in range(15):
            entry = f"{writer}-{number}"
            written.append(((await rig.api.call(session, "append_entry", customType=entry, data=0))["seq"], entry))

    async with rigged(nats_url, namespace) as second, rigged(nats_url, namespace) as third:
        for round_ in range(5):
            await asyncio.gather(*(one.archive(session) for one in (rig, second, third)))
            await asyncio.gather(*(write(f"{round_}-{writer}") for writer in range(3)), second.archive(session))

    entries = [(event["seq"], event["entry"]["customType"]) for event in (await rig.events(session))[1:]]
    assert entries == sorted(written)
    assert raw.first_appearances(await rig.feed(session)) == await rig.events(session)
    await rig.verify(session)


async def test_an_idle_session_is_archived_after_its_time_and_a_running_one_is_not(rig):
    await rig.start(archive_after_s=0.1)
    busy, hold = await rig.session(), Hold()
    rig.model.add([hold, "at last"])
    await rig.api.call(busy, "prompt", message="wait")
    await hold.reached()
    stream = await rig.live_streams(busy)
    await rig.session("hello")

    async def only_the_busy_one():
        return await rig.live_streams() == stream

    await until(only_the_busy_one, what="the idle session to be archived")
    hold.release()
    assert (await rig.settled(busy))["text"] == "at last"


async def test_above_the_limit_the_longest_idle_sessions_give_up_their_streams(rig):
    await rig.start(max_live_sessions=3)
    sessions = []
    for _ in range(8):
        sessions.append(await rig.session("hello"))
        await rig.run(sessions[0], "still here")
        await rig.feed(sessions[0])
        await rig.feed(sessions[-1])
        assert len(await rig.live_streams()) <= 3

    live = {info["sessionId"] for info in await rig.listed(archived=False)}
    assert live == {sessions[0], *sessions[-2:]}


async def test_a_burst_of_new_sessions_comes_back_under_the_limit(rig):
    await rig.start(max_live_sessions=3)
    sessions = await asyncio.gather(*(rig.session("hello") for _ in range(20)))

    async def within_limit():
        return len(await rig.live_streams()) <= 3

    await until(within_limit, what="the streams to be within the limit")
    assert [await rig.run(session, "again") for session in sessions] == ["Heard 3 messages."] * 20


async def test_a_session_is_not_archived_before_its_events_are_on_the_feed(rig):
    await rig.start(only=["api", "turns"])
    session = await rig.session("hello")

    assert not await rig.store.archive(session)
    await rig.start(only=["api", "fanout"])
    await rig.archive(session)
    assert raw.first_appearances(await raw.feed(rig.nc, rig.namespace)) == await rig.events(session)


async def test_an_approval_waits_in_the_archive_and_is_still_listed(rig):
    session = await rig.session()
    approval = await rig.ask_for_refund(session)
    await rig.archive(session)
    await rig.start()

    [info] = await rig.listed(status="awaiting_approval")
    assert (info["sessionId"], info["archived"]) == (session, True)
    await rig.api.call(session, "approve", approvalId=approval, allow=True)
    assert (await rig.settled(session))["outcome"] == "completed"
    assert rig.model.requests[-1].messages[-1].text == "refunded 7"


@pytest.mark.parametrize("damage", ["none", "dropped", "torn", "garbled"])
async def test_a_snapshot_changes_nothing_whether_it_is_whole_dropped_or_damaged(rig, damage):
    session = await rig.session(*(f"{number} " + "x" * 150_000 for number in range(3)))
    await rig.archive(session)
    state = await rig.state(session)
    await rig.stop()
    first, *_, last = sorted(blob.subject for blob in await rig.stored("BLOBS") if ".snapshot." in blob.subject)
    for subject in {"dropped": [first, last], "torn": [last]}.get(damage, []):
        await raw.api(rig.nc, f"STREAM.PURGE.{rig.namespace.upper()}_BLOBS", {"filter": subject})
    if damage == "garbled":
        await rig.nc.jetstream().publish(last, b"part of a later snapshot")

    await rig.start()

    assert await rig.state(session) == state
    assert await rig.run(session, "again") == "Heard 7 messages."
    assert [message.text[0] for message in rig.model.requests[-1].messages] == list("0H1H2Ha")


async def test_with_a_snapshot_a_prompt_to_an_archived_session_reads_no_old_segment(rig):
    session = await rig.session(*("x" * 300_000 for _ in range(6)), "short")
    await rig.api.call(session, "compact", wait=True)
    await rig.archive(session)
    await rig.start()
    asked = []

    async def note(message):
        asked.append(json.loads(message.data).get("last_by_subj", ""))

    await rig.nc.subscribe(f"$JS.API.STREAM.MSG.GET.{rig.namespace.upper()}_BLOBS", cb=note)
    await rig.run(session, "again")
    await rig.archive(session)

    assert any(f"{session}.snapshot." in subject for subject in asked)
    assert not any(f"{session}.segment.1_" in subject for subject in asked)


@pytest.mark.parametrize("cache_mb", [0, 1])
async def test_the_sessions_held_in_memory_fit_the_cache(rig, cache_mb):
    await rig.start(cache_mb=cache_mb)
    sessions = [await rig.session("x" * 100_000) for _ in range(20)]
    await rig.feed(sessions[-1])

    def held():
        gc.collect()
        return sum(isinstance(one, SessionLog) and one._bus is rig.store.bus for one in gc.get_objects())

    fit = max(1, cache_mb * 2**20 // 100_000)  # The latest is kept whatever its size.
    await until(lambda: held() <= fit, what="the sessions to be let go")
    assert await rig.run(sessions[0], "again") == "Heard 3 messages."


async def test_list_pages_and_filters_over_live_and_archived_sessions_alike(rig):
    sessions = [await rig.session(name=f"n{number}", key=f"k{number}", metadata={"n": number}) for number in range(7)]
    await rig.run(sessions[2], "hello")
    await rig.api.call(sessions[4], "close", wait=True)
    fork = await rig.fork(sessions[2])
    live = await rig.listed()
    archived = [fork, *sessions[::-2]]
    await rig.archive(*archived)
    await rig.start()

    async def ids(**filters):
        return [info["sessionId"] for info in await rig.listed(limit=2, **filters)]

    assert await rig.listed(limit=3) == [info | {"archived": info["sessionId"] in archived} for info in live]
    assert await ids() == [fork, *reversed(sessions)]
    assert await ids(archived=True) == archived
    assert await ids(closed=True) == await ids(key="k4") == [sessions[4]]
    assert await ids(parent=sessions[2]) == [fork]
    assert await ids(agent="nobody") == []
    assert len(await rig.live_streams()) == 3


async def test_the_sweep_removes_the_blob_of_a_large_commit_that_came_after_its_stream_was_dropped(rig, monkeypatch):
    session, store = await rig.session("one"), rig.store
    chain = (await store.logs.current(session)).chain
    [first], generation = await chain.read([1]), chain.generation
    large = Commit(99, session, first.data + b" " * 300_000)
    await rig.archive(session)

    with pytest.raises(NoAnswer):  # Its writer does nothing more, as if it had died.
        await chain.write(generation, 0, large, "")
    assert await store.blobs.names(generation.token, session)
    monkeypatch.setattr("turnstream.api.upkeep.sweep.ORPHAN_AFTER_MS", 0)
    await Sweep(store, archive_after_s=3_600).once()

    assert await store.blobs.names(generation.token, session) == await store.catalog.large_commits.keys() == []
    assert await rig.run(session, "two")
