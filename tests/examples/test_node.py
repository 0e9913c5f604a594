import asyncio
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.nats import NatsServer
from tests.support.pages import snippets
from tests.support.stack import caller, replica
from turnstream import Agent, RemoteTool
from turnstream.agents import load_config
from turnstream.runtime import running

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples" / "node"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    if not (shutil.which("node") and shutil.which("npm")):
        pytest.skip("The Node example needs node and npm on PATH.")
    folder = shutil.copytree(EXAMPLE, tmp_path_factory.mktemp("example") / "node")
    subprocess.run(["npm", "install", "--prefer-offline", "--no-audit"], cwd=folder, check=True, timeout=100)
    return folder


@pytest.fixture
def url(tmp_path):
    """With a token in it, as the local server's has."""
    with NatsServer(tmp_path, 'authorization { token: "a-token" }') as server:
        yield server.url.replace("//", "//a-token@")


@pytest.fixture
async def api(url):
    config = load_config(EXAMPLE / "turnstream.toml")
    async with caller(url, "turnstream") as api, running(config, api.nc):
        yield api


@pytest.fixture
def weather(installed, url):
    options = {"cwd": installed, "env": os.environ | {"TURNSTREAM_NATS": url}, "timeout": 60}
    return lambda *arguments: asyncio.to_thread(
        subprocess.run, ["node", "weather.js", *arguments], capture_output=True, encoding="utf-8", **options
    )


async def test_a_node_program_serves_a_tool_and_prints_the_run_that_calls_it(api, weather):
    done = await weather()

    assert (done.returncode, done.stderr) == (0, "")
    [session] = (await api.request("list", {}))["sessions"]
    [finished] = [event for event in await api.events(session["sessionId"]) if event["type"] == "input_finished"]
    assert finished["text"].endswith("Rain in Oslo, 9 °C")
    assert done.stdout.splitlines() == [
        'forecast {"city":"Oslo"}',
        "  Looking at Oslo",
        finished["text"],
        f"The session {session['sessionId']} used {finished['usage']['totalTokens']} tokens.",
    ]


async def test_the_node_program_reports_a_refusal_in_one_line(api, weather):
    done = await weather(" ")

    assert done.returncode == 1
    assert done.stderr.startswith("invalid_request: The `message` is empty.") and done.stderr.count("\n") == 1


async def test_the_manuals_responder_serves_its_tool(installed, url):
    [script] = snippets("docs/remote-tools.md", "js")
    agent = Agent(name="default", tools=[RemoteTool("refund", description="Refund an order.")])
    command = ["node", "--input-type=module", "--eval", script]
    with subprocess.Popen(command, cwd=installed, env=os.environ | {"TURNSTREAM_NATS": url}) as responder:
        try:
            async with caller(url, "turnstream") as api, replica(url, "turnstream", agent):
                updates = await api.listen("live.*.tool_execution_update")
                finished = await api.call(await api.create(), "prompt", message='call refund {"order": 7}', wait=True)
        finally:
            responder.kill()

    assert finished["text"].endswith("refunded order 7")
    assert [update["partialResult"]["content"][0]["text"] for update in updates] == ["refunding"]
