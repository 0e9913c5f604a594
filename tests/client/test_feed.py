import asyncio
import json
import time
from datetime import UTC, datetime

import pytest

import turnstream
from tests.client.stand_in import SESSION, USAGE, StandIn, error
from tests.support.nats import NatsServer
from tests.support.waiting import until
from turnstream import CommandError, events
from turnstream.protocol.subjects import HASH_HEADER


@pytest.fixture
async def publish(api):
    return await publisher(api)


async def publisher(api):
    js = api.nc.jetstream()
    await js.add_stream(name=api.subjects.feed_stream, subjects=[api.subjects.feed()])

    async def publish(*logged):
        for event in logged:
            subject = api.subjects.feed(SESSION, event["type"])
            await js.publish(subject, json.dumps(event).encode(), headers={HASH_HEADER: f"hash{event['seq']}"})

    return publish


async def read(feed, count):
    seen = []
    async with asyncio.timeout(10), feed:
        async for event in feed:
            seen.append((event.seq, feed.hash))
            if len(seen) == count:
                break
    return seen


async def test_a_durable_reader_goes_on_where_it_stopped(api, client, publish):
    await publish(*[api.commit() for _ in range(50)])

    seen = await read(client.feed(durable="audit"), 5) + await read(client.feed(durable="audit"), 45)

    assert seen == [(seq, f"hash{seq}") for seq in range(1, 51)]


async def test_a_durable_reader_that_does_not_follow_gets_what_is_new_each_time(api, client, publish):
    async def catch_up():
        async with asyncio.timeout(10):
            feed = client.feed(durable="nightly", types=["agent_start", "session_closed"], follow=False)
            return [event.seq async for event in feed]

    await publish(*[api.commit("agent_start") for _ in range(40)], api.commit("turn_start"))
    assert await catch_up() == list(range(1, 41))
    assert await catch_up() == []
    await publish(api.commit("agent_start"))
    assert await catch_up() == [42]


async def test_an_event_whose_handler_raised_comes_again(api, client, publish):
    await publish(api.commit(), api.commit())

    with pytest.raises(ZeroDivisionError):
        async for event in client.feed(durable="audit"):
            _ = 1 / (event.seq - 2)

    assert await read(client.feed(durable="audit"), 1) == [(2, "hash2")]


@pytest.mark.parametrize(
    ("types", "seqs"),
    [(None, [1, 2, 3, 4]), ([events.AgentStart], [3]), (["session_closed", events.TurnStart], [1, 4])],
)
async def test_only_the_types_that_were_asked_for_come(api, client, publish, types, seqs):
    await publish(*[api.commit(type) for type in ("turn_start", "from_the_future", "agent_start", "session_closed")])

    assert [seq for seq, _ in await read(client.feed(types=types), len(seqs))] == seqs


async def test_a_slow_handler_keeps_its_event(api, client, publish, monkeypatch):
    monkeypatch.setattr("turnstream.client.feed.reader.LEASE_S", 0.6)
    await publish(api.commit())

    async with client.feed(durable="slow") as feed:
        await anext(aiter(feed))
        rival = await api.nc.jetstream().pull_subscribe_bind("slow", api.subjects.feed_stream)
        with pytest.raises(TimeoutError):
            await rival.fetch(1, timeout=1)


async def test_a_stub_is_made_whole_unless_its_session_was_deleted(api, client, publish):
    gone, kept = (api.stub(api.commit("session_info_changed", name=name)) for name in ("gone", "kept"))
    del api.blobs[gone["ref"]]
    api.replies["get_state"] = [error("not_found")]
    await publish(gone, kept)

    async with client.feed() as feed:
        assert (await anext(aiter(feed))).name == "kept"


async def test_the_stub_of_an_event_that_a_restore_took_away_is_passed_over(api, client, publish):
    replaced, lost = api.stub(api.commit()), api.stub(api.commit())
    api.log.clear()
    api.blobs = {replaced["ref"]: json.dumps(api.commit(time=2)).encode()}
    await publish(replaced, lost, api.log[0] | {"seq": 3})

    assert await read(client.feed(), 1) == [(3, "hash3")]


async def test_an_event_that_cannot_be_fetched_is_not_skipped(api, client, publish):
    await publish(api.stub(api.commit()), api.commit())
    api.blobs.clear()

    with pytest.raises(CommandError):
        await read(client.feed(durable="audit"), 1)


A, B, C = "turn_start", "agent_start", "session_closed"


@pytest.mark.parametrize(
    ("before", "after", "seqs"),
    [([A], [A, B], [2, 3]), ([A], None, [2, 3, 4]), ([A, B], [A], [2]), ([A, B], [A, C], [2, 4]), (None, [C], [4])],
)
async def test_a_durable_reader_whose_types_change_goes_on_where_it_stopped(api, client, publish, before, after, seqs):
    await publish(api.commit(A))
    await read(client.feed(durable="desk", types=before), 1)
    await publish(api.commit(A), api.commit(B), api.commit(C))

    assert [seq for seq, _ in await read(client.feed(durable="desk", types=after), len(seqs))] == seqs


@pytest.mark.parametrize("ours", [[A], [A, B]])
async def test_a_stranger_with_the_same_name_is_refused_and_takes_nothing(api, client, publish, ours):
    await publish(api.commit(A))
    await read(client.feed(durable="desk", types=ours), 1)
    await publish(api.commit(A), api.commit(C))

    with pytest.raises(CommandError, match=r"turn_start.*another durable name"):
        await read(client.feed(durable="desk", types=[C, "turn_end"]), 1)

    assert await read(client.feed(durable="desk", types=ours), 1) == [(2, "hash2")]


async def test_an_operators_consumer_for_one_session_is_not_taken_over(api, client, publish):
    await api.nc.jetstream().add_consumer(
        api.subjects.feed_stream, durable_name="desk", filter_subject=api.subjects.feed(SESSION)
    )

    with pytest.raises(CommandError, match="another durable name"):
        await read(client.feed(durable="desk"), 1)


@pytest.mark.parametrize("as_time", [int, lambda ms: datetime.fromtimestamp(ms / 1000, UTC)])
async def test_since_starts_a_new_reader_at_a_time_and_moves_no_known_one(api, client, publish, as_time):
    await publish(api.commit())
    since_ms = int(time.time() * 1000) + 2
    await until(lambda: time.time() * 1000 > since_ms)
    await publish(api.commit(), api.commit())

    assert await read(client.feed(durable="desk", since=as_time(since_ms)), 1) == [(2, "hash2")]
    later = as_time(since_ms + 60_000)
    assert await read(client.feed(durable="desk", types=[A], since=later), 1) == [(3, "hash3")]


async def test_newer_values_are_passed_on_and_a_message_that_is_no_event_is_passed_over(api, client, publish):
    await api.nc.jetstream().publish(api.subjects.feed(SESSION, A), b"[not JSON")
    finished = api.commit("input_finished", inputIds=[], outcome="failed", usage=USAGE, errorCode="newer", cost=3)
    await publish(finished, api.commit("timer_set", at=5))

    async with client.feed() as feed:
        first, second = await anext(aiter(feed)), await anext(aiter(feed))

    assert (first.error_code, second.type) == ("newer", "timer_set") and isinstance(second, events.UnknownEvent)
    assert [first.raw, second.raw] == api.log


async def test_an_event_that_reuses_a_seq_after_a_restore_has_a_key_of_its_own(api, client, publish):
    original = api.commit()
    await publish(original, original, original | {"time": 2})

    async with client.feed() as feed:
        first, repeat, other = [(await anext(aiter(feed))).idempotency_key for _ in range(3)]

    assert first == repeat != other


async def test_a_reader_works_in_a_domain_and_within_the_servers_consumer_limits(tmp_path, monkeypatch):
    monkeypatch.setattr("turnstream.client.feed.reader._FETCH_S", 60)  # So that a request which waits fails the test.
    config = "jetstream { domain: hub, limits { max_request_batch: 4, max_ack_pending: 6 } }"
    with NatsServer(tmp_path, config) as server:
        options = turnstream.NatsOptions(jetstream_domain="hub")
        async with turnstream.connect(server.url, options=options) as client:
            api = StandIn(client.nc, client.namespace)
            await (await publisher(api))(*[api.commit() for _ in range(40)])

            assert [seq for seq, _ in await read(client.feed(durable="desk"), 40)] == list(range(1, 41))
            with pytest.raises(CommandError, match="domain"):
                await read(turnstream.Client(client.nc, retry_for_s=0, jetstream_domain="elsewhere").feed(), 1)


async def test_a_reader_outlasts_the_deletion_of_its_consumer(api, client, publish, monkeypatch):
    monkeypatch.setattr("turnstream.client.feed.reader._FETCH_S", 0.3)
    await publish(api.commit())

    async with client.feed(durable="audit") as feed:
        await anext(aiter(feed))
        await api.nc.jetstream().delete_consumer(api.subjects.feed_stream, "audit")

        assert (await anext(aiter(feed))).seq == 1


async def test_a_feed_that_no_service_has_made_says_so(client):
    with pytest.raises(CommandError, match="turnstream serve"):
        await read(client.feed(), 1)


@pytest.mark.parametrize(
    "options",
    [
        {"types": ["input_finishd"]},
        {"types": ["message_update"]},
        {"durable": "a.b"},
        {"since": "yesterday"},
        {"since": 10**20},
    ],
)
async def test_a_bad_type_name_or_time_is_refused_at_once(client, options):
    with pytest.raises(CommandError) as refusal:
        client.feed(**options)
    assert refusal.value.code == "invalid_request"
