"""Files by the commands, and through both clients."""

import asyncio
import io
import random
from base64 import b64encode
from hashlib import sha256

import pytest

import turnstream
from tests.workspace.conftest import contents, refusal
from turnstream.secrecy import SECRETS, Secret

LARGE = random.Random(1).randbytes(1_300_000)


@pytest.mark.parametrize("data", [b"", b"a,b\r\n", LARGE[:262_144], LARGE], ids=len)
async def test_a_file_comes_back_as_it_was_written_and_is_stored_once(office, data):
    session = await office.open()
    written = await session.files.write("/uploads/a.csv", io.BytesIO(data))
    await session.files.write("/copy", data)

    assert (written.hash, written.size, written.mime_type) == (sha256(data).hexdigest(), len(data), "text/csv")
    assert await contents(session.files) == {"/uploads/a.csv": data, "/copy": data}
    assert await office.has_blobs(session.id, 1 if data else 0)


async def test_any_range_can_be_read(office):
    session = await office.open()
    await session.files.write("/a", LARGE)
    for offset, length in [(0, 1), (262_143, 2), (1_299_999, 50), (2_000_000, 5), (5, 1_200_000)]:
        reply = await office.client.request("read_file", {"path": "/a", "offset": offset, "length": length}, session.id)
        assert reply["data"] == b64encode(LARGE[offset : offset + length]).decode()


async def test_any_name_that_people_use_is_a_path_with_one_spelling(office):
    session = await office.open()
    names = ["/Q3 report (final).v2.xlsx", "/a/*.>", "/報告/😀", '/say "hi"?#%41', "/back\\slash", "/...", "/caf\u00e9"]
    for name in names:
        await session.files.write(name, name)
    await session.files.write(".//cafe\u0301", "/caf\u00e9")

    assert await contents(session.files) == {name: name.encode() for name in names}
    for bad in ["/", "/a/", "/../b", "/a/../../b", "/line\nbreak", "/nul\0"]:
        assert await refusal(office.client.request("write_file", {"path": bad, "data": ""}, session.id)) == (
            "invalid_request"
        )
    assert await refusal(session.files.write("/" + "x" * 256, "")) == "too_large"
    assert await refusal(session.files.write("/results/1", "")) == "forbidden"
    assert await refusal(session.files.write("/a", "is a folder")) == "conflict"
    assert await refusal(session.files.write("/.../b", "is in a file")) == "conflict"
    assert await refusal(session.files.write("/b", "", mime_type="text/html\r\nX: y")) == "invalid_request"


async def test_of_racing_writers_who_saw_one_version_one_wins(office):
    session = await office.open()
    first = await session.files.write("/a", "0", if_hash="")
    writes = (session.files.write("/a", f"by {number}", if_hash=first.hash) for number in range(5))
    outcomes = await asyncio.gather(*writes, return_exceptions=True)

    assert sorted(getattr(outcome, "code", "won") for outcome in outcomes) == ["conflict"] * 4 + ["won"]
    assert await refusal(session.files.delete("/a", if_hash=first.hash)) == "conflict"
    await session.files.delete("/a")
    assert await refusal(session.files.read("/a")) == await refusal(session.files.delete("/a")) == "not_found"
    assert await session.files.read("/a", seq=first.seq) == b"0"


async def test_a_repeated_write_takes_effect_once_and_only_two_records_have_its_hash(office):
    session = await office.open()
    body = {"path": "/a", "data": "NDI0Mg==", "requestId": "r"}
    first = await office.client.request("write_file", body, session.id)
    await session.files.write("/a", "newer")

    assert await office.client.request("write_file", body, session.id) == first
    assert await refusal(office.client.request("write_file", body | {"data": ""}, session.id)) == "conflict"
    assert await session.files.read("/a") == b"newer"
    commits = (await office.client.request("get_commits", {}, session.id))["commits"]
    assert "".join(commits).count(first["hash"]) == 2


async def test_the_pages_of_a_listing_are_of_one_point(office):
    session = await office.open()
    for name in "abc":
        await session.files.write(f"/{name}", name)
    first = await office.client.request("list_files", {"limit": 2}, session.id)
    await session.files.delete("/c")
    second = await office.client.request("list_files", {"cursor": first["cursor"]}, session.id)

    assert [file["path"] for file in first["files"] + second["files"]] == ["/a", "/b", "/c"]
    assert "cursor" not in second


async def test_an_upload_with_a_gap_is_refused_and_no_piece_changes_once_it_is_sent(office):
    session = await office.open()
    other = await office.client.create_session()

    def send(command, to=session, **body):
        return office.client.request(command, body, to.id)

    upload = (await send("put_piece", data=b"ab"))["upload"]
    await send("put_piece", data=b"e", upload=upload, index=2)
    assert await refusal(send("write_file", path="/a", upload=upload, size=5)) == "invalid_request"
    await send("put_piece", data=b"cd", upload=upload, index=1)
    await send("put_piece", data=b"XX", upload=upload, index=1)
    assert await refusal(send("write_file", path="/a", upload=upload, size=4)) == "invalid_request"
    assert await refusal(send("write_file", other, path="/a", upload=upload, size=5)) == "not_found"
    await send("write_file", path="/a", upload=upload, size=5)

    assert await session.files.read("/a") == b"abcde"
    assert await refusal(send("put_piece", data=b"f", upload=upload, index=4)) == "not_found"


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
@pytest.mark.parametrize("offset", [0, 131_060, 262_135])
async def test_a_known_secret_leaves_a_text_file_wherever_it_lies(office, encoding, offset):
    session = await office.open()
    SECRETS.add([Secret("sk-live-0123456789abcdef")])
    await session.files.write("/a", ("x" * offset + "sk-live-0123456789abcdef £").encode(encoding))

    assert (await session.files.read("/a")).decode(encoding) == "x" * offset + "[secret] £"
    assert await office.has_blobs(session.id, 1)


async def test_an_agent_with_no_workspace_and_a_closed_session_take_no_file(office):
    session = await office.open(workspace=False)
    assert (
        await refusal(session.files.write("/a", "a")) == await refusal(session.files.write("/a", LARGE)) == "forbidden"
    )
    await session.close()
    assert await refusal(session.files.write("/a", "a")) == "closed"
    assert await office.has_blobs(session.id, 0)


async def test_the_sync_client_has_the_same_files(office):
    session = await office.open()

    def work():
        with turnstream.connect_sync(office.url, namespace=office.namespace) as client:
            files, copy = client.open_session(session.id).files, io.BytesIO()
            files.write("/a", LARGE)
            files.read_into("/a", copy)
            with files.checkout() as folder:
                (folder / "a").rename(folder / "b")
            return copy.getvalue(), [file.path for file in files.list()]

    assert await asyncio.to_thread(work) == (LARGE, ["/b"])
