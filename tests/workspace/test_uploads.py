import random
import re
from base64 import b64encode

import msgspec
import pytest

from tests.workspace.conftest import contents, refusal
from turnstream import Block, File, Hooks, Input, ToolContext
from turnstream.protocol.messages import ImageContent
from turnstream.protocol.wire import encode
from turnstream.testing import Call, Hold

LEDGER = "".join(f"{number},Rent,1200.50\n" for number in range(60_000))
CARD = "4111 1111 1111 1111"


def attached(*files):
    return Input("Look.", files=[File.of(name, data) for name, data in files])


def sent(office):
    return "".join(message.text for message in office.model.requests[-1].messages)


async def test_each_file_is_stored_with_its_input_and_only_a_small_one_is_sent(office):
    session, binary = await office.open(), bytes(range(256))

    await session.run(attached(("ledger.csv", LEDGER), ("note.txt", "Pay by Friday."), ("model.bin", binary)))

    assert await contents(session.files) == {
        "/uploads/ledger.csv": LEDGER.encode(),
        "/uploads/note.txt": b"Pay by Friday.",
        "/uploads/model.bin": binary,
    }
    assert f"/uploads/ledger.csv ({len(LEDGER):,} bytes)" in sent(office)
    assert "/uploads/note.txt (14 bytes)" in sent(office)
    assert "Pay by Friday." in sent(office)
    assert len(sent(office)) < 1_000
    assert len(encode(await office.events(session, "input_accepted", "message_end"))) < 5_000
    assert await office.has_blobs(session.id, 3)


async def test_images_are_saved_for_tools_and_the_model_still_sees_them(office):
    session, pictures = await office.open(), [b"\x89PNG\r\n\x1a\n" + bytes(size) for size in (10, 150_000)]
    images = [ImageContent(data=b64encode(data).decode(), mime_type="image/png") for data in pictures]

    await session.run(Input("Look.", images=images))

    assert await contents(session.files) == {"/uploads/image.png": pictures[0], "/uploads/image-2.png": pictures[1]}
    assert [block for block in office.model.requests[-1].messages[-1].content if block.type == "image"] == images
    assert "/uploads/image-2.png (150,008 bytes)" in sent(office)


@pytest.mark.slow
async def test_twenty_megabytes_go_through_as_an_attachment(office):
    session, data = await office.open(), random.Random(1).randbytes(21 * 2**20)

    await session.run(attached(("book.xlsx", data)))

    assert await session.files.read("/uploads/book.xlsx") == data
    assert (await session.files.list())[0].mime_type.endswith("spreadsheetml.sheet")


async def test_any_name_gets_a_path_of_its_own_and_a_repeat_adds_nothing(office):
    session = await office.open()
    names = ["a.txt", "a.txt", "C:\\docs\\a.txt", "../..", "b\n.txt", "語" * 200 + ".txt"]
    files = [{"name": name, "mimeType": "x", "data": b64encode(b"hi").decode(), "path": "/x"} for name in names]

    for _ in range(2):
        await office.client.request(
            "prompt", {"message": "", "files": files, "requestId": "r", "wait": True}, session.id
        )

    expected = ["a-2.txt", "a-3.txt", "a.txt", "b_.txt", "file", "語" * 66 + ".txt"]
    assert [file.path for file in await session.files.list()] == [f"/uploads/{name}" for name in expected]


async def test_a_rewind_to_just_before_an_input_takes_its_files_back(office):
    session = await office.open()
    await session.run(attached(("a.csv", LEDGER), ("b.csv", "1")))
    [accepted] = await office.events(session, "input_accepted")

    await session.rewind(accepted["seq"] - 1)

    assert await contents(session.files) == {}


async def test_a_refused_or_cleared_input_leaves_no_file(office):
    session = await office.open()
    office.model.add([hold := Hold(), "Done."])
    await session.prompt("Go.")
    await hold.reached()

    assert await refusal(session.prompt(attached(("a.csv", LEDGER)))) == "busy"
    assert await office.has_blobs(session.id, 0)
    await session.follow_up(attached(("b.csv", "1")))
    assert list(await contents(session.files)) == ["/uploads/b.csv"]
    await session.clear_queue()
    assert await contents(session.files) == {}
    hold.release()


async def test_hooks_see_each_part_of_an_upload_that_the_model_reads(office):
    def mask(ctx, message):
        files = [File.of(file.name, file.text.replace(CARD, "[card]")) for file in message.files or ()]
        if ctx.source == "file":
            return Block("No.") if "forbidden" in message.text else message.text.replace(CARD, "[card]")
        return msgspec.structs.replace(message, files=files)

    session = await office.open(hooks=Hooks(user_prompt_submit=mask))
    await session.run(attached(("big.csv", f"paid,{CARD}\n{LEDGER}forbidden"), ("small.csv", CARD), ("fine.csv", "1")))

    page, found, blocked = await office.results(
        session,
        Call("read_file", path="/uploads/big.csv"),
        Call("search_files", text="paid", path="/uploads"),
        Call("read_file", path="/uploads/big.csv", offset=len(LEDGER)),
    )

    assert list(await contents(session.files)) == ["/uploads/big.csv", "/uploads/fine.csv"]
    assert re.match(r"paid,\[card\]\n.*offset=\d+\]$", page.text, re.DOTALL)
    assert found.text.endswith("paid,[card]")
    assert (blocked.is_error, blocked.text) == (True, "This part of the user's files was withheld by a hook.")
    assert CARD not in sent(office)


async def test_an_upload_passes_the_hook_when_a_tool_returns_it_or_has_copied_it(office):
    async def copy(ctx: ToolContext) -> str:
        await ctx.files.write("/copy", data := await ctx.files.read("/uploads/a"))
        return data.decode()

    async def look(ctx: ToolContext) -> str:
        async with ctx.files.checkout() as root:
            raise ValueError((root / "copy").read_text())

    async def plain() -> str:
        return CARD

    hooks = Hooks(user_prompt_submit=lambda ctx, message: message.text.replace(CARD, "[card]"))
    session = await office.open(copy, look, plain, hooks=hooks)
    await session.files.write("/uploads/a", CARD)

    results = await office.results(session, Call("copy"))
    results += await office.results(
        session, Call("look"), Call("read_file", path="/copy"), Call("search_files", text="1111", path="/copy")
    )

    assert all("[card]" in result.text for result in results) and CARD not in sent(office)
    assert (await office.results(session, Call("plain")))[0].text == CARD


async def test_the_files_of_a_blocked_input_are_deleted(office):
    session = await office.open(hooks=Hooks(user_prompt_submit=lambda ctx, message: Block("No.")))

    await office.client.request(
        "prompt", {"message": "", "files": [msgspec.to_builtins(File.of("a.csv", LEDGER))], "wait": True}, session.id
    )

    assert [event["type"] for event in await office.events(session, "file_written", "file_deleted")] == [
        "file_written",
        "file_deleted",
    ]


async def test_with_no_workspace_two_events_hold_a_large_file_and_not_four(office):
    session = await office.open(workspace=False)

    await session.run(attached(("ledger.csv", LEDGER)))

    holders = []
    async for event in session.watch():
        holders += [event.type] if len(encode(event)) > len(LEDGER) else []
        if event.type == "agent_settled":
            break
    assert holders == ["input_accepted", "message_end"]
    assert "0,Rent,1200.50" in sent(office)
