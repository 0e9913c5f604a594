"""Each way to copy a session or take it back keeps its files and its memory in order."""

import asyncio

import pytest

from tests.cli.support import Cli
from tests.support.waiting import until
from tests.workspace.conftest import contents
from turnstream import Defer, File, Hooks, Input, ToolContext
from turnstream.testing import Call


async def job(ctx: ToolContext) -> Defer:
    await ctx.files.write("/outputs/late.txt", "Late.")
    await ctx.files.write("/memory/jobs", "One.")
    return Defer()


async def is_idle(session):
    return (await session.get_state()).status == "idle"


@pytest.mark.slow
@pytest.mark.parametrize("way", ["import", "restore"])
async def test_a_fork_that_was_rewound_and_waits_goes_on_in_its_copy(office, tmp_path, way):
    def operate(*arguments):
        with Cli(tmp_path, "--nats", office.url, "--namespace", office.namespace) as cli:
            return cli(*arguments).out.strip()

    await office.open(job, memory="user", hooks=Hooks(before_log=lambda ctx, text: text.replace("4711", "****")))
    original = await office.client.create_session(metadata={"user": "anna"})
    await original.run(Input("Look.", files=[File.of("März.csv", "4711\n" * 300_000)]))
    await original.files.write("/empty", "")
    await office.results(original, Call("write_file", path="/memory/MEMORY.md", text="Wants euros."))
    point, then = (await original.get_state()).seq, await contents(original.files)
    await office.results(
        original, Call("delete_file", path="/uploads/März.csv"), Call("write_file", path="/b", text="B")
    )
    session = await original.fork()
    await original.delete()
    await session.rewind(point)
    office.model.add(Call("job"))
    await session.prompt("Go.")
    [wait] = await until(lambda: office.events(session, "wait_started"))

    saved = str(tmp_path / "saved")
    if way == "import":
        await asyncio.to_thread(operate, "export", session.id, "-o", saved)
        session = await office.client.open_session(await asyncio.to_thread(operate, "import", saved))
    else:
        await asyncio.to_thread(operate, "backup", saved)
        await (await office.client.open_memory("anna")).delete()
        await session.delete()
        await asyncio.to_thread(operate, "restore", "--replace", saved)
    await session.resolve(wait["waitId"], "Over.")
    await until(lambda: session.files.list("/outputs/"))
    await until(lambda: is_idle(session))

    assert await contents(session.files) == then | {"/outputs/late.txt": b"Late."}
    fork = await session.fork(point)
    assert await contents(fork.files) == then
    [read] = await office.results(fork, Call("read_file", path="/memory/jobs"))
    assert read.text == "One." and "Wants euros." in str(office.model.requests[-1].messages)
    await asyncio.to_thread(operate, "verify", fork.id)
