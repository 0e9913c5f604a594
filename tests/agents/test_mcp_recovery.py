"""One request's failure at an MCP server is that request's alone."""

import asyncio
import json
import sys
from contextlib import asynccontextmanager

import mcp
import pytest
from aiohttp import web

from tests.agents.test_mcp import BY_HAND, FIXTURE, listed, offers
from tests.support.nats import free_port
from tests.support.waiting import until
from turnstream.agents import Agent, McpServer, host
from turnstream.agents.mcp import client
from turnstream.agents.mcp.endpoint import Endpoint
from turnstream.testing import RecordingContext


class Flaky:
    """An HTTP server. Each of `faults` spoils one `tools/list`, and the tool `slow` runs until `finish` is set."""

    def __init__(self):
        self.faults, self.sessions = [], 0
        self.started, self.finish = asyncio.Event(), asyncio.Event()
        self.session, self.status_of_unknown_session = None, 404

    async def handle(self, request):
        message = await request.json()
        method, result = message["method"], {"content": [{"type": "text", "text": "done"}]}
        if "id" not in message:
            return web.Response(status=202)
        if method == "initialize":
            self.sessions += 1
            self.session = f"session-{self.sessions}"
            about = {"name": "flaky", "version": "1"}
            result = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": about}
        elif not self.session or request.headers.get("Mcp-Session-Id") != self.session:
            return web.Response(status=self.status_of_unknown_session)
        elif method == "tools/list" and self.faults:
            if (fault := self.faults.pop()) == "reset":
                request.transport.abort()
            return web.Response(status=500 if fault == "reset" else fault)
        elif method == "tools/list":
            result = {"tools": [listed("slow"), listed("quick")]}
        elif message["params"]["name"] == "slow":
            self.started.set()
            await self.finish.wait()
        reply = {"jsonrpc": "2.0", "id": message["id"], "result": result}
        return web.json_response(reply, headers={"Mcp-Session-Id": self.session})


@pytest.fixture
async def flaky(nc, subjects):
    server, app, port = Flaky(), web.Application(), free_port()
    app.router.add_post("/mcp", server.handle)
    await (runner := web.AppRunner(app, shutdown_timeout=0.1)).setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    agent = Agent(name="a", capabilities=[McpServer(name="fx", url=f"http://127.0.0.1:{port}/mcp")])
    async with host(agent, nc, subjects) as hosted:
        server.tools = await until(hosted.tools)
        yield server
    await runner.cleanup()


@pytest.mark.parametrize("faults", [[429], ["reset"], [503] * 10])
async def test_failed_requests_do_not_end_another_sessions_call(flaky, faults):
    slow = asyncio.create_task(RecordingContext().run(flaky.tools["fx__slow"]))
    await flaky.started.wait()
    flaky.faults += faults

    assert (await RecordingContext().run(flaky.tools["fx__quick"])).text == "done"
    flaky.finish.set()
    assert ((await slow).text, flaky.sessions) == ("done", 1)


@pytest.mark.parametrize("status", [404, 400])
async def test_a_server_that_has_forgotten_the_session_gets_a_new_one(flaky, status):
    flaky.session, flaky.status_of_unknown_session = None, status

    assert (await RecordingContext().run(flaky.tools["fx__quick"])).text == "done"
    assert flaky.sessions == 2


async def test_a_child_that_refuses_to_list_its_tools_is_not_restarted(nc, subjects):
    pages = {"first": {"tools": [listed("change")]}}
    server = McpServer(name="fx", command=sys.executable, args=[BY_HAND, json.dumps(pages)])
    async with host(Agent(name="a", capabilities=[server]), nc, subjects) as hosted:
        change = (await until(hosted.tools))["fx__change"]
        await RecordingContext().run(change)  # With no pages, it refuses each list.
        connection = change._call.__self__.connection
        client = connection._client

        assert not (await RecordingContext().run(change, first={"tools": [listed("new")]})).is_error
        await until(lambda: offers(hosted, "fx__new"))
        assert connection._client is client


async def test_a_subscription_to_changes_that_ends_is_made_again(nc, subjects, monkeypatch):
    listen, subscriptions = mcp.Client.listen, []

    @asynccontextmanager
    async def lost_at_first(client, **filters):
        async with listen(client, **filters) as changes:
            subscriptions.append(changes)
            if len(subscriptions) == 1:
                raise ConnectionResetError
            yield changes

    monkeypatch.setattr(mcp.Client, "listen", lost_at_first)
    server = McpServer(name="fx", command=sys.executable, args=[FIXTURE])
    async with host(Agent(name="a", capabilities=[server]), nc, subjects) as hosted:
        tools = await until(hosted.tools, timeout_s=60)
        await until(lambda: len(subscriptions) == 2)
        await RecordingContext().run(tools["fx__grow"])
        await until(lambda: offers(hosted, "fx__grown"), timeout_s=client.REFRESH_S / 3)


async def test_a_connection_whose_task_fails_is_opened_again(nc, subjects, monkeypatch, caplog):
    connect, attempts = Endpoint.connect, []

    def cancelled_at_first(*args):
        attempts.append(args)
        if len(attempts) == 1:
            raise asyncio.CancelledError  # As when the SDK awaits a task of its own that was cancelled.
        return connect(*args)

    monkeypatch.setattr(Endpoint, "connect", cancelled_at_first)
    monkeypatch.setattr("turnstream.chores.RESTART_AFTER_S", 0)
    server = McpServer(name="fx", command=sys.executable, args=[FIXTURE])
    async with host(Agent(name="a", capabilities=[server]), nc, subjects) as hosted:
        await until(lambda: offers(hosted, "fx__grow"), timeout_s=60)

    assert "will be started again" in caplog.text


async def test_a_closed_connection_stays_closed_when_the_sdk_takes_back_the_cancellation(nc, subjects, monkeypatch):
    connect, attempts = Endpoint.connect, []

    @asynccontextmanager
    async def miscounting(*args):
        attempts.append(args)
        try:
            async with connect(*args) as connected:
                yield connected
        finally:
            if len(attempts) == 1:
                asyncio.current_task().uncancel()

    monkeypatch.setattr(Endpoint, "connect", miscounting)
    monkeypatch.setattr("turnstream.chores.RESTART_AFTER_S", 0)
    server = McpServer(name="fx", command=sys.executable, args=[FIXTURE])
    async with host(Agent(name="a", capabilities=[server]), nc, subjects) as hosted:
        await until(lambda: offers(hosted, "fx__grow"), timeout_s=60)

    assert len(attempts) == 1
