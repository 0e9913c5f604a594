"""The snippets of docs/http.md, against the gateway as `turnstream serve --http` runs it."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.gateway.support import SECRET, bearer, post
from tests.support.pages import snippets
from tests.support.stack import caller
from turnstream import Agent
from turnstream.agents import Config
from turnstream.runtime import running
from turnstream.testing import Hold

PAGE = "docs/http.md"


@pytest.fixture
def secret(monkeypatch):
    monkeypatch.setenv("TURNSTREAM_HTTP_TOKEN", SECRET)


@pytest.fixture
async def address(nats_url, namespace, model):
    config = Config.of([Agent(name="default", model=model)])
    async with (
        caller(nats_url, namespace) as bus,
        running(config, bus.nc, namespace=namespace, http="127.0.0.1:0") as services,
    ):
        yield services.http


@pytest.fixture
async def http(address):
    async with httpx.AsyncClient(base_url=f"http://{address}", trust_env=False, verify=False) as http:
        yield http


async def shell(script, **variables):
    if not shutil.which("curl"):
        pytest.skip("The snippet needs curl.")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "no_proxy": "127.0.0.1"} | variables
    return await asyncio.to_thread(subprocess.check_output, ["sh", "-ec", script], env=env, text=True, timeout=60)


async def test_the_first_commands_print_an_answer(address):
    printed = await shell(snippets(PAGE, "sh")[0].replace("127.0.0.1:8080", address))

    assert json.loads(printed)["text"] == "Done."


async def test_the_three_ways_to_mint_each_give_a_read_only_token(secret, address, http):
    session = (await post(http, "", bearer(SECRET)))["sessionId"]
    (_, by_route, by_command), [by_hand] = snippets(PAGE, "sh"), snippets(PAGE, "python")
    exec(by_hand, defined := {})

    for token in (
        json.loads(await shell(by_route, API=f"http://{address}/v1", SESSION=session))["token"],
        (await shell(by_command, SESSION=session)).strip(),
        defined["session_token"](session),
    ):
        await post(http, f"/{session}/get_state", bearer(token))
        assert (await http.post(f"/v1/sessions/{session}/close", headers=bearer(token))).status_code == 403


async def test_an_event_source_that_joins_mid_answer_shows_the_text(secret, address, http, model):
    node = ["node", "--no-warnings", "--experimental-eventsource", "-e"]
    if not shutil.which("node") or subprocess.run([*node, "EventSource"], capture_output=True).returncode:
        pytest.skip("EventSource needs Node.js 20.18 or later.")
    middle, end = Hold(), Hold()
    model.add(["One ", middle, "two", end])
    session = (await post(http, "", bearer(SECRET)))["sessionId"]
    token = (await post(http, f"/{session}/tokens", bearer(SECRET), readOnly=True))["token"]
    await post(http, f"/{session}/prompt", bearer(SECRET), message="Count.")
    await middle.reached()

    [script] = snippets(PAGE, "js")
    script += f"watch('http://{address}/v1/sessions/{session}/events?token={token}', console.log);"
    page = await asyncio.create_subprocess_exec(*node, script, stdout=subprocess.PIPE)
    try:
        async with asyncio.timeout(30):
            assert await page.stdout.readuntil(b"One \n") == b"\nOne \n"
            middle.release()
            assert await page.stdout.readline() == b"One two\n"
    finally:
        end.release()
        page.kill()
        await page.wait()
