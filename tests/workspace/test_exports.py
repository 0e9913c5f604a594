"""Exports and imports of sessions that have files, when they are old, damaged or too large."""

import asyncio
import json
from hashlib import sha256

import pytest

from tests.cli.support import Cli
from tests.support.waiting import until
from tests.workspace.conftest import contents, refusal
from turnstream import CommandError, File, Hooks, Input
from turnstream.cli.commands.audit import _export_lines
from turnstream.store.format.audit import read_export
from turnstream.store.lifecycle.forget import forget_old_tombstones
from turnstream.store.lifecycle.importing import import_session
from turnstream.store.names import Generation


async def export(office, session):
    return [line async for line in _export_lines(office.client, session.id, lambda *_: None, [])]


async def imported(office, lines):
    return await office.client.open_session(await import_session(office.store, read_export(lines), lambda _: None))


async def test_a_memory_with_more_versions_than_its_state_keeps_is_exported_whole(office, monkeypatch):
    monkeypatch.setattr("turnstream.engine.file_map.RECENT_VERSIONS", 1)
    await office.open()
    memory = await office.client.open_memory("anna")
    first, *_ = [await memory.files.write("/a", str(number)) for number in range(8)]

    lines = await export(office, memory)
    await memory.delete()

    assert await contents((await imported(office, lines)).files, seq=first.seq) == {"/a": b"0"}


async def test_a_session_that_cannot_be_loaded_is_exported_with_its_files(office):
    session = await office.open()
    await session.files.write("/a", "first")
    last = (await office.client.request("get_commits", {}, session.id))["commits"][-1]
    commit = {"v": 1, "id": "x", "prev": sha256(last.encode()).hexdigest(), "seq": json.loads(last)["seq"], "time": 1}
    location = (await office.store.catalog.locations.get(session.id)).value
    stream = office.store.names.log_stream(Generation(session.id, location.generation, location.token))
    [subject] = (await office.store.streams.config(stream))["subjects"]
    await office.store.streams.publish(subject, json.dumps(commit | {"records": [{"type": "_claimed"}]}).encode())
    office.store.logs.forget(session.id)
    assert await refusal(session.get_state()) == "failed"

    assert list(read_export(await export(office, session)))[-1].data == b"first"


async def test_an_import_must_fit_its_tenants_limit(office):
    session = await office.open(tenant="acme")
    await office.client.set_tenant("acme", max_bytes=8)
    await session.files.write("/a", "first")
    lines = await export(office, session)

    assert await refusal(imported(office, lines)) == "too_large"
    await office.client.set_tenant("acme", max_bytes=10)
    assert await contents((await imported(office, lines)).files) == {"/a": b"first"}


@pytest.mark.slow
async def test_an_import_that_takes_a_forgotten_id_counts_for_its_tenant(office):
    session = await office.open(tenant="acme")
    await session.files.write("/a", "first")
    lines, store = await export(office, session), office.store
    await session.delete()
    office.clock.advance(days=36)

    async def is_forgotten():
        await forget_old_tombstones(store)
        return not await store.catalog.locations.get(session.id)

    await until(is_forgotten)
    assert not await store.streams.subjects(store.names.stream("catalog"), store.names.subject("catalog", "stored.>"))
    assert (await imported(office, lines)).id == session.id
    await store.flush()
    assert (await office.client.get_tenant("acme")).file_bytes == 5


@pytest.mark.slow
async def test_an_export_with_a_damaged_file_has_all_the_rest_and_says_so(office, tmp_path):
    session = await office.open()
    await session.files.write("/a", "first")
    [blob] = await office.blobs(session.id)
    await session.files.write("/b", "second")
    await office.store.contents.drop(session.id, blob)

    with Cli(tmp_path, "--nats", office.url, "--namespace", office.namespace) as cli:
        done = await asyncio.to_thread(cli, "export", session.id, "-o", saved := tmp_path / "saved", status=1)

    assert sha256(b"first").hexdigest() in done.err
    assert list(read_export(saved.read_bytes().splitlines()))[-1].data == b"second"


@pytest.mark.parametrize("where", ["message", "metadata", "attachment", "file", "path", "memory", "nowhere"])
async def test_an_export_is_refused_if_before_log_would_change_it(office, where):
    card, is_on = "4111111111111111", False

    def mask(ctx, text):
        return text.replace(card, "[card]") if is_on else text

    def text(place):
        return card if place == where else "0"

    await office.open(memory="user", hooks=Hooks(before_log=mask))
    session = await office.client.create_session(metadata={"n": int(text("metadata")), "share": float(f"0.{card}")})
    await session.run(Input(text("message"), files=[File.of("a.txt", text("attachment"))]))
    session = await office.client.open_memory("anna") if where == "memory" else session
    await session.files.write(f"/{text('path')}", text("file") + text("memory"))
    lines = await export(office, session)
    await session.delete()
    is_on = True

    if where == "nowhere":
        assert await (await imported(office, lines)).files.read("/0") == b"00"
    else:
        with pytest.raises(CommandError, match=r"before_log hook would change .* Redact"):
            await imported(office, lines)
