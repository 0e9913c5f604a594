"""Model calls that fail, and runs that go on too long."""

import asyncio
import json
import logging

import pytest

from tests.support.model_server import APIS, ModelServer
from turnstream import Agent, Budget, Retry
from turnstream.protocol.messages import Usage
from turnstream.testing import Call, ModelError, ScriptedModel

AT_ONCE = Retry(base_delay_ms=1, max_retries=3)


@pytest.fixture
async def server():
    async with ModelServer() as server:
        yield server


@pytest.mark.parametrize("api", APIS)
async def test_throttling_a_dropped_connection_and_a_stall_are_retried(desk, server, api):
    throttled = {"error": {"status": 503, "headers": {"retry-after-ms": "60"}}}
    server.script(throttled, {"text": "Cut off here.", "cut": 1}, {"text": "Stalls here.", "hold": "for ever"})
    server.script({"text": "Whole."})
    session = await desk.start(
        model=server.config(api, stall_timeout_s=0.4), retry=Retry(base_delay_ms=1, max_retries=9)
    )

    assert (await session.run())["text"] == "Whole."
    retry = await session.logged("auto_retry_start")
    assert (await session.logged("agent_start", 2))["time"] - retry["time"] >= retry["delayMs"] == 60
    assert server.requests[-1] == server.requests[0]


async def test_attempts_are_counted_across_a_restart(desk):
    model = ScriptedModel(then=ModelError("transient", "Overloaded."))
    agent = Agent(name="default", model=model, retry=Retry(base_delay_ms=100, max_retries=2))
    async with desk.replica(agent):
        session = await desk.session()
        await session.prompt(message="Go.")
        await session.logged("auto_retry_start")
    await desk.serve(agent)

    assert (await session.logged("input_finished"))["errorMessage"] == "Overloaded."
    assert [event["attempt"] for event in await session.events("auto_retry_start")] == [1, 2]


@pytest.mark.parametrize(("command", "outcome"), [("abort_retry", "failed"), ("abort", "aborted")])
async def test_a_wait_can_be_cancelled_and_the_next_prompt_does_not_inherit_it(desk, command, outcome):
    session = await desk.start(ModelError("transient", "Overloaded."), retry=Retry(base_delay_ms=200_000))
    waiter = asyncio.create_task(session.run())
    await session.logged("auto_retry_start")
    assert (await session.get_state())["status"] == "retrying"
    await getattr(session, command)()

    assert (await waiter)["outcome"] == outcome
    assert (await session.run())["outcome"] == "completed"


@pytest.mark.parametrize(
    ("limit", "code"),
    [
        ({"max_turns": 3}, "turn_limit"),
        ({"budget": Budget(run_tokens=25)}, "budget_exceeded"),
        ({"budget": Budget(session_tokens=25)}, "budget_exceeded"),
    ],
)
async def test_a_model_that_loops_is_stopped_with_a_clear_outcome(desk, limit, code):
    session = await desk.start(model=ScriptedModel(then=[Call("again"), Usage(total_tokens=10)]), **limit)
    reply = await session.run()

    assert (reply["errorCode"], reply["usage"]["totalTokens"], len(desk.model.requests)) == (code, 30, 3)


async def test_a_key_that_the_server_echoes_reaches_no_log_and_no_event(desk, server, monkeypatch, caplog):
    key = "sk-test-0123456789abcdef"
    monkeypatch.setenv("MY_KEY", key)
    caplog.set_level(logging.DEBUG)
    server.script(
        *({"error": {"status": status, "body": {"error": {"message": f"Bad {key}."}}}} for status in (500, 401))
    )
    live = await desk.listen("live.>")
    session = await desk.start(model=server.config(api_key_env="MY_KEY"), retry=AT_ONCE)

    assert "Bad" in (await session.run())["errorMessage"]
    assert key in server.heads[0]
    assert key not in json.dumps([live, await session.get_commits(), await desk.request("agents", {}), caplog.text])


async def test_a_missing_key_fails_the_run_by_name_with_no_request(desk, server):
    session = await desk.start(model=server.config(api_key_env="NO_SUCH_KEY"))

    assert "NO_SUCH_KEY" in (await session.run())["errorMessage"]
    assert not server.requests
