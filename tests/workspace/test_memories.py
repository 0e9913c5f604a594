"""A memory as its owner, a backend and an operator meet it."""

import asyncio
import json
from base64 import b64decode
from functools import partial

import pytest

import turnstream
from tests.cli.support import Cli
from tests.gateway.support import SECRET, bearer, gateway_replica
from tests.support.waiting import until
from tests.workspace.conftest import contents, refusal
from turnstream.api.listing.projection import Projection
from turnstream.api.upkeep.retention import Retention
from turnstream.protocol.limits import MAX_MEMORY_BYTES
from turnstream.store.files.collector import Collector


async def listed(office, **filters):
    return [info.session_id async for info in office.client.sessions(**filters)]


async def test_a_name_has_one_memory_in_each_tenant_which_no_key_reaches_and_which_begins_afresh(office):
    await office.open()
    client = office.client
    opened = await asyncio.gather(*(client.open_memory("anna") for _ in range(5)))
    others = [await client.open_memory("anna", tenant="acme"), await client.create_session(key="anna")]
    await (memory := opened[0]).files.write("/results/a", "Wants euros.")

    assert sum(one.created for one in opened) == 1 and len({one.id for one in opened + others}) == 3
    assert await listed(office, key="anna") == [others[1].id]
    assert await listed(office, key="anna", memories=True) == [memory.id]
    await memory.delete()
    afresh = await client.open_memory("anna")
    assert afresh.created and await contents(afresh.files) == {} and await office.has_blobs(memory.id, 0)
    assert await listed(office, key="anna") == [others[1].id]


async def test_it_takes_no_command_of_a_conversation(office):
    await office.open()
    memory = await office.client.open_memory("anna")
    commands = {"prompt": {"message": "Hi."}, "set_agent": {"agent": "default"}, "rewind": {"seq": 1}}
    for name, body in (commands | {"fork": {}, "close": {}}).items():
        assert await refusal(office.client.request(name, body, memory.id)) == "invalid_request"


async def test_its_limit_counts_only_present_files(office):
    await office.open()
    files = (await office.client.open_memory("anna")).files
    await files.write("/large", bytes(MAX_MEMORY_BYTES - 1))
    writes = await asyncio.gather(files.write("/a", "a"), files.write("/b", "b"), return_exceptions=True)

    assert sorted(getattr(one, "code", "") for one in writes) == ["", "too_large"]
    await files.write("/large", "Less.")
    await files.write("/c", "c")


@pytest.mark.parametrize("archived", [False, True])
async def test_list_and_retention_pass_over_it(office, archived):
    session = await office.open()
    memory = await office.client.open_memory("anna")
    if archived:
        await until(lambda: office.store.archive(memory.id))
    assert (await listed(office), await listed(office, memories=True)) == ([session.id], [memory.id])

    office.clock.advance(100)
    await Retention(office.store, projection := Projection(office.store), 10).once()
    await projection.close()
    assert (await listed(office), await listed(office, memories=True)) == ([], [memory.id])


async def test_its_state_stops_growing_and_old_versions_stay_readable(office, monkeypatch):
    monkeypatch.setattr("turnstream.engine.file_map.RECENT_VERSIONS", 2)
    await office.open()
    memory = await office.client.open_memory("anna")
    await memory.files.write("/kept", "Kept.")
    with monkeypatch.context() as dying:  # The writer's blob stays staged, as if it had died after its commit.
        dying.setattr("turnstream.store.files.blob_writer.BlobWriter.settle", lambda *_: asyncio.sleep(0))
        first = await memory.files.write("/a", "0")
    for number in range(1, 30):
        await memory.files.write("/a", str(number))
    office.clock.advance(2 * 3_600)
    for staged in await (collector := Collector(office.store)).due():
        await collector.collect(staged)

    known = list((await office.store.logs.current(memory.id)).state.files.contents.values())
    assert len(known) <= 6 and await office.has_blobs(memory.id, 31)
    assert await contents(memory.files, seq=first.seq) == {"/a": b"0", "/kept": b"Kept."}
    assert await contents(memory.files) == {"/a": b"29", "/kept": b"Kept."}


@pytest.mark.parametrize("what", [{"path": "/a"}, {"text": "4111-2222"}], ids=["path", "text"])
async def test_redact_reaches_the_versions_that_its_state_has_forgotten(office, monkeypatch, what):
    monkeypatch.setattr("turnstream.engine.file_map.RECENT_VERSIONS", 1)
    await office.open()
    memory = await office.client.open_memory("anna")
    texts = ["Card 4111-2222.", *(f"Card 4111-2222, {number}." for number in range(6)), "Card 4111-2222."]
    written = [await memory.files.write("/a", text) for text in texts]
    await office.client.request("redact", what | {"wait": True}, memory.id)

    for file in written:
        assert b"4111" not in await memory.files.read("/a", seq=file.seq)
    for blob in await office.blobs(memory.id):
        assert b"4111" not in await office.store.contents.piece(memory.id, blob, 0)


async def test_a_user_token_lists_reads_and_erases_its_own_and_no_other(office, monkeypatch):
    monkeypatch.setenv("TURNSTREAM_HTTP_TOKEN", SECRET)
    session = await office.open(memory="user")
    async with gateway_replica(office.url, office.namespace) as http:

        async def post(token, path, /, **body):
            return await http.post(f"/v1/{path}", json=body, headers=bearer(token))

        memory_id = (await post(SECRET, "memories", name="anna", tenant="acme")).json()["sessionId"]
        files = (await office.client.open_session(memory_id)).files
        for path in ("/MEMORY.md", "/b"):
            await files.write(path, "Wants euros.")
        token_of = partial(turnstream.user_token, agents=["default"])
        own = token_of("anna", tenant="acme")
        of_session = (await post(SECRET, f"sessions/{session.id}/tokens")).json()["token"]

        for other in (token_of("anna"), token_of("anna", tenant="other"), token_of("bob", tenant="acme")):
            assert (await post(other, "memory/list_files")).json()["files"] == []
            assert (await post(other, "memory/read_file", path="/b")).status_code == 404
            assert (await post(other, "memory/delete")).status_code == 200
        for token, path, body in [
            (own, "memory/write_file", {"path": "/b", "data": ""}),
            (own, "memory/get_events", {}),
            (own, "memories", {"name": "bob"}),
            (own, f"sessions/{memory_id}/list_files", {}),
            (token_of("anna", agents=["another"], tenant="acme"), "memory/list_files", {}),
            (of_session, "memory/list_files", {}),
            (of_session, "memories", {"name": "anna"}),
            (of_session, f"sessions/{session.id}/set_metadata", {"metadata": {"user": "anna"}}),
        ]:
            assert (await post(token, path, **body)).status_code == 403, path
        assert (await post(own, "memory/list_files", name="bob")).status_code == 400

        assert b64decode((await post(own, "memory/read_file", path="/b")).json()["data"]) == b"Wants euros."
        await post(own, "memory/delete_file", path="/b", actor="bob")
        assert [file["path"] for file in (await post(own, "memory/list_files")).json()["files"]] == ["/MEMORY.md"]
        assert [event async for event in office.client.read_events(memory_id)][-1]["actor"] == "anna"
        await post(own, "memory/delete", wait=True)
    assert await listed(office, memories=True) == [] and await office.has_blobs(memory_id, 0)


@pytest.mark.slow
async def test_an_operator_exports_imports_and_erases_it(office, tmp_path):
    await office.open()
    other = await office.client.open_memory("anna")

    def operate():
        with (
            Cli(tmp_path, "--nats", office.url, "--namespace", office.namespace) as cli,
            turnstream.connect_sync(office.url, namespace=office.namespace) as client,
        ):
            (memory := client.open_memory("anna", tenant="acme")).files.write("/MEMORY.md", "Wants euros.")
            assert cli("memory", "anna", "--tenant", "acme").out.strip() == memory.id
            (saved := tmp_path / "anna.jsonl").write_text(cli("export", memory.id).out)
            assert "This memory exists" in cli("import", str(saved), status=1).err
            assert json.loads(cli("erase-tenant", "acme", "--yes", "--json").out)["erased"] == 1
            assert [one["sessionId"] for one in cli("sessions", "--memories", "--json").json_lines] == [other.id]
            cli("import", str(saved))
            assert client.open_memory("anna", tenant="acme").files.read("/MEMORY.md") == b"Wants euros."

    await asyncio.to_thread(operate)
