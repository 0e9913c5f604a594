"""The routes of files, and what a customer's token reaches of them."""

import asyncio
import random
from email.message import Message
from hashlib import sha256
from urllib.parse import quote

import httpx
import pytest

from tests.gateway.support import SECRET, bearer, gateway_replica, post, refusal, watching
from tests.support.waiting import until
from tests.workspace.conftest import office  # noqa: F401
from turnstream import user_token
from turnstream.client.files import RemoteFolder
from turnstream.gateway import open_requests
from turnstream.protocol.limits import MAX_FILE_BYTES

LARGE = random.Random(1).randbytes(3_000_000)
FORBIDDEN = (403, "forbidden")


@pytest.fixture
async def session(office):  # noqa: F811
    return await office.open()


@pytest.fixture
async def http(session, nats_url, namespace, monkeypatch):
    monkeypatch.setenv("TURNSTREAM_HTTP_TOKEN", SECRET)
    async with gateway_replica(nats_url, namespace) as http:
        http.headers.update(bearer(SECRET))
        yield http


def at(session, path=""):
    return f"/v1/sessions/{session.id}/files{quote(path)}"


async def minted(http, session, **claims):
    return bearer((await post(http, f"/{session.id}/tokens", **claims))["token"])


@pytest.mark.parametrize("data", [b"", b"a,b\r\n", LARGE], ids=len)
async def test_a_file_is_put_listed_fetched_and_deleted(http, session, data):
    url = at(session, "/data/a.csv")
    put = await http.put(url, content=data, headers={"Content-Type": "application/x-www-form-urlencoded"})
    got, head = await http.get(url), await http.head(url)

    assert put.json()["hash"] == sha256(data).hexdigest() == got.headers["etag"].strip('"')
    assert (got.content, got.headers["content-type"]) == (data, "text/csv")
    assert head.headers["content-length"] == str(len(data))
    assert [file["path"] for file in (await http.get(at(session))).json()["files"]] == ["/data/a.csv"]
    assert (await http.delete(url)).status_code == 200
    assert refusal(await http.get(url)) == (404, "not_found")
    assert (await http.get(url, params={"seq": put.json()["seq"]})).content == data


@pytest.mark.parametrize("name", ['a"; filename="b.html', "отчёт 100%25 #1?.svg", "a\\b\u2028.js", "報告.html"])
async def test_a_browser_saves_any_name_as_it_is_and_runs_nothing(http, session, name):
    await http.put(at(session, f"/outputs/{name}"), content=b"<script>alert(1)</script>")

    headers, parsed = (await http.get(at(session, f"/outputs/{name}"))).headers, Message()
    parsed["Content-Disposition"] = headers["content-disposition"]

    assert parsed.get_content_disposition() == "attachment"
    assert len(parsed.get_params(header="content-disposition")) == 3
    assert headers["content-disposition"].endswith(f"filename*=UTF-8''{quote(name)}")
    assert (headers["x-content-type-options"], headers["content-security-policy"][:8]) == ("nosniff", "sandbox;")
    assert "script" not in headers["content-type"]


async def test_preconditions_and_ranges(http, session):
    url = at(session, "/a.bin")
    assert refusal(await http.put(url, content=b"x", headers={"If-Match": "*"})) == (412, "conflict")
    etag = (await http.put(url, content=LARGE, headers={"If-None-Match": "*"})).headers["etag"]
    for method, condition in [("PUT", {"If-None-Match": "*"}), ("DELETE", {"If-Match": '"old"'})]:
        assert refusal(await http.request(method, url, headers=condition)) == (412, "conflict")

    assert (await http.get(url, headers={"If-None-Match": f'"old", W/{etag}'})).status_code == 304
    for wanted, part in {"5-9": LARGE[5:10], "2000000-": LARGE[2_000_000:], "-3": LARGE[-3:]}.items():
        response = await http.get(url, headers={"Range": f"bytes={wanted}", "If-Range": etag})
        assert (response.status_code, response.content) == (206, part)
    assert (await http.get(url, headers={"Range": "bytes=5-9", "If-Range": '"old"'})).content == LARGE
    assert (await http.get(url, headers={"Range": "bytes=3000000-"})).status_code == 416

    puts = await asyncio.gather(*(http.put(url, content=text, headers={"If-Match": etag}) for text in "abc"))
    assert sorted(put.status_code for put in puts) == [200, 412, 412]


async def test_a_bad_or_broken_upload_writes_nothing(http, session, office):  # noqa: F811
    async def breaks():
        yield LARGE
        await until(lambda: office.blobs(session.id), what="pieces that are stored before the body has ended")
        raise ConnectionAbortedError

    with pytest.raises(ConnectionAbortedError):
        await http.put(at(session, "/a"), content=breaks())
    for path in ("/a%0Ab", "/%2E%2E/a", "/folder/"):
        assert refusal(await http.put(at(session) + path, content=b"x")) == (400, "invalid_request")
    assert refusal(await http.put(at(session, "/a"), files={"file": b"x"})) == (400, "invalid_request")

    reader, writer = await asyncio.open_connection(http.base_url.host, http.base_url.port)
    head = f"Host: localhost\r\nAuthorization: Bearer {SECRET}\r\nContent-Length: {MAX_FILE_BYTES + 1}"
    writer.write(f"PUT {at(session, '/a')} HTTP/1.1\r\n{head}\r\n\r\n".encode())
    assert b" 413 " in await reader.readline()
    writer.close()
    assert await session.files.list() == []


async def test_a_damaged_file_never_arrives_whole(http, session, monkeypatch):
    async def zeros(self, file, offset, length):
        for start in range(0, length, 1_000_000):
            yield bytes(min(1_000_000, length - start))

    await session.files.write("/small", b"x")
    await session.files.write("/large", LARGE)
    monkeypatch.setattr(RemoteFolder, "read", zeros)

    assert refusal(await http.get(at(session, "/small"))) == (502, "failed")
    with pytest.raises(httpx.RemoteProtocolError):
        await http.get(at(session, "/large"))


async def test_one_tokens_uploads_leave_room_for_others(http, session, monkeypatch):
    monkeypatch.setattr(open_requests, "FILE_WINDOW_BYTES", open_requests.MAX_HELD_BYTES // 4)
    token, go_on = await minted(http, session, allow=["write_file"]), asyncio.Event()

    async def slowly():
        yield b"x"
        await go_on.wait()

    async def is_refused():
        return (await http.put(at(session, "/uploads/b"), content=b"x", headers=token)).status_code == 503

    first = asyncio.create_task(http.put(at(session, "/uploads/a"), content=slowly(), headers=token))
    await until(is_refused, what="the token's share to be used up")
    assert (await http.put(at(session, "/c"), content=b"x")).status_code == 200
    go_on.set()
    assert (await first).status_code == 200


@pytest.mark.parametrize("view", [None, "chat"])
async def test_a_session_token_reaches_only_outputs_and_uploads(http, session, view):
    hidden, shown = ["/outputs2/private", "/private", "/z/private"], ["/outputs/a", "/outputs/b", "/uploads/c"]
    for path in hidden + shown:
        await session.files.write(path, path)
    allow = ["read_file", "list_files", "write_file", "delete_file", "get_events"]
    token = await minted(http, session, view=view, allow=allow, actor="ann")

    async def command(name, **body):
        return await http.post(f"/v1/sessions/{session.id}/{name}", json=body, headers=token)

    for path in [*hidden, "/nothing", "/uploads"]:
        assert refusal(await http.get(at(session, path), headers=token)) == FORBIDDEN
        assert refusal(await command("read_file", path=path)) == FORBIDDEN
    for path in [*hidden, "/outputs/a", "/uploads"]:
        for method, name in ("PUT", "write_file"), ("DELETE", "delete_file"):
            assert refusal(await http.request(method, at(session, path), headers=token)) == FORBIDDEN
            assert refusal(await command(name, path=path)) == FORBIDDEN
    assert refusal(await command("read_file", path="/outputs/../private")) == (400, "invalid_request")
    assert refusal(await command("list_files", prefix="/outputs2")) == FORBIDDEN
    assert (await http.get(at(session, "/outputs/a"), headers=token)).text == "/outputs/a"
    assert (await command("read_file", path="/uploads/c", length=3)).json()["data"] == "L3Vw"

    for limit in (1, 2, 3):
        listed, query = [], {"limit": limit}
        while not listed or "cursor" in query:
            response = await command("list_files", **query)
            assert response.text == (await http.get(at(session), params=query, headers=token)).text
            assert "private" not in response.text and len(response.json()["files"]) <= limit
            listed += [file["path"] for file in response.json()["files"]]
            query = {"limit": limit} | {name: value for name, value in response.json().items() if name == "cursor"}
        assert listed == shown

    await http.put(at(session, "/uploads/d"), content=LARGE, params={"actor": "boss"}, headers=token)
    await session.files.delete("/private")
    await session.files.delete("/outputs/b")
    async with watching(http, session.id, token) as watcher:
        await watcher.sees("file_deleted")
    assert [event["path"] for event in watcher.events if "path" in event] == [*shown, "/uploads/d", "/outputs/b"]
    assert watcher.of_type("file_written")[-1]["actor"] == "ann"
    assert "private" not in (await command("get_events")).text


async def test_a_token_reads_by_default_and_gets_no_file_as_a_blob(http, session, office):  # noqa: F811
    await session.files.write("/outputs/a", "a")
    plain, raw = await minted(http, session), await minted(http, session, allow=["get_blob"])
    body, url = {"ref": f"file-{(await office.blobs(session.id)).pop()}"}, f"/v1/sessions/{session.id}/get_blob"

    assert (await http.get(at(session, "/outputs/a"), headers=plain)).text == "a"
    assert refusal(await http.put(at(session, "/uploads/a"), headers=plain)) == FORBIDDEN
    assert refusal(await http.get(at(session, "/outputs/a"), headers=raw)) == FORBIDDEN
    assert refusal(await http.post(url, json=body, headers=raw)) == FORBIDDEN
    assert (await http.post(url, json=body)).status_code == 200
    assert refusal(await http.get(at(await office.client.create_session(), "/outputs/a"), headers=plain)) == FORBIDDEN


async def test_a_user_token_reaches_the_files_of_its_own_chats(http, session, office):  # noqa: F811
    def token(user="ann", agent="default", tenant="acme"):
        return bearer(user_token(user, [agent], tenant=tenant))

    chat = await office.client.create_session(key="chat/default/ann/c/d", tenant="acme")
    for one in (chat, session):
        await one.files.write("/outputs/a", "a")

    assert (await http.get(at(chat, "/outputs/a"), headers=token())).text == "a"
    assert (await http.put(at(chat, "/uploads/b"), content=b"b", headers=token())).status_code == 200
    assert refusal(await http.put(at(chat, "/outputs/a"), headers=token())) == FORBIDDEN
    assert refusal(await http.get(at(chat, "/private"), headers=token())) == FORBIDDEN
    for other in (token("bo"), token("an"), token("ann/c"), token(agent="other"), token(tenant=None)):
        assert refusal(await http.get(at(chat, "/outputs/a"), headers=other)) == (404, "not_found")
    assert refusal(await http.get(at(session, "/outputs/a"), headers=token(tenant=None))) == (404, "not_found")
