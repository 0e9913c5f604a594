import asyncio
import json
from hashlib import sha256

import pytest

from tests.store import raw
from tests.store.rig import call, rigged
from turnstream.fanout.service import fill


@pytest.fixture
async def rig(nats_url, namespace):
    async with rigged(nats_url, namespace) as started:
        yield started


async def purge(rig, shared):
    await raw.api(rig.nc, f"STREAM.PURGE.{rig.namespace.upper()}_{shared}")


async def test_the_feed_has_each_logged_event_in_order_on_its_subject_with_its_commits_hash(rig):
    session = await rig.session("one", call("repeat", text="two"))

    feed, commits = await rig.feed(session), await rig.commits(session)

    assert [message.json for message in feed] == await rig.events(session)
    for message in feed:
        holder = next(commit for commit in commits if json.loads(commit)["seq"] >= message.json["seq"])
        assert message.subject == f"{rig.namespace}.events.{session}.{message.json['type']}"
        assert message.headers["Turnstream-Hash"] == sha256(holder).hexdigest()


async def test_a_process_that_has_the_service_queues_a_notice_only_after_a_failure(rig, monkeypatch):
    store, failures = rig.store, []
    publish = store.feed.publish

    async def failing(*args):
        if failures:
            raise failures.pop()
        await publish(*args)

    monkeypatch.setattr(store.feed, "publish", failing)
    monkeypatch.setattr("turnstream.api.upkeep.sweep.SETTLE_MS", 60_000)  # Or the sweep might add a notice.
    await rig.feed(await rig.session("one"))
    assert await store.streams.last_seq(store.names.stream("fanout")) == 0

    failures.append(TimeoutError())
    session = await rig.session("two")

    assert [message.json for message in await rig.feed(session)] == await rig.events(session)
    assert await store.streams.last_seq(store.names.stream("fanout")) == 1


async def test_a_session_whose_feed_is_behind_takes_one_place_and_queues_no_notice(rig, monkeypatch):
    store, held, may_go_on = rig.store, asyncio.Event(), asyncio.Event()
    publish = store.feed.publish

    async def slow(*args):
        held.set()
        await may_go_on.wait()
        await publish(*args)

    monkeypatch.setattr(store.feed, "publish", slow)
    monkeypatch.setattr("turnstream.fanout.service.SESSIONS_AT_ONCE", 1)
    monkeypatch.setattr("turnstream.api.upkeep.sweep.SETTLE_MS", 60_000)  # Or the sweep might add a notice.
    session = await rig.session("one")
    await held.wait()
    await rig.run(session, "two")
    store.notices.flush()
    may_go_on.set()

    assert [message.json for message in await rig.feed(session)] == await rig.events(session)
    assert await store.streams.last_seq(store.names.stream("fanout")) == 0


async def test_with_three_replicas_and_many_sessions_events_first_appear_in_order(rig, nats_url, namespace):
    async with rigged(nats_url, namespace), rigged(nats_url, namespace):
        sessions = await asyncio.gather(*(rig.session("one", call("repeat", text="x"), "three") for _ in range(8)))
        for session in sessions:
            assert raw.first_appearances(await rig.feed(session)) == await rig.events(session)


@pytest.mark.parametrize("notices", ["kept", "lost"])
async def test_what_was_logged_while_the_service_was_down_arrives_when_it_returns(rig, notices):
    await rig.start(only=["api", "turns"])
    session = await rig.session(*["again"] * 50)
    await rig.stop()
    assert await raw.feed(rig.nc, rig.namespace) == []
    if notices == "lost":
        await purge(rig, "FANOUT")

    await rig.start()

    assert raw.first_appearances(await rig.feed(session)) == await rig.events(session)


async def test_a_service_that_died_before_moving_its_cursor_leaves_no_gap(rig):
    session = await rig.session("one")
    await rig.feed(session)
    await rig.start(only=["api", "turns"])
    await raw.api(
        rig.nc, f"STREAM.PURGE.{rig.namespace.upper()}_CATALOG", {"filter": f"{rig.namespace}.catalog.cursor.*"}
    )
    await rig.run(session, "two")
    await rig.start()

    assert raw.first_appearances(await rig.feed(session)) == await rig.events(session)


async def test_a_forks_feed_begins_with_session_forked(rig):
    fork = await rig.fork(await rig.fork(await rig.session("one")))
    await rig.run(fork, "two")

    fed = raw.first_appearances(await rig.feed(fork))

    assert (fed[0]["type"], fed[0]["sessionId"]) == ("session_forked", fork)
    assert fed == (await rig.events(fork))[fed[0]["seq"] - 1 :]


async def test_an_event_too_large_for_a_message_is_a_stub_and_the_feed_goes_on(rig):
    session = await rig.session(call("repeat", text="0123456789", times=500_000), "after")
    events, fed = await rig.events(session), raw.first_appearances(await rig.feed(session))

    stubs = [event for event in fed if "ref" in event]
    assert {"tool_execution_end", "agent_end"} <= {stub["type"] for stub in stubs}
    assert all(stub.keys() == {"type", "sessionId", "seq", "time", "ref", "size"} for stub in stubs)
    assert [events[event["seq"] - 1] if event in stubs else event for event in fed] == events


@pytest.mark.parametrize("archived", [False, True], ids=["live", "archived"])
async def test_republish_puts_expired_events_on_the_feed_again(rig, archived):
    session = await rig.session("one", "two")
    first = await rig.feed(session)
    await rig.archive(session)  # It waits for the cursor, which bounds what is republished.
    if not archived:
        await rig.api.call(session, "clear_queue")
        first = await rig.feed(session)
        await rig.start()
    await purge(rig, "EVENTS")

    assert await rig.api.call(session, "republish", after=5) == {"seq": len(first), "head": len(first)}

    again = await raw.feed(rig.nc, rig.namespace)
    assert [(one.data, one.headers["Turnstream-Hash"]) for one in again] == [
        (one.data, one.headers["Turnstream-Hash"]) for one in first[5:]
    ]


async def test_republish_does_not_overtake_the_fanout_service(rig):
    session = await rig.session("one")
    fed = await rig.feed(session)
    await rig.start(only=["api", "turns"])
    await rig.run(session, "two")

    await rig.api.call(session, "republish", after=len(fed) + 2)

    assert await raw.feed(rig.nc, rig.namespace) == fed


async def test_the_feed_is_kept_for_seven_days_or_as_configured(rig):
    async def kept_s():
        return (await raw.api(rig.nc, f"STREAM.INFO.{rig.namespace.upper()}_EVENTS"))["config"]["max_age"] / 1e9

    assert await kept_s() == 7 * 86_400
    await rig.start(feed_retention_s=5)
    assert await kept_s() == 5


async def test_replicas_that_interleave_their_bursts_make_repeats_but_no_gap(rig, nats_url, namespace):
    await rig.start(only=["api", "turns"])
    sessions = await asyncio.gather(*(rig.session(*["again"] * 6) for _ in range(4)))

    async with rigged(nats_url, namespace, only=["compaction"]) as other:
        await asyncio.gather(*(fill(one.store, session) for session in sessions for one in (rig, other)))

    for session in sessions:
        assert raw.first_appearances(await raw.feed(rig.nc, namespace, session)) == await rig.events(session)
