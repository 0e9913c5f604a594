"""The model's scripts, in the real sandbox."""

import base64
import json
import os
import signal
import sys
from pathlib import Path

import pytest
from pydantic import BaseModel

from tests.support.stack import replica
from tests.support.waiting import until
from turnstream import Agent, Block, Hooks, McpServer, ToolContext, ToolReply, Workers, tool
from turnstream.testing import Call, ScriptedModel
from turnstream.turns.code import tool as code_tool


class Account(BaseModel):
    id: int
    tags: list[str]


async def account(id: int, deep: bool = False) -> Account:
    if id < 0:
        raise ValueError("No such account.")
    return Account(id=id, tags=["a"])


def coder(*tools, **settings):
    def answer(request):
        last = request.messages[-1]
        return Call("run_code", code=last.text) if last.role == "user" else "Done."

    return Agent(name="default", model=ScriptedModel(then=answer), code=True, tools=[account, *tools], **settings)


async def run(desk, code, files=None):
    session = await desk.session()
    for path, data in (files or {}).items():
        await session.write_file(path=path, data=base64.b64encode(data).decode())
    await session.run(code)
    return (await session.texts())[2]


async def test_the_result_is_what_was_printed_and_the_last_expression(desk):
    await desk.serve(agent := coder())

    assert await run(desk, "print('a')\n{'sum': 1 + 2}") == 'a\n{"sum":3}'
    [described] = [spec.description for spec in agent.model.requests[0].tools if spec.name == "run_code"]
    assert "async def account(*, id: int, deep: bool = ...) -> {'id': int, 'tags': list[str]}" in described
    modules = described.partition("sleep), ")[2].partition(". It lacks")[0].replace(" and", ",")
    assert await run(desk, f"import {modules}\n1") == "1"


async def test_values_arrive_as_the_tools_gave_them(desk):
    values = ["123", 123, None, True, '{"a": 1}', {"a": [1.5]}, ""]

    @tool(name="get-value", on_demand=True)
    async def value(at: int):
        return values[at]

    @tool(name="sum")
    async def total():
        return 9

    await desk.serve(coder(value, total))

    code = "import asyncio\nf = get_value\nawait asyncio.gather(*[f(at=at) for at in range(7)], sum_())"
    assert json.loads(await run(desk, code)) == [*values, 9]


@pytest.mark.slow
async def test_structured_content_arrives_as_data_unless_a_hook_has_changed_the_text(desk):
    def mask(ctx, call, reply):
        hide = call.name == "fx__about" and ctx.metadata
        return ToolReply(content="Hidden.", details=reply.details) if hide else None

    server = McpServer(
        name="fx", command=sys.executable, args=[str(Path(__file__).parents[1] / "agents/mcp_fixture.py")]
    )
    await desk.serve(coder(capabilities=[server], hooks=Hooks(post_tool_use=mask)))
    masked = await desk.session(metadata={"hide": True})
    await masked.run("await fx__about()")

    assert await run(desk, "sorted(await fx__about())") == '["pid","variables"]'
    assert (await masked.texts())[2] == "Hidden."


async def test_a_script_that_waits_for_sub_agents_gives_up_its_worker_and_its_interpreter(desk, nats_url, monkeypatch):
    monkeypatch.setattr(code_tool, "MAX_INTERPRETERS", 1)
    helper = coder().model_copy(update={"name": "helper"})
    async with replica(nats_url, desk.namespace, coder(subagents=["helper"]), helper, workers=Workers(max_runs=1)):
        assert await run(desk, "[await helper(task='1 + 2') for _ in range(2)]") == '["Done.","Done."]'


async def test_a_script_gets_only_what_the_hooks_leave(desk):
    def mask(ctx, call, reply):
        return ToolReply(content=reply.text.replace('"a"', '"*"')) if call.name == "account" else None

    await desk.serve(coder(hooks=Hooks(post_tool_use=mask)))

    assert await run(desk, "(await account(id=1))['tags']") == '["*"]'


@pytest.mark.parametrize(
    ("code", "parts"),
    [
        ("print('x')\nawait account(id=1)\nawait account(id=-1)", ["x\n", "line 3", "No such account.", '{"id":1}']),
        ("try:\n  await account(id=-1)\nexcept RuntimeError as e:\n  print('caught', e)", ["caught No such account."]),
        ("x = 1\ny = (", ["line 2", "SyntaxError"]),
        ("await account(1)", ["keyword arguments only"]),
        ("await account(id='x')", ["Invalid arguments for account"]),
        ("await run_code(code='1')", ["NameError"]),
        ("import os\nos.getenv('PATH')", ["not supported"]),
        ("import socket", ["No module named"]),
        ("open('/etc/passwd').read()", ["FileNotFoundError"]),
        ("open('/../etc/passwd').read()", ["Error"]),
        ("open('/skills/a', 'a').write('x')", ["PermissionError"]),
        ("while True: pass", ["TimeoutError"]),
        ("'a' * 10**10", ["MemoryError"]),
        ("def f(): f()\nf()", ["RecursionError"]),
        ("a = [1]\nfor _ in range(50): a = [a, a]\na", ["Pass less"]),
        ("await account(id='a' * 10**7)", ["Pass less"]),
        ("print('a' * 2_000_000)", ["more characters were printed"]),
        ("import time\ntime.sleep(3600)", ["may sleep for 60 s"]),
    ],
)
async def test_a_scripts_trouble_is_its_calls_result(desk, monkeypatch, code, parts):
    monkeypatch.setattr(code_tool, "COMPUTE_S", 0.5)
    await desk.serve(coder(workspace=True))

    text = await run(desk, code)
    assert [part for part in parts if part not in text] == [], text[-500:]
    assert await run(desk, "1 + 2") == "3"


def interpreters():
    children = " ".join(path.read_text() for path in Path("/proc/self/task").glob("*/children")).split()
    return [int(pid) for pid in children if Path(f"/proc/{pid}/comm").read_text().startswith("monty")]


@pytest.mark.skipif(not Path("/proc/thread-self/children").exists(), reason="It finds the interpreter in /proc.")
async def test_an_endless_loop_stalls_no_other_run_and_a_crash_or_an_abort_ends_it(desk):
    await desk.serve(coder())
    sessions = [await desk.session(), await desk.session()]
    for session in sessions:
        await session.prompt(message="await account(id=1)\nwhile True: pass")
        await session.logged("tool_execution_end")
    assert await run(desk, "1 + 2") == "3"

    before = set(interpreters())
    await sessions[0].abort()
    await until(lambda: before - set(interpreters()), what="the aborted script's process to end")
    for pid in interpreters():
        os.kill(pid, signal.SIGKILL)
    await sessions[1].logged("agent_settled")
    assert "The interpreter stopped" in (await sessions[1].texts())[2]
    assert await run(desk, "1 + 2") == "3"


REPORT = """
import asyncio, csv, datetime, random
with open('/uploads/rows.csv', newline='') as file:
    rows = list(csv.DictReader(file))
order = []
async def look(row):
    order.append((await account(id=int(row['id'])))['id'])
await asyncio.gather(*[look(row) for row in rows])
with open('/outputs/report.txt', 'w') as report:
    for row in rows:
        report.write(row['name'] + '\\n')
    report.write(await close(note=f'{order} {random.random()} {datetime.datetime.now()}'))
"""


async def test_a_script_goes_on_by_itself_after_an_approval_and_two_deploys(desk):
    closed = []

    @tool(approval=True)
    async def close(note: str):
        closed.append(note)
        return "Closed."

    async with desk.replica(coder(close, workspace=True)):
        session = await desk.session()
        rows = "id,name\r\n1,Zoë\r\n2,Al\r\n".encode("utf-8-sig")
        await session.write_file(path="/uploads/rows.csv", data=base64.b64encode(rows).decode())
        await session.prompt(message=REPORT)
        asked = await session.logged("approval_requested")
    async with desk.replica(coder(close, workspace=True)):
        await session.delete_file(path="/uploads/rows.csv")
    await desk.serve(agent := coder(close, workspace=True))
    await session.approve(approvalId=asked["approvalId"], allow=True)
    await session.logged("agent_settled")

    assert closed == [asked["args"]["note"]]
    assert (
        base64.b64decode((await session.read_file(path="/outputs/report.txt"))["data"]) == "Zoë\nAl\nClosed.".encode()
    )
    assert (len(await session.events("tool_execution_start")), len(agent.model.requests)) == (4, 1)


async def test_a_script_and_the_tools_that_it_calls_see_each_others_files(desk):
    async def shout(ctx: ToolContext):
        await ctx.files.write("/a/b.txt", (await ctx.files.read("/a/b.txt")).upper())

    await desk.serve(coder(shout, workspace=True))
    code = """
import os
from pathlib import Path
Path('/a').mkdir()
file = open('/a/b.txt', 'w')
file.write('one ')
await shout()
file.write('two')
Path('/a/b.txt').rename('/a/c/d.txt')
open('/x', 'a').write('new')
[Path('/a/c/d.txt').read_text(), [str(p) for p in Path('/').rglob('*.txt')], os.listdir('/a'),
 Path('/a/b.txt').exists(), Path('/x').stat().st_size, open('/old.csv').read()]
"""
    found = await run(desk, code, {"/old.csv": "né\r\n".encode("utf-16")})
    assert found == '["ONE two",["/a/c/d.txt"],["c"],false,3,"né\\n"]'


async def test_a_scripts_result_says_which_files_had_their_encoding_guessed(desk):
    await desk.serve(coder(workspace=True))
    files = {f"/{number}.csv": "Jörg Müller;12,50 €".encode("cp1252") for number in range(4)}

    *notes, more, total = (await run(desk, "sum(len(open(f'/{n}.csv').read()) for n in range(4))", files)).split("\n")

    assert [note[:8] for note in notes if "was guessed" in note] == ["[/0.csv:", "[/1.csv:", "[/2.csv:"]
    assert (more, total) == ("[The encodings of 1 more files were guessed too.]", "76")


async def test_a_script_reads_what_an_earlier_call_of_the_same_answer_wrote(desk):
    answer = [Call("write_file", path="/a.txt", text="Hello"), Call("run_code", code="open('/a.txt').read()")]
    session = await desk.start(answer, code=True, workspace=True)
    await session.run()

    assert (await session.texts())[3] == "Hello"


async def test_a_call_that_is_not_awaited_is_still_made_and_files_need_a_workspace(desk):
    made = []

    async def note(n: int):
        made.append(n)

    await desk.serve(coder(note))

    assert await run(desk, "note(n=1)\nlater = note(n=2)\nawait note(n=3)\nawait later\nnote(n=4)\n5") == "5"
    assert made == [1, 2, 3, 4]
    assert "no workspace" in await run(desk, "open('/a')")


@pytest.mark.slow
async def test_a_script_calls_a_tool_for_each_of_thousands_of_rows(desk):
    await desk.serve(coder())
    code = "import asyncio\nlen(await asyncio.gather(*[account(id=n) for n in range(3_000)]))"

    assert await run(desk, code) == "3000"


async def test_what_a_script_says_of_a_users_files_passes_the_hook(desk):
    def screen(ctx, message):
        if ctx.source != "file":
            return None
        return Block("No.") if "forbidden" in message.text else message.text.replace("4242", "[card]")

    await desk.serve(coder(workspace=True, hooks=Hooks(user_prompt_submit=screen)))
    files = {"/uploads/card": b"4242", "/uploads/bad": b"forbidden", "/uploads/in/4242": b"", "/own": b"4242"}

    assert await run(desk, "open('/uploads/card').read()", files) == "[card]"
    assert await run(desk, "import os\nos.listdir('/uploads/in')", files) == '["[card]"]'
    assert "withheld by a hook" in await run(desk, "raise ValueError(open('/uploads/bad').read())", files)
    assert await run(desk, "open('/own').read()", files) == "[card]"
