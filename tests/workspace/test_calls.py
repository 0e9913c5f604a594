"""A call's changes to files exist exactly if its result does."""

import asyncio
import os

from tests.support.waiting import until
from tests.workspace.conftest import contents
from turnstream import Defer, RemoteTool, SyncToolContext, ToolContext, tool
from turnstream.testing import Call, RecordingContext


async def save(ctx: ToolContext, path: str, text: str, fail: bool = False) -> str:
    await ctx.files.write(path, text)
    if fail:
        raise ValueError("It went wrong.")
    return (await ctx.files.read(path)).decode()


async def test_changes_are_logged_with_the_result_and_only_if_the_call_succeeds(office):
    session = await office.open(save)
    await office.results(session, Call("save", path="/a", text="kept"), Call("save", path="/b", text="no", fail=True))

    assert await contents(session.files) == {"/a": b"kept"}
    [written] = await office.events(session, "file_written")
    ends = {event["toolCallId"]: event["seq"] for event in await office.events(session, "tool_execution_end")}
    assert ends[written["toolCallId"]] == written["seq"] + 1
    await until(lambda: office.has_blobs(session.id, 1))


async def test_of_parallel_calls_that_change_one_file_one_is_told_to_try_again(office):
    both_have_read = asyncio.Barrier(2)

    async def count(ctx: ToolContext, name: str) -> str:
        number = int(await ctx.files.read("/count"))
        await ctx.files.write("/count", str(number + 1))
        await ctx.files.write(name, "")
        await both_have_read.wait()
        return "Counted."

    session = await office.open(count)
    await session.files.write("/count", "0")
    results = await office.results(session, Call("count", name="a"), Call("count", name="b"))

    [lost] = [result for result in results if result.is_error]
    assert "/count has changed" in lost.text
    assert sorted((await contents(session.files)).values()) == [b"", b"1"]


async def test_a_nested_call_sees_its_callers_changes_and_has_the_last_word_on_its_own(office):
    async def shout(ctx: ToolContext) -> None:
        await ctx.files.write("/a", (await ctx.files.read("/a")).upper())
        await ctx.files.delete("/scratch")

    async def outer(ctx: ToolContext) -> str:
        for path in ("/a", "/b", "/scratch"):
            await ctx.files.write(path, "quiet")
        await ctx.call("shout")
        await ctx.call("save", path="/b", text="no", fail=True)
        return (await ctx.files.read("/a")).decode()

    session = await office.open(outer, shout, save)
    [result] = await office.results(session, Call("outer"))

    assert result.text == "QUIET"
    assert await contents(session.files) == {"/a": b"QUIET", "/b": b"quiet"}


async def test_the_changes_of_a_call_that_waits_come_with_its_result(office):
    async def job(ctx: ToolContext, path: str) -> Defer:
        await ctx.files.write(path, path)
        return Defer()

    async def both_wait():
        return len(waits := await office.events(session, "wait_started")) == 2 and waits

    session = await office.open(job)
    office.model.add([Call("job", path="/good"), Call("job", path="/bad")])
    await session.prompt("Go.")
    waits = await until(both_wait)
    assert await session.files.list() == []
    for wait in waits:
        await session.resolve(wait["waitId"], "Over.", is_error=wait["args"]["path"] == "/bad")

    assert await contents(session.files) == {"/good": b"/good"}


async def test_a_sync_tool_works_in_a_real_folder_and_no_link_leads_out(office, tmp_path):
    (outside := tmp_path / "private").write_text("not yours")

    def analyse(ctx: SyncToolContext) -> None:
        with ctx.files.checkout() as folder:
            (folder / "outputs/report.txt").write_text((folder / "uploads/a b.csv").read_text().upper())
            (folder / "old").unlink()
            (folder / "link").symlink_to(outside)
            (folder / "folder").symlink_to(tmp_path)
            (folder / "hard").hardlink_to(outside)
            os.mkfifo(folder / "pipe")

    session = await office.open(analyse)
    await session.files.write("/uploads/a b.csv", "a,b")
    await session.files.write("/old", "old")
    [result] = await office.results(session, Call("analyse"))

    assert not result.is_error, result.text
    assert await contents(session.files) == {"/outputs/report.txt": b"A,B", "/uploads/a b.csv": b"a,b"}
    assert len(await office.events(session, "file_written")) == 3


async def test_a_checkout_that_raises_takes_nothing_back_and_leaves_nothing_on_the_disk():
    files = RecordingContext(files={"/a": "a"}).files
    try:
        async with files.checkout() as folder:
            (folder / "a").write_text("half")
            raise KeyError
    except KeyError:
        assert not folder.exists()
    assert await contents(files) == {"/a": b"a"}


async def test_a_remote_tool_reaches_the_files_by_the_commands(office):
    session = await office.open(RemoteTool(name="save", description="Saves.", schema={"type": "object"}))
    async with office.client.serve_tools([tool(save)]):
        [result] = await office.results(session, Call("save", path="/a", text="far"))

    assert (result.text, await contents(session.files)) == ("far", {"/a": b"far"})


async def test_a_tool_of_an_agent_with_no_workspace_is_told_how_to_get_one(office):
    [result] = await office.results(await office.open(save, workspace=False), Call("save", path="/a", text="a"))
    assert result.is_error and "workspace = true" in result.text


async def test_a_recording_context_has_files_and_undoes_those_of_a_failed_call():
    ctx = RecordingContext(files={"/a": "a"})
    await ctx.run(save, path="/b", text="b")
    await ctx.run(save, path="/a", text="no", fail=True)
    assert await contents(ctx.files) == {"/a": b"a", "/b": b"b"}
