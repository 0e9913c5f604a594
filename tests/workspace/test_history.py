"""Whatever is done to a session's messages is done to its files."""

import asyncio
import io
import random
import subprocess
import sys

import pytest

import turnstream
from tests.support.stack import replica
from tests.support.waiting import until
from tests.workspace.conftest import contents, refusal
from turnstream.runtime import SERVICES
from turnstream.store import Store
from turnstream.store.backup.restoring import restore
from turnstream.store.backup.saving import back_up

LARGE = random.Random(2).randbytes(600_000)
THEN, NOW = {"/a": b"first", "/gone": LARGE}, {"/a": b"second", "/new": b""}


async def with_history(office, **options):
    session = await office.open(**options)
    await session.files.write("/a", "first")
    point = (await session.files.write("/gone", LARGE)).seq
    await session.files.delete("/gone")
    for path, data in NOW.items():
        await session.files.write(path, data)
    return session, point


async def test_a_fork_and_a_rewind_have_the_files_of_their_point_and_a_fork_outlives_its_parent(office):
    session, point = await with_history(office)
    early = await session.fork(point)
    await until(lambda: office.store.archive(session.id))
    assert await contents(session.files) == NOW
    await session.rewind(point)
    rewound = await session.fork()
    await session.delete()

    assert await contents(early.files) == await contents(rewound.files) == THEN
    assert await office.has_blobs(session.id, 0) and await office.has_blobs(early.id, 2)


async def test_a_backup_has_every_version(office):
    session, point = await with_history(office)
    await back_up(office.store, backup := io.BytesIO(), lambda _: None)
    other = await Store.open(office.store.bus.nc, namespace := f"{office.namespace}x")
    await restore(other, io.BytesIO(backup.getvalue()), lambda _: None)
    await other.close()

    async with replica(office.url, namespace, only=SERVICES), turnstream.connect(office.url, namespace=namespace) as to:
        files = (await to.open_session(session.id)).files
        assert (await contents(files), await contents(files, seq=point)) == (NOW, THEN)


@pytest.mark.slow
async def test_an_export_holds_the_files_and_verify_checks_their_content(office, tmp_path):
    async def run(*words):
        command = [sys.executable, "-m", "turnstream", *words, "--nats", office.url, "--namespace", office.namespace]
        return await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)

    session, point = await with_history(office)
    (whole := tmp_path / "whole").write_text(export := (await run("export", session.id)).stdout)
    (edited := tmp_path / "edited").write_text(export.replace("Zmlyc3Q=", "Zm9yZ2U="))
    blob = max(await office.blobs(session.id))
    await office.store.contents.drop(session.id, blob)
    imported, forged, damaged = await asyncio.gather(
        run("import", whole), run("verify", edited), run("verify", session.id)
    )

    copy = await office.client.open_session(imported.stdout.strip())
    assert (await contents(copy.files), await contents(copy.files, seq=point)) == (NOW, THEN)
    assert forged.returncode and "was edited" in forged.stderr
    assert damaged.returncode and "missing or damaged" in damaged.stderr


async def test_an_upload_that_is_never_finished_is_dropped(office):
    session = await office.open()
    upload = (await office.client.request("put_piece", {"data": b"half"}, session.id))["upload"]
    office.clock.advance(hours=2)
    await until(lambda: office.has_blobs(session.id, 0))

    late = office.client.request("write_file", {"path": "/a", "upload": upload, "size": 4}, session.id)
    assert await refusal(late) == "not_found"


async def test_a_tenants_limit_counts_every_session_and_a_delete_makes_room(office):
    first = await office.open(tenant="acme")
    second, stranger = [await office.client.create_session(tenant=name) for name in ("acme", "other")]
    await office.client.set_tenant("acme", max_bytes=1_000_000)
    await first.files.write("/a", LARGE)

    assert await refusal(second.files.write("/a", LARGE)) == await refusal(first.fork()) == "too_large"
    assert (await office.client.get_tenant("acme")).file_bytes == len(LARGE)
    await stranger.files.write("/a", LARGE)
    await first.delete()
    await second.files.write("/a", LARGE)
