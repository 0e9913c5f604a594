"""The bash command."""

import asyncio

import psutil
import pytest

from tests.support.desk import refusal, seen
from tests.support.waiting import until
from turnstream.testing import ScriptedModel
from turnstream.turns.shell import KEPT_CHARS, STREAMED_CHARS


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def test_output_is_streamed_returned_and_shown_to_the_model_unless_excluded(desk):
    session, updates = await desk.start(shell=True), await desk.listen("live.*.bash_execution_update")
    reply = await session.bash(command=r"cat; echo out; printf '\377\n' >&2; exit 3", id="mine", wait=True)
    assert reply == {"output": "out\n\ufffd\n", "exitCode": 3, "cancelled": False, "truncated": False}
    assert "".join(update["delta"] for update in updates if update["id"] == "mine") == reply["output"]

    await session.bash(command="echo private", excludeFromContext=True, wait=True)
    await session.run("Go.")
    shown, prompt = seen(desk.model.requests[0])
    assert (shown.endswith("out\n\ufffd\n\nExit code: 3."), prompt) == (True, "Go.")


async def test_the_environment_has_no_keys(desk, monkeypatch):
    for name in ("MY_MODEL_SECRET", "OPENAI_API_KEY", "TURNSTREAM_NATS_TOKEN"):
        monkeypatch.setenv(name, "hunter2")
    monkeypatch.setenv("TURNSTREAM_NATS", "nats://ann:hunter2@127.0.0.1:1")
    monkeypatch.setenv("HARMLESS", "visible")
    session = await desk.start(model=ScriptedModel(api_key_env="MY_MODEL_SECRET"), shell=True)

    reply = await session.bash(command="env | grep -e hunter2 -e ^HARMLESS=", wait=True)
    assert reply["output"] == "HARMLESS=visible\n"


async def test_long_output_is_bounded_and_its_end_is_kept(desk):
    session, updates = await desk.start(shell=True), await desk.listen("live.*.bash_execution_update")
    reply = await session.bash(command="yes | head -c 3000000; echo end", wait=True)

    assert (len(reply["output"]), reply["output"][-4:], reply["truncated"]) == (KEPT_CHARS, "end\n", True)
    assert sum(len(update["delta"]) for update in updates) < 1.1 * STREAMED_CHARS


@pytest.mark.parametrize("command", ["abort_bash", "close"])
async def test_stopping_a_command_kills_its_whole_process_group(desk, command):
    session, updates = await desk.start(shell=True), await desk.listen("live.*.bash_execution_update")
    waiter = asyncio.create_task(session.bash(command="trap '' TERM; sleep 100 & echo $!; wait", wait=True))
    await until(lambda: updates)
    assert (await refusal(session.bash(command="true"))).startswith("busy")
    assert (await session.run())["outcome"] == "completed"
    await getattr(session, command)()

    assert (await waiter)["cancelled"]
    await until(lambda: is_gone(int(updates[0]["delta"])))


async def test_a_background_job_does_not_outlive_its_command_or_hold_it_up(desk):
    session = await desk.start(shell=True)
    reply = await session.bash(command="sleep 100 & echo $!", wait=True)

    await until(lambda: is_gone(int(reply["output"])))


async def test_a_command_meets_its_timeout(desk):
    session = await desk.start(shell=True, shell_timeout_s=0.05)
    reply = await session.bash(command="sleep 100", wait=True)

    assert (reply["cancelled"], reply["output"].strip()) == (True, "[Stopped after 0.05 s.]")
