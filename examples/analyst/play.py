"""Plays a month's end through the analyst, offline. It needs `turnstream[code,mcp]`.

    python play.py FOLDER

Kill it whenever you like, and run it again with the same folder: it goes on from there.
"""

import asyncio
import json
import socket
import sys

import uvicorn
from analyst import INSTRUCTIONS, agents
from mcp.server.mcpserver import Context, MCPServer

import turnstream
from turnstream import File, Input, Price, events
from turnstream.testing import Call, ScriptedModel

TOKENS = {"ada": "token-of-ada-1815", "bob": "token-of-bob-1926"}
BOOKS = {TOKENS["ada"]: {"rent": 1200, "travel": 300, "wages": 5000}, TOKENS["bob"]: {"stock": 80}}
SHEET = """account,amount,note
rent,1200,
travel,300,Paid with 4111 1111 1111 1111
travel,45,Taxi to the clinic for Jane Roe
wages,5000,
"""
READ = "import csv\nwith open('/uploads/march.csv') as file:\n    rows = list(csv.DictReader(file))\n"
REPORT = """with open('/outputs/report.md', 'w') as report:
    report.write(f"You spent {sum(int(row['amount']) for row in rows)} %s.")"""
RECONCILE = """entry = await ledger__look_up(account=%r)
sum(int(row['amount']) for row in rows if row['account'] == entry['account']) - entry['balance']"""
CAUTION = " Ask before you close a month."


def next_step(request):
    """Stands in for a language model."""
    last, context = request.messages[-1], "\n".join(message.text for message in request.messages)
    if any(offered.name == "final_result" for offered in request.tools):  # The reconciler.
        if last.role == "toolResult":
            return Call("final_result", difference=int(last.text))
        return Call("run_code", code=READ + RECONCILE % last.text.split()[1])
    if last.role == "user":
        if "Remember" in last.text:
            return Call("write_file", path="/memory/MEMORY.md", text="Wants euros.")
        if "Close" in last.text:
            return Call("read_file", path="/skills/monthly-close/SKILL.md")
        return Call("run_code", code=READ + REPORT % ("euros" if "Wants euros." in context else "dollars"))
    match last.tool_name:
        case "read_file":
            return Call("search_tools", query="ledger accounts")
        case "search_tools":
            return Call("ledger__accounts")
        case "ledger__accounts" if CAUTION in request.system:
            return "Shall I close March now?"
        case "ledger__accounts":
            return Call("close_month", month="March", accounts=list(json.loads(last.text)), sheet="/uploads/march.csv")
    return last.text if last.is_error else "Done."


def ledger() -> uvicorn.Server:
    """Stands in for an MCP server that shows each user their own books."""
    server = MCPServer("ledger", log_level="ERROR")

    @server.tool()
    def accounts(ctx: Context) -> dict[str, int]:
        """List the ledger's accounts."""
        return BOOKS[ctx.headers["authorization"].removeprefix("Bearer ")]

    @server.tool()
    def look_up(account: str, ctx: Context) -> dict[str, str | int]:
        """Give an account's balance."""
        return {"account": account, "balance": accounts(ctx)[account]}

    return uvicorn.Server(uvicorn.Config(server.streamable_http_app(), log_config=None))


async def play(client: turnstream.Client, changed: list[turnstream.Agent]) -> None:
    """A session has a key and a message has an id, so nothing happens twice when this runs again."""

    async def chat(user, topic):
        return await client.create_session("analyst", key=f"{user}-{topic}", metadata={"user": user})

    await (await chat("ada", "hello")).run("Remember that I want euros.", request_id="hello")
    print("Ada's preference is remembered.")
    for user in TOKENS:
        session = await chat(user, "march")
        await session.run(Input("What did I spend?", files=[File.of("march.csv", SHEET)]), request_id="spend")
        print(f"The report for {user}: {(await session.files.read('/outputs/report.md')).decode()}")

    session = await chat("ada", "march")
    async for event in session.stream("Close March.", request_id="close"):
        match event:
            case events.WaitStarted(kind="agent"):
                print(f"A sub-agent begins: {event.args['task']}")
            case events.ApprovalRequested():
                print(f"The controller is asked to book {event.args['corrections']}.")
                await session.redact("Jane Roe", actor="privacy", reason="Health data")
                print(f"A name is redacted:\n{(await session.files.read('/uploads/march.csv')).decode()}")
                await session.approve(event.approval_id, True, actor="controller")
                print("The controller approves.")
            case events.InputFinished():
                print(f"The analyst says: {event.text or event.error_message}")
    print((await session.files.read("/outputs/close.md")).decode())

    report = await turnstream.rehearse(changed, [session])
    print(f"A new prompt is rehearsed: {report.same} of {report.answers} answers stay the same.")
    for change in report.changed:
        print(f"Instead of calling {change.before.calls[0].name}, it says: {change.after.text}")


async def main(folder: str) -> None:
    http, listener = ledger(), socket.create_server(("127.0.0.1", 0))
    serving, url = asyncio.create_task(http.serve([listener])), f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
    model = ScriptedModel(then=next_step, price=Price(input=3, output=15))
    async with turnstream.serve(agents(model, url, TOKENS), data=folder) as client:
        await play(client, changed=agents(model, url, TOKENS, INSTRUCTIONS + CAUTION))
    http.should_exit = True
    await serving


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1])) if len(sys.argv) == 2 else sys.exit(__doc__)
