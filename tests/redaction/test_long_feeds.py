"""The feed of a session that is so long that all its old messages are purged at once."""

import json

import pytest

from tests.redaction.conftest import CARD, redact
from tests.store import raw
from turnstream.store.redaction import feed


@pytest.fixture
def removed_singly(rig, monkeypatch):
    """Every session counts as long. This has the places of the feed's messages that were not purged."""
    monkeypatch.setattr(feed, "MAX_REMOVALS", 0)
    places, remove = [], type(rig.store.streams).remove

    async def noting(self, stream, seq, **options):
        places.extend([seq] if stream == rig.store.names.feed_stream else [])
        await remove(self, stream, seq, **options)

    monkeypatch.setattr(type(rig.store.streams), "remove", noting)
    return places


async def on_feed(rig, session):
    return [message.json for message in await rig.feed(session)]


@pytest.mark.parametrize("names_sessions", [False, True], ids=["all sessions", "two sessions"])
async def test_a_reader_that_is_behind_misses_no_event_of_any_session(rig, holders, removed_singly, names_sessions):
    session, other = await rig.session("hello", CARD), await rig.session("hello")
    await rig.feed(other)
    await rig.run(session, "thanks")
    await rig.feed(session)
    stream, subject = rig.store.names.feed_stream, rig.store.names.feed
    filters = {"filter_subjects": [subject(session), subject(other)]} if names_sessions else {}
    await rig.nc.jetstream().add_consumer(stream, durable_name="behind", **filters)
    reader = await rig.nc.jetstream().pull_subscribe_bind("behind", stream)
    read = await reader.fetch(3)

    await redact(rig, session)

    assert (await holders(), bool(removed_singly)) == ([], names_sessions)
    assert raw.first_appearances(await rig.feed(session)) == await rig.events(session)
    while pending := (await reader.consumer_info()).num_pending:
        read += await reader.fetch(pending)
    events = [json.loads(message.data) for message in read]
    for one in (session, other):
        assert [*{it["seq"]: it for it in events if it["sessionId"] == one}.values()] == await rig.events(one)


async def test_a_fork_gets_only_its_own_events_again(rig, holders, removed_singly):
    fork = await rig.fork(await rig.session("hello"))
    await rig.run(fork, CARD)
    first = (await on_feed(rig, fork))[0]["seq"]

    await redact(rig, fork)

    assert await on_feed(rig, fork) == (await rig.events(fork))[first - 1 :]
    assert (await holders(), removed_singly) == ([], [])


async def test_events_that_have_expired_do_not_come_back(rig, holders, removed_singly):
    session = await rig.session("hello", CARD)
    await rig.feed(session)
    await raw.api(rig.nc, f"STREAM.PURGE.{rig.store.names.feed_stream}", {"seq": 4})

    await redact(rig, session)

    assert (await on_feed(rig, session), await holders()) == ((await rig.events(session))[3:], [])


async def test_what_is_to_be_overwritten_is_not_purged(rig, holders, removed_singly):
    await rig.start(overwrite_deleted=True)
    session = await rig.session(CARD)
    await rig.feed(session)

    await redact(rig, session)

    assert (await holders(), bool(removed_singly)) == ([], True)


@pytest.mark.parametrize("cursor", ["moved", "yet to move"])
async def test_a_process_that_comes_late_removes_no_later_event(rig, removed_singly, cursor):
    session = await rig.session(CARD)
    await rig.feed(session)
    await rig.start(only=("api", "turns"))
    early = (await rig.store.catalog.cursors.get(session)).value
    await rig.start()
    await redact(rig, session)
    await rig.run(session, "more")
    before = await on_feed(rig, session)
    await rig.start(only=("turns",))
    if cursor == "yet to move":
        await rig.store.catalog.cursors.put(session, early)

    log = await rig.store.logs.current(session)
    await feed.correct(rig.store, log, log.state.redactions)

    assert [message.json for message in await raw.feed(rig.nc, rig.namespace, session)] == before


@pytest.mark.parametrize("lost", [2, 15, 17])
async def test_a_lost_message_that_awaits_no_acknowledgement_leaves_no_gap(rig, monkeypatch, lost):
    session = await rig.session("one", "two", CARD)
    await rig.feed(session)
    monkeypatch.setattr(feed, "MAX_REMOVALS", 0)
    monkeypatch.setattr(rig.store.feed, "_batches", None)  # As on a server before 2.12.
    send, dropped = rig.store.bus.send_unanswered, []

    def lossy(subject, data, headers):
        if not dropped and headers["ce-id"].startswith(f"{lost}:"):
            dropped.append(subject)
        else:
            send(subject, data, headers)

    monkeypatch.setattr(rig.store.bus, "send_unanswered", lossy)

    await redact(rig, session)

    assert dropped
    assert raw.first_appearances(await rig.feed(session)) == await rig.events(session)
