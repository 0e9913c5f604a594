"""Redaction in a session's files, and in the files of its messages."""

import io
import re
import zipfile
from hashlib import sha256

import pytest

from tests.redaction.conftest import CARD, holders_of
from tests.workspace.conftest import contents, refusal
from turnstream import File, Input

DOCUMENT_XML = (
    '<w:document xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main">'
    "<w:body><w:p><w:r><w:t>{}</w:t></w:r></w:p></w:body></w:document>"
)


def docx(text):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(
            "[Content_Types].xml", '<Types xmlns="http://schemas.openxmlformats.org/package/2006/content-types"/>'
        )
        archive.writestr("word/document.xml", DOCUMENT_XML.format(text))
    return data.getvalue()


def holders(office, text=CARD):
    return holders_of(office.client._requester.nc, office.namespace, text)


async def test_a_text_leaves_every_version_of_every_file_whatever_its_encoding(office):
    session = await office.open()
    padding = "x" * (256 * 1024 - 7)  # The text then lies across two stored pieces.
    files = {"/big.txt": f"{padding}{CARD}!".encode(), "/wide.csv": f"é,{CARD}\r\n".encode("utf-16"), "/ok.txt": b"ok"}
    files |= {"/excel.csv": f"é,{CARD}".encode("cp1252"), f"/{CARD}.txt": b"named", "/redacted.txt": b"other"}
    old = await session.files.write("/ok.txt", f"was {CARD}")
    for path, data in (files | {"/letter.docx": docx(f"Dear {CARD}")}).items():
        await session.files.write(path, data)

    [done] = (await session.redact(CARD)).sessions

    found = await contents(session.files)
    assert found.pop("/letter.docx").strip() == b"Dear [redacted]"
    assert found == {
        "/big.txt": f"{padding}[redacted]!".encode(),
        "/wide.csv": "é,[redacted]\r\n".encode("utf-16"),
        "/excel.csv": "é,[redacted]".encode("cp1252"),
        "/ok.txt": b"ok",
        "/2-redacted.txt": b"named",
        "/redacted.txt": b"other",
    }
    assert (done.files, await session.files.read("/ok.txt", seq=old.seq)) == (5, b"was [redacted]")
    assert await holders(office) == await holders(office, old.hash) == []
    assert await office.has_blobs(session.id, 8)


async def test_a_path_loses_every_version_in_forks_too_and_a_file_with_the_same_bytes_stays(office):
    session = await office.open()
    first = await session.files.write("/a.txt", CARD)
    await session.files.write("/a.txt", "shared")
    await session.files.write("/b.txt", "shared")
    fork = await session.fork()

    assert len((await session.redact(path="/a.txt")).sessions) == 2

    for each in (session, fork):
        assert await contents(each.files) == {"/a.txt": b"[redacted]", "/b.txt": b"shared"}
        assert await each.files.read("/a.txt", seq=first.seq) == b"[redacted]"
    assert await holders(office) == await holders(office, sha256(CARD.encode()).hexdigest()) == []
    assert (await session.redact(path="/a.txt")).sessions == []
    assert await refusal(session.redact(path="/never.txt")) == "not_found"


@pytest.mark.parametrize("workspace", [False, True], ids=["no workspace", "workspace"])
@pytest.mark.parametrize("by", ["text", "seq"])
async def test_the_files_of_a_message_lose_it(office, workspace, by):
    session = await office.open(workspace=workspace)
    letter = docx(f"Dear {CARD}")
    await session.run(Input("See these.", files=[File.of("a.txt", f"Card {CARD}"), File.of("b.docx", letter)]))
    seq = (await session.messages())[0].seq

    await (session.redact(CARD) if by == "text" else session.redact(seq=seq))

    assert await holders(office) == await holders(office, "word/document.xml") == []
    texts = [file.text.strip() for file in (await session.messages())[0].files or ()]
    assert texts == (["Card [redacted]", "Dear [redacted]"] if by == "text" else [])
    assert (await session.run("More.")).text == "Done."


@pytest.mark.parametrize("what", [{"text": CARD}, {"path": "/uploads/big.txt"}], ids=["text", "path"])
async def test_the_digest_of_a_prompt_goes_with_an_upload_that_its_message_only_names(office, what):
    session = await office.open()
    await session.run(Input("See this.", files=[File.of("big.txt", "word " * 30_000 + CARD)]))
    commits = (await office.client.request("get_commits", {}, session.id))["commits"]
    [digest] = re.findall(r'"digest":"(\w+)"', next(one for one in commits if "input_accepted" in one))

    await session.redact(**what)

    assert await holders(office) == await holders(office, digest) == []
