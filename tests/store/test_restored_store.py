"""Services that stay up while the store is taken back beneath them."""

import asyncio
import shutil
from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest

from tests.store import raw
from tests.store.rig import Rig, call, rigged
from tests.support.nats import NatsServer
from tests.support.stack import caller
from tests.support.waiting import until
from turnstream.bus.continuity import Interrupted
from turnstream.engine import notes
from turnstream.protocol import events as ev
from turnstream.store import Store
from turnstream.store.log import snapshots


@pytest.fixture
async def site(tmp_path, namespace):
    """A server whose files can be copied and put back, with services and an idle second process."""
    async with AsyncExitStack() as stack:
        server = stack.enter_context(NatsServer(tmp_path / "nats"))
        rig = await stack.enter_async_context(rigged(server.url, namespace))
        other = await Store.open((await stack.enter_async_context(caller(server.url, namespace))).nc, namespace)
        stack.push_async_callback(other.close)

        async def copy_while_stopped(source, target):
            connections = [rig.nc, rig.store.bus.nc, other.bus.nc]
            before = [nc.stats["reconnects"] for nc in connections]
            server.stop()
            shutil.rmtree(target, ignore_errors=True)
            shutil.copytree(source, target)
            server.start()
            for nc, count in zip(connections, before, strict=True):
                await until(lambda nc=nc, count=count: nc.is_connected and nc.stats["reconnects"] > count)
            await rig.api.ready()

        files, copy = server.directory / "jetstream", tmp_path / "copy"
        yield SimpleNamespace(
            rig=rig,
            other=other,
            back_up=lambda: copy_while_stopped(files, copy),
            put_back=lambda: copy_while_stopped(copy, files),
        )


def rename(name):
    return lambda step: step.emit(ev.SessionInfoChanged(name=name))


async def names_in(rig: Rig, session):
    return [event["name"] for event in await rig.events(session) if event["type"] == "session_info_changed"]


@pytest.mark.slow
async def test_no_write_follows_a_commit_that_its_writer_has_not_seen(site):
    rig = site.rig
    same_length, shorter, archived, snapshotted = sessions = [await rig.session("one") for _ in range(4)]
    await site.back_up()
    stale = {session: await site.other.logs.current(session) for session in sessions}
    for log in stale.values():
        await log.commit(rename("undone"))
    await rig.archive(archived)
    await stale[archived].refresh()
    unborn = await rig.session()
    await site.put_back()

    await snapshots.save(
        site.other.blobs, snapshots.Snapshot(stale[snapshotted].length, "undone", stale[shorter].state)
    )
    await rig.start()
    for session in (same_length, snapshotted):
        await (await rig.store.logs.current(session)).commit(rename("new"))
    for log in stale.values():
        await log.commit(rename("late"))

    assert [await names_in(rig, one) for one in sessions] == [["new", "late"], ["late"], ["late"], ["new", "late"]]
    assert unborn not in [info["sessionId"] for info in await rig.listed()]
    for session in sessions:
        assert await rig.run(session, "two") == "Heard 3 messages."
        assert raw.first_appearances(await rig.feed(session)) == await rig.events(session)
        await rig.verify(session)


@pytest.mark.slow
async def test_a_waiter_whose_input_a_restore_undid_is_told_to_send_it_again(site):
    rig, gates = site.rig, [asyncio.Event(), asyncio.Event()]
    started = []

    async def pause(gate: int) -> str:
        """Wait."""
        started.append(gate)
        await gates[gate].wait()
        return "done"

    await rig.start(tools=[pause])
    session = await rig.session("one")
    await site.back_up()
    request = {"message": call("pause", gate=0), "requestId": "r1", "wait": True}
    waiter = asyncio.create_task(rig.api.request(f"{session}.prompt", request))
    await until(lambda: started)
    await site.put_back()
    gates[0].set()

    with pytest.raises(Exception, match="Send the same request again"):
        await waiter
    assert (await rig.api.request(f"{session}.prompt", request))["outcome"] == "completed"
    assert [event["type"] for event in await rig.events(session)].count("input_finished") == 2
    await rig.verify(session)


async def test_a_stream_that_is_replaced_on_a_running_server_is_noticed(rig):
    session = await rig.session("one")
    [stream] = await rig.live_streams(session)
    config, earlier = (await raw.api(rig.nc, f"STREAM.INFO.{stream}"))["config"], await raw.messages(rig.nc, stream)
    log = await rig.store.logs.current(session)
    await log.commit(rename("undone"))

    await raw.api(rig.nc, f"STREAM.DELETE.{stream}")
    await raw.api(rig.nc, f"STREAM.CREATE.{stream}", config)
    for message in earlier:
        await rig.nc.jetstream().publish(message.subject, message.data)
    await rig.write_after(earlier[-1].data, session, [{"type": "session_info_changed", "name": "new"}])
    await log.commit(rename("late"))

    assert await names_in(rig, session) == ["new", "late"]
    await rig.verify(session)


async def test_an_archive_that_spans_a_break_drops_no_stream(rig, monkeypatch):
    await rig.start(only=["turns", "api"])
    session = await rig.session("one")
    await rig.start(only=[])
    log, put = await rig.store.logs.current(session), rig.store.blobs.put
    await log.commit(lambda step: step.note(notes.Archived()))

    async def put_then_break(*args):
        await put(*args)
        rig.store.bus.continuity.note_break()

    monkeypatch.setattr(rig.store.blobs, "put", put_then_break)
    with pytest.raises(Interrupted):
        await rig.store.archive(session)

    assert len(await rig.live_streams(session)) == 1


async def test_a_snapshot_that_was_begun_before_a_break_is_not_stored(rig, monkeypatch):
    await rig.start(only=["turns", "api"])
    session = await rig.session("one")
    await rig.start(only=[])
    log, put, tried = await rig.store.logs.current(session), rig.store.blobs.put, asyncio.Event()

    async def break_then_put(*args):
        rig.store.bus.continuity.note_break()
        try:
            await put(*args)
        finally:
            tried.set()

    monkeypatch.setattr(rig.store.blobs, "put", break_then_put)
    monkeypatch.setattr("turnstream.store.log.session_log.SNAPSHOT_AFTER_BYTES", 0)
    await log.commit(rename("new"))
    await tried.wait()

    assert await snapshots.load(rig.store.blobs, session) is None


async def test_a_write_left_in_the_clients_buffer_is_not_sent_after_a_reconnect(rig):
    bus, subject = rig.store.bus, rig.store.names.subject("registry", "left", "over")
    bus.nc._pending.append(f"PUB {subject} {bus._inbox}.0 0\r\n\r\n".encode())
    bus.nc._pending_data_size += len(bus.nc._pending[-1])

    await bus.nc._process_op_err(ConnectionResetError())
    await until(lambda: bus.nc.is_connected)

    assert await rig.store.streams.last(rig.store.names.stream("registry"), subject) is None
