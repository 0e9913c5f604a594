"""docs/tutorial.md, followed step by step in an empty folder."""

import asyncio
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.docs.test_commands import shell
from tests.support.model_server import ModelServer
from tests.support.nats import free_port
from tests.support.pages import snippets
from tests.support.stack import ROOT
from tests.support.waiting import until
from turnstream.agents import load_config

pytestmark = pytest.mark.slow

PAGE = "docs/tutorial.md"


@contextmanager
def terminal(script, folder):
    """Runs a script for the length of the block, then kills it. Yields a function that reads its output."""
    *before, last = script.splitlines()
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    command = ["sh", "-ec", "\n".join([*before, f"exec {last}"])]
    with (screen := folder / f"{last.split()[0]}.log").open("w") as out:
        process = subprocess.Popen(command, cwd=folder, env=env, stdout=out, stderr=out)
    try:
        yield screen.read_text
    finally:
        process.kill()
        process.wait()


async def shows(screen, text):
    await until(lambda: text in screen(), what=repr(text), timeout_s=40)


async def test_the_tutorial_works_as_it_is_written(tmp_path):
    install, run, serve, export, send_twice, deliver, ask_refund, approve, ask_model = snippets(PAGE, "sh")
    ran, answered, asked, refunded = snippets(PAGE, "text")
    config, real_model = snippets(PAGE, "toml")
    for name, program in zip(["shop", "receive", "deliver", "approve"], snippets(PAGE, "python"), strict=True):
        (tmp_path / f"{name}.py").write_text(program)
    (file := tmp_path / "turnstream.toml").write_text(config)
    serve = serve.replace("8080", str(free_port()))

    assert "turnstream" in shell(install + "command -v turnstream", ROOT)
    assert shell(run, tmp_path) == ran

    with terminal(serve, tmp_path) as first:
        await shows(first, "inspector")
        shell(export + send_twice, tmp_path)
        with terminal(export + deliver, tmp_path) as third:
            await shows(third, answered)
            shell(export + ask_refund, tmp_path)
            await shows(third, asked)
            assert third() == answered + asked

    with terminal(serve, tmp_path) as first:
        await shows(first, "inspector")
        with terminal(export + deliver, tmp_path) as third:
            shell(export + approve, tmp_path)
            await shows(third, refunded)

    file.write_text(config := config.replace('model = "demo"\n', real_model))
    name = load_config(file).agents["default"].model
    assert name.startswith("anthropic/")
    async with ModelServer() as model:  # It stands in for Anthropic.
        model.script({"text": "You got 45 euros back."})
        table = f'[models.real]\napi = "anthropic-messages"\nid = "claude"\nbase_url = "{model.url}"\n'
        file.write_text(config.replace(name, "real") + table)
        with terminal(serve, tmp_path) as first:
            await shows(first, "inspector")
            with terminal(export + deliver, tmp_path) as third:
                await asyncio.to_thread(shell, export + ask_model, tmp_path)
                await shows(third, "To T-17: You got 45 euros back.")
        assert "Order 7 is refunded." in str(model.requests)
