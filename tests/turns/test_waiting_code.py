"""Durable tools and scripts that wait, together with memories, guards, redaction and rehearsals."""

import re
from contextlib import asynccontextmanager

import pytest

import turnstream
from tests.support.office import xlsx
from tests.support.waiting import until
from turnstream import Agent, File, Hooks, Input, ToolContext, tool
from turnstream.testing import Call, ScriptedModel

pytestmark = pytest.mark.slow

NO_CARDS = Hooks(before_log=lambda ctx, text: re.sub(r"\d{16}", "[card]", text))


@tool(approval=True)
async def pay(note: str) -> str:
    return f"Paid: {note}"


async def echo(text: str) -> str:
    return text


def caller(call, *tools, **settings):
    def answer(request):
        return call if (last := request.messages[-1]).role == "user" else last.text

    model = ScriptedModel(then=answer)
    return Agent(name="default", model=model, tools=[pay, echo, *tools], code=True, memory="user", **settings)


@pytest.fixture
def waiting(nats_url, namespace):
    @asynccontextmanager
    async def waiting(agent, *files):
        async with turnstream.serve([agent], nats=nats_url, namespace=namespace) as client:
            session = await client.create_session(metadata={"user": "ada"})
            await session.prompt(Input("Go.", files=list(files)))
            await approval(session)
            yield client, session

    return waiting


async def approval(session):
    async def pending():
        state = await session.get_state()
        assert state.status != "idle", (await session.messages())[-1].text
        return state.pending_approvals

    return (await until(pending))[0]


async def approve_and_finish(session):
    await session.approve((await approval(session)).approval_id, True)
    return await anext(event.text async for event in session.watch() if event.type == "input_finished")


async def test_a_script_that_waits_goes_on_after_a_redaction_of_its_code_its_file_and_its_calls(waiting):
    code = """
seen = await echo(text=open('/uploads/a.txt').read())
paid = await pay(note=seen + ' for Jane Roe')
open('/outputs/b.txt', 'w').write(paid)
paid"""
    agent = caller(Call("run_code", code=code))
    async with waiting(agent, File.of("a.txt", "Jane Roe's taxi")) as (_, session):
        await session.redact("Jane Roe")
        await approval(session)
        report = await turnstream.rehearse(
            caller(Call("run_code", code=code.replace("Jane Roe", "[redacted]"))), [session]
        )
        assert (report.same, report.skipped, report.ok) == (1, 0, True)

        assert await approve_and_finish(session) == "Paid: [redacted]'s taxi for [redacted]"
        assert await session.files.read("/outputs/b.txt") == b"Paid: [redacted]'s taxi for [redacted]"


async def test_a_script_whose_arguments_and_files_a_guard_has_changed_is_replayed(waiting):
    code = """
card = '4111' * 4
open('/outputs/b.txt', 'w').write(card)
await pay(note=await echo(text=card) + card)"""
    async with waiting(caller(Call("run_code", code=code), hooks=NO_CARDS)) as (_, session):
        assert await approve_and_finish(session) == "Paid: [card][card]"
        assert await session.files.read("/outputs/b.txt") == b"[card]"


async def test_a_script_reads_a_guarded_workbook_under_its_new_name(waiting):
    code = "await pay(note=open('/uploads/a.xlsx.txt').read())"
    book = File.of("a.xlsx", xlsx(March={"A1": "4111" * 4, "B1": 45}))
    async with waiting(caller(Call("run_code", code=code), hooks=NO_CARDS), book) as (_, session):
        assert "[card],45" in await approve_and_finish(session)


async def test_a_durable_tool_changes_a_memory_once_and_replays_what_it_first_read(waiting):
    @tool(durable=True)
    async def count(ctx: ToolContext) -> str:
        before = "".join([(await ctx.files.read(file.path)).decode() for file in await ctx.files.list("/memory/")])
        await ctx.files.write("/memory/count.md", before + "x")
        return (await ctx.call("pay", note=before + (await ctx.files.read("/memory/count.md")).decode())).text

    async with waiting(caller(Call("count"), count)) as (client, session):
        memory = await client.open_memory("ada")
        assert await memory.files.read("/count.md") == b"x"
        await memory.files.write("/count.md", "changed")
        await memory.files.write("/other.md", "new")

        assert await approve_and_finish(session) == "Paid: x"
        assert await memory.files.read("/count.md") == b"changed"


async def test_a_script_that_waits_after_a_write_to_a_memory_goes_on_after_a_redaction(waiting):
    code = """
open('/memory/a.md', 'w').write(open('/uploads/a.txt').read())
await pay(note='taxi')"""
    async with waiting(caller(Call("run_code", code=code)), File.of("a.txt", "Jane Roe's taxi")) as (client, session):
        memory = await client.open_memory("ada")
        await session.redact("Jane Roe")
        await memory.redact("Jane Roe")

        assert await approve_and_finish(session) == "Paid: taxi"
        assert await memory.files.read("/a.md") == b"[redacted]'s taxi"


async def test_a_replay_does_not_bring_back_an_erased_memory(waiting):
    code = """
from pathlib import Path
Path('/memory/old.md').write_text('euros')
Path('/memory/draft.md').write_text('x')
Path('/memory/draft.md').unlink()
await pay(note='first')
Path('/memory/new.md').write_text('dollars')
await pay(note='second')"""
    async with waiting(caller(Call("run_code", code=code))) as (client, session):
        await (await client.open_memory("ada")).delete()
        await session.approve((await approval(session)).approval_id, True)

        assert await approve_and_finish(session) == "Paid: second"
        assert [file.path for file in await (await client.open_memory("ada")).files.list()] == ["/new.md"]
