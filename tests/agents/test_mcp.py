import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import turnstream
from tests.support.nats import free_port
from tests.support.waiting import until
from turnstream.agents import Agent, McpServer, host, tool
from turnstream.agents.mcp import client
from turnstream.protocol.errors import ConfigError
from turnstream.testing import RecordingContext

FIXTURE = str(Path(__file__).with_name("mcp_fixture.py"))
BY_HAND = str(Path(__file__).with_name("mcp_by_hand.py"))


class HttpServer:
    def __init__(self):
        self.port, self.process = free_port(), None

    async def start(self):
        self.stop()
        self.process = subprocess.Popen([sys.executable, FIXTURE, str(self.port)])
        await until(self._listens, what="the MCP server", timeout_s=60)

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


@pytest.fixture
def http():
    server = HttpServer()
    yield server
    server.stop()


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def offers(hosted, name):
    return name in await hosted.tools()


# One story a transport, because each start of a server costs a second or two.
@pytest.mark.parametrize("transport", ["stdio", "http"])
@pytest.mark.slow
async def test_a_servers_tools_work_and_outlive_its_death(nc, subjects, http, transport, monkeypatch, tmp_path):
    monkeypatch.setenv("FIXTURE_TOKEN", "open-sesame")
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    if transport == "http":
        await http.start()
        reach = {"url": f"http://127.0.0.1:{http.port}/mcp", "token_env": "FIXTURE_TOKEN"}
    else:
        reach = {"command": sys.executable, "args": [FIXTURE], "pass_env": ["FIXTURE_TOKEN"]}
    agent = Agent(name="a", capabilities=[McpServer(name="fx", approval=["fail"], **reach)])
    ctx = RecordingContext()

    async def waiting_call(marker):
        ctx.updates.clear()
        call = asyncio.create_task(ctx.run(tools["fx__wait"], marker=str(marker)))
        await until(lambda: ctx.updates, what="the call to start")
        return call

    async with host(agent, nc, subjects) as hosted:
        tools = await until(hosted.tools, timeout_s=60)
        draw = next(name for name in tools if name.startswith("fx__chart_draw_"))
        assert list(tools) == ["fx__about", "fx__add", draw, "fx__fail", "fx__grow", "fx__wait"]
        assert [name for name, tool in tools.items() if not tool.spec.at_most_once] == ["fx__add", draw]
        assert [name for name, tool in tools.items() if tool.spec.approval] == ["fx__fail"]

        assert (await ctx.run(tools["fx__add"], a=2, b=3)).text == "5"
        await until(lambda: [update.text for update in ctx.updates] == ["adding"])
        assert "- a: " in await tools["fx__add"].check({"a": "two", "b": 3})
        [image] = (await ctx.run(tools[draw])).content
        assert (image.mime_type, len(image.data) > 2_000_000) == ("image/png", True)
        failure = await ctx.run(tools["fx__fail"])
        assert (failure.is_error, "no such file" in failure.text) == (True, True)
        about = (await ctx.run(tools["fx__about"])).details
        if transport == "stdio":
            assert {"FIXTURE_TOKEN", "OPENAI_API_KEY"} & set(about["variables"]) == {"FIXTURE_TOKEN"}

        (await waiting_call(tmp_path / "cancelled")).cancel()
        await until((tmp_path / "cancelled").exists, what="the cancellation to reach the server")

        interrupted = await waiting_call(tmp_path / "killed")
        os.kill(about["pid"], signal.SIGKILL)
        assert "outcome is unknown" in (await interrupted).text
        assert await hosted.tools() == tools

        if transport == "http":
            await http.start()
        pid = (await ctx.run(tools["fx__about"])).details["pid"]
        assert pid != about["pid"]

        await ctx.run(tools["fx__grow"])
        await until(lambda: offers(hosted, "fx__grown"), timeout_s=client.REFRESH_S / 3)

        if transport == "stdio":
            os.kill(pid, signal.SIGKILL)
            await until(lambda: has_ended(pid))
            pid = (await ctx.run(tools["fx__about"])).details["pid"]
        else:
            http.stop()
            monkeypatch.setattr(client, "WAIT_S", 0.2)
            assert "The tool did not run" in (await ctx.run(tools["fx__about"])).text
    assert has_ended(pid)


async def test_a_server_that_never_starts_is_logged_and_costs_only_its_own_tools(nc, subjects, caplog, tmp_path):
    def own(): ...

    agent = Agent(name="a", tools=[own], capabilities=[McpServer(name="fx", command=str(tmp_path / "missing"))])
    async with host(agent, nc, subjects) as hosted:
        assert list(await hosted.tools()) == ["own"]
        assert "is unavailable" in hosted.tools_left_out()["fx__*"]
    assert "The MCP server fx is unavailable" in caplog.text


async def test_a_missing_token_is_reported_at_start(nc, subjects, http):
    server = McpServer(name="fx", url=f"http://127.0.0.1:{http.port}/mcp", token_env="UNSET_FIXTURE_TOKEN")
    with pytest.raises(ConfigError, match="needs the environment variable UNSET_FIXTURE_TOKEN"):
        async with host(Agent(name="a", capabilities=[server]), nc, subjects):
            pass


def by_hand(**pages):
    return McpServer(name="fx", command=sys.executable, args=[BY_HAND, json.dumps(pages)])


def listed(name, **fields):
    return {"name": name, "inputSchema": {"type": "object"}} | fields


async def test_a_faulty_tool_costs_only_itself_and_is_reported(nc, subjects):
    tools = [
        listed("good"),
        listed("untyped", inputSchema={"anyOf": [{"required": ["a"]}]}),
        listed("odd_output", outputSchema={"type": "array"}),
        listed("taken"),
        listed("array", inputSchema={"type": "array"}),
        listed("bad_type", inputSchema={"type": "object", "properties": {"a": {"type": "text"}}}),
        listed("numbered", description=5),
        {"name": "bare"},
        None,
    ]
    agent = Agent(name="a", tools=[tool(lambda: 1, name="fx__taken")], capabilities=[by_hand(first={"tools": tools})])
    async with host(agent, nc, subjects) as hosted:
        assert list(await hosted.tools()) == ["fx__taken", "fx__good", "fx__odd_output", "fx__untyped"]
        reasons = hosted.tools_left_out()
    causes = {
        "fx__array": "inputSchema.type",
        "fx__bad_type": "properties.a.type",
        "fx__bare": "inputSchema",
        "fx__numbered": "description",
        "fx__taken": "same name",
        "fx__unnamed": "entry",
    }
    assert reasons.keys() == causes.keys()
    assert all(cause in reasons[name] for name, cause in causes.items())


async def test_the_list_of_agents_says_what_a_worker_leaves_out(nats_url, namespace):
    agent = Agent(name="a", capabilities=[by_hand(first={"tools": [listed("good"), {"name": "bare"}]})])
    async with turnstream.serve([agent], nats=nats_url, namespace=namespace, only=["api", "turns"]) as client:

        async def left_out():
            return (await client.agents())[0].tools_left_out

        assert list(await until(left_out)) == ["fx__bare"]


async def test_a_changed_list_is_offered_straight_after_the_call_that_changed_it(nc, subjects):
    change = listed("change")
    async with host(Agent(name="a", capabilities=[by_hand(first={"tools": [change]})]), nc, subjects) as hosted:

        async def offered_after(pages):
            await RecordingContext().run((await hosted.tools())["fx__change"], **pages)
            return list(await hosted.tools())

        first = {"tools": [change], "nextCursor": ""}
        assert await offered_after({"first": first, "": {"tools": [listed("new")]}}) == ["fx__change", "fx__new"]
        assert await offered_after({"first": first, "": first}) == ["fx__change"]
        assert await offered_after({"first": first | {"tools": [listed("last")]}}) == ["fx__last"]
