import asyncio
import json

import pytest

from tests.client.stand_in import SESSION, error
from turnstream import CommandError, events
from turnstream.protocol.subjects import HASH_HEADER


@pytest.fixture
async def publish(api):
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


async def test_an_event_whose_handler_raised_comes_again(api, client, publish):
    await publish(api.commit(), api.commit())

    with pytest.raises(ZeroDivisionError):
        async for event in client.feed(durable="audit"):
            _ = 1 / (event.seq - 2)

    assert await read(client.feed(durable="audit"), 1) == [(2, "hash2")]


@pytest.mark.parametrize(
    ("types", "seqs"),
    [(None, [1, 3, 4]), ([events.AgentStart], [3]), (["session_closed", events.TurnStart], [1, 4])],
)
async def test_only_the_known_types_that_were_asked_for_come(api, client, publish, types, seqs):
    await publish(*[api.commit(type) for type in ("turn_start", "from_the_future", "agent_start", "session_closed")])

    assert [seq for seq, _ in await read(client.feed(types=types), len(seqs))] == seqs


async def test_a_slow_handler_keeps_its_event(api, client, publish, monkeypatch):
    monkeypatch.setattr("turnstream.client.feed.LEASE_S", 0.6)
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


async def test_an_event_that_cannot_be_fetched_is_not_skipped(api, client, publish):
    await publish(api.stub(api.commit()), api.commit())
    api.blobs.clear()

    with pytest.raises(CommandError):
        await read(client.feed(durable="audit"), 1)


async def test_a_durable_name_cannot_silently_miss_types(api, client, publish):
    await publish(api.commit())
    await read(client.feed(durable="audit", types=["turn_start"]), 1)

    with pytest.raises(CommandError, match="another durable name"):
        await read(client.feed(durable="audit"), 1)


async def test_a_reader_outlasts_the_deletion_of_its_consumer(api, client, publish, monkeypatch):
    monkeypatch.setattr("turnstream.client.feed._FETCH_S", 0.3)
    await publish(api.commit())

    async with client.feed(durable="audit") as feed:
        await anext(aiter(feed))
        await api.nc.jetstream().delete_consumer(api.subjects.feed_stream, "audit")

        assert (await anext(aiter(feed))).seq == 1


async def test_a_feed_that_no_service_has_made_says_so(client):
    with pytest.raises(CommandError, match="turnstream serve"):
        await read(client.feed(), 1)


@pytest.mark.parametrize("options", [{"types": ["input_finishd"]}, {"types": ["message_update"]}, {"durable": "a.b"}])
async def test_a_bad_type_or_name_is_refused_at_once(client, options):
    with pytest.raises(CommandError) as refusal:
        client.feed(**options)
    assert refusal.value.code == "invalid_request"
