import asyncio
import io
import json
import re
from base64 import b64decode

import pytest
from PIL import Image

from tests.support.office import docx, xlsx
from tests.workspace.conftest import contents
from turnstream import AskApproval, Hooks, ToolContext
from turnstream.agents.files.searching import _matches, _pattern
from turnstream.folders.chunks import chunks_of, in_pieces
from turnstream.testing import Call, ScriptedModel

ROWS = [{"id": number, "name": f"Zoë {number}"} for number in range(160_000)]


def dump() -> str:
    return json.dumps(ROWS, ensure_ascii=False)


async def told(office, session, name, **args):
    [result] = await office.results(session, Call(name, **args))
    return result


async def pages(office, session, path):
    found, offset = [], 0
    while offset is not None:
        result = await told(office, session, "read_file", path=path, offset=offset)
        assert not result.is_error, result.text
        found.append(result)
        more = re.search(r"read_file with offset=(\d+)", result.text)
        offset = int(more[1]) if more else None
    return found


def picture(size, kind, **options):
    Image.new("RGB", size, "red").save(data := io.BytesIO(), kind, **options)
    return data.getvalue()


async def test_one_line_of_megabytes_is_previewed_once_and_can_be_searched_and_read(office):
    session = await office.open(dump)
    preview = await told(office, session, "dump")
    first = office.model.requests[-1]
    path = re.search(r"/results/\S+", preview.text)[0]

    found = await told(office, session, "search_files", text='"ZOË 123456"', path=path)
    offset = int(re.search(r"at offset (\d+)", found.text)[1])
    page = await told(office, session, "read_file", path=path, offset=offset)

    assert len(preview.text) < 3_000
    assert '{"id": 123456, "name": "Zoë 123456"}' in found.text
    assert dump().encode()[offset:].decode(errors="ignore").startswith(page.content[0].text)
    assert 10_000 < len(page.text) < 20_000
    last = office.model.requests[-1]
    assert (last.system, last.tools, last.messages[: len(first.messages)]) == (
        first.system,
        first.tools,
        first.messages,
    )


async def test_a_result_that_a_caller_gives_is_previewed_too(office):
    session = await office.open(ask_user=True)
    office.model.add(Call("ask_user", question="What does the contract say?"))
    run = asyncio.create_task(session.run("Go."))
    async for event in session.watch():
        if event.type == "wait_started":
            await session.resolve(event.wait_id, "a" * 15_000 + " needle " + "b" * 15_000)
            break
    await run

    assert "needle" not in office.model.requests[-1].messages[-1].text
    assert re.match(
        r"/results/\d+-ask_user.txt .* needle ", (await told(office, session, "search_files", text="needle")).text
    )


@pytest.mark.parametrize("window", [4_000, 200_000])
async def test_the_pages_of_a_file_add_up_to_it_whatever_the_window(office, window):
    office.model = ScriptedModel(then="Done.", context_window=window)
    session, text = await office.open(compaction={"enabled": False}), "é語🙂x" * (window // 50 + 500)
    await session.files.write("/a.txt", text)

    read, offset = "", 0
    while len(read) < len(text):  # Each page is read in a fork, so that the window does not fill up.
        result = await told(office, await session.fork(), "read_file", path="a.txt", offset=offset)
        read, offset = read + result.content[0].text, offset + len(result.content[0].text.encode())
        assert (f"offset={offset}]" in result.text) == (read != text)

    assert read == text


async def test_a_search_says_how_to_go_on_and_misses_nothing(office):
    session = await office.open()
    await session.files.write("/a.txt", "".join(f"row {number}\r\n" for number in range(1, 31)))

    first = await told(office, session, "search_files", text="ROW", path="/a.txt")
    second = await told(office, session, "search_files", text="ROW", path="/a.txt", offset=20)

    assert first.text.endswith("call search_files with offset=20]")
    assert re.findall(r"line (\d+), .*: row (\d+)", f"{first.text}\n{second.text}") == [
        (f"{n}",) * 2 for n in range(1, 31)
    ]


@pytest.mark.parametrize("size", [1, 7, 400, 5_000])
async def test_a_match_is_found_wherever_the_chunks_end(size):
    data = ("x" * 333 + "\nnée" + "y" * 700 + "NÉE\n").encode() * 3

    found = [match async for match in _matches(in_pieces(chunks_of(data), size), _pattern("née"))]

    assert [match.line for match in found] == [2, 2, 4, 4, 6, 6]
    assert all(data[match.offset :].startswith(match.excerpt.strip("…").encode()) for match in found)


async def test_a_long_list_closes_its_folders_and_has_pages(office):
    async def fill(ctx: ToolContext):
        for number in range(210):
            await ctx.files.write(f"/many/{number:03}.txt", "x")

    session = await office.open(fill)
    await told(office, session, "fill")

    root, first, rest = await office.results(
        session,
        Call("list_files", path=None),
        Call("list_files", path="/many"),
        Call("list_files", path="many/", offset=200),
    )

    assert root.text.splitlines() == ["/many/ (a folder of 210 files)", "/results/ (a folder)", "/history/ (a folder)"]
    assert first.text.endswith("offset=200]")
    assert re.findall(r"\d{3}(?=.txt)", first.text + rest.text) == [f"{number:03}" for number in range(210)]


async def test_the_calls_of_one_answer_take_effect_in_order(office):
    session = await office.open()
    await session.files.write("/a.txt", "\ufeffone\r\ntwo\r\nthree\r\ntwo\r\n")

    results = await office.results(
        session,
        Call("edit_file", path="/a.txt", old="one\ntwo", new="1\n2"),
        Call("edit_file", path="a.txt", old="one", new="uno"),
        Call("edit_file", path="/a.txt", old="t", new="T"),
        Call("edit_file", path="/a.txt", old="three", new="3"),
        Call("read_file", path="/a.txt"),
        Call("write_file", path="/b.txt", text="b"),
        Call("delete_file", path="/b.txt"),
    )

    assert [result.is_error for result in results] == [False, True, True, False, False, False, False]
    assert "An earlier edit" in results[1].text
    assert "more than once, at lines 3, 4" in results[2].text
    assert results[4].text == "1\n2\n3\ntwo\n"
    assert await contents(session.files) == {"/a.txt": "\ufeff1\r\n2\r\n3\r\ntwo\r\n".encode()}


async def test_an_edit_waits_behind_one_that_awaits_approval(office):
    hooks = Hooks(pre_tool_use=lambda ctx, call: AskApproval("Sure?") if call.name == "write_file" else None)
    session = await office.open(hooks=hooks)
    office.model.add([Call("write_file", path="/a", text="one"), Call("edit_file", path="/a", old="one", new="two")])
    run = asyncio.create_task(session.run("Go."))
    async for event in session.watch():
        if event.type == "approval_requested":
            await session.approve(event.approval_id, allow=True)
            break
    await run

    assert await contents(session.files) == {"/a": b"two"}


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (Call("read_file", path="/nothing"), "There is no file"),
        (Call("read_file", path="/history"), "is a folder"),
        (Call("read_file", path="/results/0000001-x.txt"), "There is no file"),
        (Call("read_file", path="/blob.bin"), "/blob.bin (application/octet-stream, 1,024 bytes) cannot be shown"),
        (Call("write_file", path="/history/a", text=""), "read-only"),
        (Call("write_file", path="/a", text="", append=True), "append"),
        (Call("search_files", text="x", path="/../etc"), "`..`"),
    ],
)
async def test_a_mistake_is_an_error_that_says_what_is_wrong(office, call, words):
    session = await office.open()
    await session.files.write("/blob.bin", bytes(range(256)) * 4)

    [result] = await office.results(session, call)

    assert result.is_error
    assert words in result.text


async def test_history_has_what_a_summary_replaced_and_not_what_a_rewind_left(office):
    session = await office.open(compaction={"keep_recent_tokens": 0})
    await session.run("The door's code is 4711. " + "More words. " * 500)
    await session.run("Thanks.")
    point = (await session.get_state()).seq
    await session.run("The door's code is 9999.")
    await session.rewind(point)
    await session.compact()

    result = await told(office, session, "search_files", text="door's code", path="/history")

    assert not any("4711" in message.text for message in office.model.requests[-1].messages[:-1])
    assert "User: The door's code is 4711." in result.text
    assert "9999" not in result.text


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252", "utf-8-sig"])
async def test_text_in_any_encoding_is_read(office, encoding):
    session, text = await office.open(), "Name;Stadt\nJürgen Müller;Köln\nGroße Straße;Düsseldorf\n"
    await session.files.write("/a.csv", text.replace("\n", "\r\n").encode(encoding))

    assert (await told(office, session, "read_file", path="/a.csv")).content[0].text == text


async def test_office_files_and_pdfs_are_searched_and_read_as_text(office):
    pdf = (
        "%PDF-1.4\n1 0 obj<</Type/Catalog/Pages 2 0 R>>endobj 2 0 obj<</Type/Pages/Kids[3 0 R]/Count 1>>endobj\n"
        "3 0 obj<</Type/Page/Parent 2 0 R/MediaBox[0 0 200 200]/Contents 4 0 R"
        "/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>>>endobj\n"
        "4 0 obj<</Length 41>>stream\nBT /F 12 Tf 9 99 Td (Rent was paid.) Tj ET\nendstream endobj\n"
        "trailer<</Root 1 0 R>>"
    )
    session = await office.open()
    for name, data in {
        "a.docx": docx("Rent is due."),
        "b.xlsx": xlsx(Costs={"A1": "Rent", "B1": 1200.5}),
        "c.pdf": pdf,
    }.items():
        await session.files.write(f"/in/{name}", data)

    found = await told(office, session, "search_files", text="rent", path="/in")

    assert re.findall(r"offset \d+: (.*)", found.text) == ["Rent is due.", "Rent,1200.5", "Rent was paid."]
    assert (await told(office, session, "read_file", path="/in/c.pdf")).text == "[Page 1 of 1]\nRent was paid.\n"


async def test_a_picture_is_made_to_fit_and_a_scan_comes_a_few_pages_at_a_time(office):
    office.model = ScriptedModel(then="Done.", images=True)
    session, more = await office.open(), [Image.new("RGB", (60, 80))] * 5
    await session.files.write("/wide.bmp", picture((3_136, 100), "BMP"))
    await session.files.write("/scan.pdf", picture((60, 80), "PDF", save_all=True, append_images=more))

    [wide], scan = await pages(office, session, "/wide.bmp"), await pages(office, session, "/scan.pdf")

    assert Image.open(io.BytesIO(b64decode(wide.content[0].data))).size == (1_568, 50)
    assert [sum(block.type == "image" for block in page.content) for page in scan] == [4, 2]
    assert scan[1].text.startswith("[Page 5 of 6]")


async def test_a_model_that_takes_no_pictures_is_told_so(office):
    office.model = ScriptedModel(then="Done.", images=False)
    session = await office.open()
    await session.files.write("/a.png", picture((3, 2), "PNG"))
    await session.files.write("/scan.pdf", picture((60, 80), "PDF"))

    for result in await office.results(session, Call("read_file", path="/a.png"), Call("read_file", path="/scan.pdf")):
        assert "cannot be shown" in result.text
        assert {block.type for block in result.content} == {"text"}
