"""Keys, connections and proxies."""

import asyncio
import json
import logging
import socket
import sys
import traceback
from pathlib import Path

import httpx
import pytest

from tests.providers.helpers import ANTHROPIC, CHAT, request, user
from tests.support.model_server import ModelServer
from turnstream.providers import Draft, Providers
from turnstream.providers.http.transport import EAGER_READS


async def test_the_key_is_sent_as_each_vendor_wants_it(caller, server, api, monkeypatch):
    monkeypatch.setenv("MY_KEY", "sk-secret\n")
    await caller.ask(api, api_key_env="MY_KEY")
    assert ("x-api-key: sk-secret\r\n" if api == ANTHROPIC else "authorization: Bearer sk-secret\r\n") in server.heads[
        0
    ]


@pytest.mark.parametrize("key", ["", " ", "sk-secret\nmore", "sk-secrét"])
async def test_a_missing_or_mangled_key_is_final_and_makes_no_request(caller, server, monkeypatch, key):
    monkeypatch.setenv("MY_KEY", key)
    error = await caller.fail(CHAT, api_key_env="MY_KEY")
    assert (error.kind, server.count) == ("final", 0)
    assert "MY_KEY" in str(error)
    assert "sk-" not in str(error)


async def test_no_secret_reaches_an_error_or_the_log(caller, server, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("MY_KEY", "sk-hush1")
    base_url = server.url.replace("//", "//me:hush2@") + "/?key=hush3333"
    reply = {"error": {"status": 401, "body": {"error": {"message": "Bad sk-hush1, hush2 or hush3333"}}}}
    error = await caller.fail(ANTHROPIC, reply, api_key_env="MY_KEY", base_url=base_url)
    assert "hush" not in "".join(traceback.format_exception(error)) + caplog.text
    assert "api_key_env" in str(error)
    assert server.heads[0].startswith("POST /v1/messages?key=hush3333 ")
    assert "authorization: Basic bWU6aHVzaDI=" in server.heads[0]


async def test_a_server_that_is_down_is_transient(caller):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        error = await caller.fail(CHAT, base_url=f"http://{address}/v1")
    assert (error.kind, address in str(error)) == ("transient", True)


async def test_calls_in_a_row_share_one_connection(caller, server, api):
    for _ in range(3):
        await caller.ask(api)
    assert server.connections == 1


async def test_calls_run_at_once_and_their_connections_are_closed_at_the_end(server):
    server.script(*[{"text": "a b", "hold": "all"}] * 150)
    async with Providers() as providers:
        calls = asyncio.gather(*[providers.complete(server.config(CHAT), request(), Draft()) for _ in range(150)])
        await server.until(lambda: server.count == 150)
        server.release("all")
        await calls
    await server.until(lambda: not server.open_connections)


@pytest.mark.parametrize(
    ("loopback", "no_proxy", "proxied"), [(True, "", False), (False, "", True), (False, "127.0.0.1", False)]
)
async def test_proxy_variables_apply_except_on_loopback(caller, server, monkeypatch, loopback, no_proxy, proxied):
    if not loopback:
        monkeypatch.setattr("turnstream.providers.http.endpoint._is_loopback", lambda host: False)
    async with ModelServer() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", no_proxy)
        await caller.ask(CHAT)
        assert (proxy.count, server.count) == (proxied, not proxied)


async def test_an_answer_that_is_whole_counts_though_the_connection_then_breaks(caller):
    words = [{"choices": [{"delta": {"content": f"{number} "}}]} for number in range(8)]
    frames = [*words, {"choices": [{"delta": {}, "finish_reason": "stop"}]}]

    draft = await caller.ask(CHAT, {"raw": frames, "delay": 0.001, "cut": len(frames)})

    assert draft.content()[0].text == "0 1 2 3 4 5 6 7 "


async def test_tokens_that_trickle_in_share_updates_and_the_end_waits_for_no_timer(caller, monkeypatch):
    monkeypatch.setattr("turnstream.providers.http.transport.GATHER_S", 10**9)
    deltas, text = [], " ".join(["word"] * 30)

    async def publish(updates):
        deltas.extend(update.delta for update in updates if update.delta)

    await caller.ask(CHAT, {"text": text, "delay": 0.002}, draft=Draft(publish))

    assert "".join(deltas) == text and len(deltas) <= EAGER_READS + 1


async def test_a_failure_to_publish_is_a_failed_attempt(caller):
    async def publish(updates):
        raise TimeoutError

    assert (await caller.fail(CHAT, draft=Draft(publish))).kind == "transient"


async def test_the_model_server_runs_as_a_process(caller, api):
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "tests.support.model_server", "--no-record"),
        stdout=asyncio.subprocess.PIPE,
        cwd=Path(__file__).parents[2],
    )
    try:
        url = (await process.stdout.readline()).decode().strip()
        base_url = url if api == ANTHROPIC else f"{url}/v1"
        draft = await caller.ask(api, asked=request(user('call add {"a": 1}')), base_url=base_url)
        assert draft.content()[0].arguments == {"a": 1}
        async with httpx.AsyncClient(trust_env=False) as client:
            assert json.loads((await client.get(f"{url}/stats")).text) == {"requests": 1, "rejected": 0, "unused": 0}
    finally:
        process.kill()
        await process.wait()
