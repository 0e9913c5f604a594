"""Whatever a tool waits for before it starts, the worker's claim is checked after it."""

import asyncio
import sys
import threading
from pathlib import Path

import pytest

from tests.support.waiting import until
from turnstream.agents import Agent, McpServer, RemoteTool, host, tool
from turnstream.agents.calling.starting import ClaimedContext
from turnstream.engine.run.work import Superseded
from turnstream.testing import RecordingContext


class Claim(RecordingContext, ClaimedContext):
    """A claim that passes this many checks, and has then been lost."""

    def __init__(self, checks):
        super().__init__()
        self.checks_left = checks

    def _may_start(self):
        self.checks_left -= 1
        return self.checks_left >= 0

    async def _confirm_claim(self):
        if not self._may_start():
            raise Superseded


async def test_an_async_tool_does_not_start_once_the_claim_is_lost(caplog):
    caplog.set_level("INFO")
    started = []

    @tool
    async def pay():
        started.append(True)

    assert (await pay.invoke({}, Claim(checks=0))).is_error
    assert started == []
    assert "Traceback" not in caplog.text


async def test_a_sync_tool_checks_again_in_its_thread():
    threads = []

    @tool
    def pay():
        threads.append(threading.current_thread())

    assert (await pay.invoke({}, Claim(checks=1))).is_error
    assert threads == []
    assert not (await pay.invoke({}, Claim(checks=2))).is_error
    assert len(threads) == 1


async def test_a_remote_call_that_waits_for_a_responder_is_not_sent_once_the_claim_is_lost(nc, subjects):
    async with host(Agent(name="a", tools=[RemoteTool("pay", description="")]), nc, subjects) as hosted:
        claim = Claim(checks=2)
        call = asyncio.create_task((await hosted.tools())["pay"].invoke({}, claim))
        await until(call.done, what="the call to be given up")

    assert call.result().is_error
    assert claim.checks_left == -1


@pytest.mark.slow
async def test_an_mcp_call_is_not_sent_once_the_claim_is_lost(nc, subjects):
    server = McpServer(name="fx", command=sys.executable, args=[str(Path(__file__).with_name("mcp_fixture.py"))])
    async with host(Agent(name="a", capabilities=[server]), nc, subjects) as hosted:

        async def offered():
            return (await hosted.tools()).get("fx__add")

        add = await until(offered, what="the server's tools", timeout_s=60)
        assert (await add.invoke({"a": 1, "b": 2}, Claim(checks=0))).is_error
        assert not (await add.invoke({"a": 1, "b": 2}, Claim(checks=1))).is_error
