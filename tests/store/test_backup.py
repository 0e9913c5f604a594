"""A namespace is backed up while it runs, and restored into another or over itself."""

import asyncio
import gzip
import io
import json
from typing import get_args

import pytest
from nats.js.api import DeliverPolicy

from tests.recovery.servers import cluster_server
from tests.store import raw
from tests.store.rig import call, rigged
from tests.support.nats import NatsCluster
from tests.support.stack import Refused
from tests.support.waiting import until
from turnstream.protocol.errors import CommandError
from turnstream.protocol.events import SessionDeleted
from turnstream.store.backup import file, restoring, saving
from turnstream.store.names import Shared


@pytest.mark.slow
async def test_every_kind_of_session_comes_back_as_it_was_and_goes_on(rig, spare):
    live = await rig.session("one", key="live", requestId="r1")
    large, archived = await rig.session("1" * 700_000), await rig.session("one", "two", key="archived")
    fork, deleted, empty = await rig.fork(archived), await rig.session("secret"), await rig.session()
    waiting = await rig.session()
    approval = await rig.ask_for_refund(waiting)
    await rig.api.call(deleted, "delete", wait=True)
    await rig.archive(archived, waiting)
    kept = [live, large, archived, fork, empty, waiting]
    for session in (live, large, empty, fork):
        await rig.feed(session)

    backup = await rig.back_up()
    counts = await spare.restore(backup)

    assert (counts.sessions, counts.deleted, counts.damaged) == (6, 1, [])
    assert b"secret" not in backup
    assert await spare.listed() == await rig.listed()
    assert [one["sessionId"] for one in await spare.listed(status="awaiting_approval")] == [waiting]
    for session in kept:
        assert await spare.commits(session) == await rig.commits(session)
        feeds = [await raw.feed(one.nc, one.namespace, session) for one in (rig, spare)]
        assert [message.data for message in feeds[0]] == [message.data for message in feeds[1]]
    with pytest.raises(Refused, match="was deleted"):
        await spare.state(deleted)
    assert await spare.api.create(key="archived") == archived
    assert await spare.api.create(key="live", requestId="r1") == live
    await spare.api.call(waiting, "approve", approvalId=approval, allow=True)
    assert (await spare.settled(waiting))["outcome"] == "completed"
    for session in kept:
        await spare.run(session, "more")
        await spare.archive(session)
        await spare.verify(session)


async def test_one_key_still_names_a_session_in_each_tenant(rig, spare):
    sessions = {tenant: await rig.session(key="k", tenant=tenant) for tenant in ("acme", "zenith")}

    await spare.restore(await rig.back_up())

    assert {tenant: await spare.api.create(key="k", tenant=tenant) for tenant in sessions} == sessions
    assert (await spare.store.catalog.locations.get(sessions["acme"])).value.v == 2


async def test_a_tenants_spend_comes_back_with_that_of_its_deleted_sessions(rig, spare):
    kept, deleted = [await rig.session("one", tenant="acme") for _ in range(2)]
    states = [(await rig.store.logs.current(one)).state for one in (kept, deleted)]
    [month] = states[0].spent
    await rig.api.call(deleted, "delete", wait=True)

    await spare.restore(await rig.back_up())

    total = await spare.store.spend.total("acme", month)
    assert total.total_tokens == sum(state.usage.total_tokens for state in states) > 0


async def test_a_tenants_cap_still_holds_in_the_restored_namespace(rig, spare):
    await rig.api.request("set_tenant", {"tenant": "acme", "maxRuns": 2})
    session = await rig.session("one", tenant="acme")
    before = await rig.api.request("set_tenant", {"tenant": "acme", "monthlyCost": 0})

    await spare.restore(await rig.back_up())

    assert await spare.api.request("get_tenant", {"tenant": "acme"}) == before
    assert (await spare.api.call(session, "prompt", message="two", wait=True))["errorCode"] == "budget_exceeded"


async def test_a_namespace_that_is_half_restored_says_so_and_is_not_backed_up(rig, monkeypatch, caplog):
    session = await rig.session("one")
    backup = await rig.back_up()

    async def die(*_):
        raise ConnectionAbortedError

    with monkeypatch.context() as patch, pytest.raises(ConnectionAbortedError):
        patch.setattr(restoring._Restore, "_write_session", die)
        await rig.restore(backup, replace=True)

    with pytest.raises(CommandError, match=r"has not finished.*--replace"):
        await rig.back_up()
    await rig.start()
    assert "A restore of this namespace has not finished" in caplog.text

    await rig.restore(backup, replace=True)
    assert session.encode() in await rig.back_up()


async def test_a_table_that_the_backup_knows_nothing_of_is_in_it(rig, spare):
    await rig.session("one")
    configs = {
        shared: await rig.store.streams.config(rig.store.names.stream(shared))
        for shared in get_args(Shared)
        if f"{shared}." not in saving.NOT_COPIED
    }
    tables = [shared for shared, config in configs.items() if config["retention"] != "workqueue" and shared != "index"]
    for shared in tables:
        await rig.store.streams.publish(rig.store.names.subject(shared, "new", "key"), b"\xff", {"Mine": "a: b"})

    await spare.restore(await rig.back_up())

    assert {"catalog", "registry", "requests"} <= set(tables)
    for shared in tables:
        names = spare.store.names
        found = await spare.store.streams.last(names.stream(shared), names.subject(shared, "new", "key"))
        assert (found.data, found.header("Mine")) == (b"\xff", "a: b")


async def test_a_namespace_has_no_stream_or_kind_of_blob_that_a_backup_would_miss(rig):
    """A new stream belongs in `Shared`. A new kind of blob has to be made again from the log, or else be copied."""
    session = await rig.session("1" * 700_000)
    await rig.archive(session)
    await rig.api.call(await rig.session("one"), "delete", wait=True)
    names = rig.store.names

    streams = {one for one in await raw.streams(rig.nc, rig.namespace) if "_LOG_" not in one}
    assert streams == {names.feed_stream, *map(names.stream, get_args(Shared))}
    kinds = {message.subject.split(".")[3] for message in await rig.stored("BLOBS")}
    assert {kind for kind in kinds if not kind.startswith("snapshot")} == {"segment", "tombstone"}


async def read(rig, durable, count):
    async with rig.client.feed(durable=durable) as feed:
        events = aiter(feed)
        return [(await asyncio.wait_for(anext(events), 15)).idempotency_key for _ in range(count)]


async def test_each_feed_reader_goes_on_from_its_place_and_misses_nothing(rig, spare):
    session, js, stream = await rig.session("one"), rig.nc.jetstream(), rig.store.names.feed_stream
    fed = len(await rig.feed(session))
    seen = {"ahead": await read(rig, "ahead", fed), "behind": await read(rig, "behind", 3)}
    await js.add_consumer(stream, durable_name="new", deliver_policy=DeliverPolicy.NEW)
    await rig.start(only=["api", "turns"])
    await rig.run(session, "This is logged, and is not yet on the feed.")
    everything = [f"{session}:{event['seq']}:{event['time']}" for event in await rig.events(session)]

    assert (await spare.restore(await rig.back_up())).readers == 3

    for name, before in (seen | {"new": everything[:fed]}).items():
        assert before + await read(spare, name, len(everything) - len(before)) == everything


async def test_an_archived_sessions_events_reach_the_feed_though_the_copy_of_the_feed_lacks_them(rig, spare):
    session = await rig.session("one")

    async def go_on():
        await rig.run(session, "two")
        await rig.archive(session)

    await spare.restore(await rig.back_up(before={session: go_on}))

    assert not await spare.live_streams()
    assert raw.first_appearances(await spare.feed(session)) == await rig.events(session)


@pytest.mark.slow
async def test_a_session_that_is_deleted_during_the_backup_is_erased_from_the_restored_feed(rig, spare):
    session = await rig.session("secret")
    await rig.feed(session)

    await spare.restore(await rig.back_up(before={session: lambda: rig.api.call(session, "delete", wait=True)}))

    async def erased():
        return [one.json["type"] for one in await raw.feed(spare.nc, spare.namespace)] == ["session_deleted"]

    await until(erased)


@pytest.mark.slow
async def test_a_backup_under_load_has_all_that_was_acknowledged_before_it(rig, spare):
    sessions, answered = [await rig.session() for _ in range(6)], {}

    async def talk(session):
        while True:
            await rig.run(session, call("repeat", text="x"))
            answered[session] = answered.get(session, 0) + 1
            await rig.store.archive(session)

    talkers = [asyncio.create_task(talk(session)) for session in sessions]
    await until(lambda: len(answered) == len(sessions))
    before, backup = dict(answered), await rig.back_up()
    assert not any(talker.done() for talker in talkers)
    for talker in talkers:
        talker.cancel()
    await spare.restore(backup)

    for session in sessions:
        await spare.settled(session)
        events = await spare.events(session)
        assert [event["type"] for event in events].count("input_finished") >= before[session]
        assert raw.first_appearances(await spare.feed(session)) == events
        await spare.verify(session)


@pytest.mark.slow
async def test_services_stay_up_while_their_namespace_is_replaced(rig):
    started, gate = [], asyncio.Event()

    async def pause() -> str:
        """Wait."""
        started.append(True)
        await gate.wait()
        return "done"

    await rig.start(tools=[pause])
    idle, archived, busy = [await rig.session("one") for _ in range(3)]
    await rig.archive(archived)
    await rig.api.call(busy, "prompt", message=call("pause"))
    await until(lambda: started)
    backup = await rig.back_up()
    later = await rig.session("undone", key="later")
    for session in (idle, archived):
        await rig.run(session, "undone")

    await rig.restore(backup, replace=True)
    gate.set()

    assert (await rig.settled(busy))["outcome"] == "completed"
    assert await rig.api.create(key="later") != later
    for session in (idle, archived):
        assert (await rig.api.call(session, "prompt", message="two", wait=True))["text"] == "Heard 3 messages."
    for session in (idle, archived, busy):
        assert raw.first_appearances(await rig.feed(session)) == await rig.events(session)
        await rig.verify(session)


@pytest.mark.slow
async def test_a_restore_on_a_cluster_keeps_the_replicas_that_it_finds(tmp_path):
    binary, _, objection = cluster_server()
    if objection:
        pytest.skip(objection)
    with NatsCluster(tmp_path, binary=binary) as cluster:
        async with rigged(cluster.url, "three", replicas=3) as rig:
            session = await rig.session("one")
            await rig.feed(session)
            seen = await read(rig, "audit", 3)

            await rig.restore(await rig.back_up(), replace=True)

            infos = [await raw.api(rig.nc, f"STREAM.INFO.{one}") for one in await raw.streams(rig.nc, "three")]
            assert {info["config"]["num_replicas"] for info in infos} == {3}
            assert (await rig.api.call(session, "prompt", message="two", wait=True))["text"] == "Heard 3 messages."
            everything = [f"{session}:{event['seq']}:{event['time']}" for event in await rig.events(session)]
            # nats-server 2.10 sometimes starts a cluster's restored reader early. That repeats events, and loses none.
            seen += await read(rig, "audit", len(everything) - 3)
            seen += await read(rig, "audit", len(everything) - len(set(seen)))
            assert list(dict.fromkeys(seen)) == everything


async def test_sessions_that_the_catalog_has_lost_are_backed_up_too(rig, spare):
    live, archived = await rig.session("one"), await rig.session("one")
    await rig.archive(archived)
    await rig.stop()
    await rig.drop_stream("CATALOG")

    await spare.restore(await rig.back_up())

    assert [await spare.run(one, "two") for one in (live, archived)] == ["Heard 3 messages."] * 2


async def test_a_damaged_session_is_named_and_can_be_forked_after_the_restore(rig, spare):
    healthy, damaged = await rig.session("one"), await rig.session("one", "two")
    await rig.write_as_another_version(damaged, [], prev="0" * 64)

    assert (await spare.restore(await rig.back_up())).damaged == [damaged]

    assert {one["sessionId"]: "unreadable" in one for one in await spare.listed()} == {healthy: False, damaged: True}
    assert await spare.run(await spare.fork(damaged), "again") == "Heard 3 messages."
    await spare.api.call(damaged, "delete", wait=True)
    assert damaged not in [one["sessionId"] for one in await spare.listed()]


async def test_a_delete_that_has_no_tombstone_yet_holds_in_the_backup_and_is_undone_by_a_restore(rig, spare):
    session = await rig.session("secret")
    await rig.stop()
    earlier = await rig.back_up()
    async with rig.own_store() as store:
        await store.pending_deletes.add(SessionDeleted(session_id=session, seq=99, time=1, head=98, hash=""))

    counts = await spare.restore(await rig.back_up())
    await rig.restore(earlier, replace=True)

    assert (counts.sessions, counts.deleted, await spare.listed()) == (0, 1, [])
    assert not await raw.streams(rig.nc, rig.namespace, "DELETING")


def rewritten(backup, change):
    """A backup with other lines, and the right hash for them."""
    writer = file.Writer(output := io.BytesIO())
    for line in change(list(file.read(io.BytesIO(backup)))):
        writer.write(line)
    writer.finish()
    return output.getvalue()


async def test_a_bad_file_is_refused_with_its_cause_before_anything_is_erased(rig):
    session = await rig.session("one")
    backup = await rig.back_up()
    lines = backup.splitlines(keepends=True)
    huge = file.Message("events.a.b", bytes(rig.nc.max_payload))
    bad = [
        (b"", "not a backup"),
        (gzip.compress(backup), "uncompressed"),
        (b"".join(await rig.export(session)), "turnstream import"),
        (backup[: len(backup) // 2], "cut off"),
        (b"".join(lines[:-1]), "cut off"),
        (b"".join(lines[:3] + lines[4:]), "does not have its hash"),
        (backup.replace(b'"one"', b'"two"'), "does not have its hash"),
        (b"".join([*lines[:2], b"\xff\n", *lines[2:]]), "Line 3 of the backup"),
        (backup + backup, "edited or damaged"),
        (json.dumps(json.loads(lines[0]) | {"format": 99}).encode(), "Upgrade"),
        (rewritten(backup, lambda all_: [*all_, file.Stream("future")]), "future, that this version lacks"),
        (rewritten(backup, lambda all_: [*all_, huge]), "max_payload"),
    ]

    for data, cause in bad:
        with pytest.raises((file.BadBackup, CommandError), match=cause):
            await rig.restore(data, replace=True)
    with pytest.raises(CommandError, match=r"is not empty.*--replace"):
        await rig.restore(backup)

    assert await rig.run(session, "two") == "Heard 3 messages."


async def test_a_file_that_was_saved_on_windows_restores(rig, spare):
    session = await rig.session("one")

    await spare.restore(b"\xef\xbb\xbf" + (await rig.back_up()).replace(b"\n", b"\r\n\r\n"))

    assert await spare.commits(session) == await rig.commits(session)
