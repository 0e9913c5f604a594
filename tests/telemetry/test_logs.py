import json
import os
import pty
import subprocess
import sys

import pytest

from tests.support.stack import ServiceProcess, caller
from tests.support.waiting import until

KEY = 'sk-"never-logged"'
HOOKS = """
import logging, os, turnstream

def run_end(ctx, outcome):
    logging.getLogger("shop").warning("Ended.", extra={"session_id": ctx.session_id})
    raise RuntimeError(f"https://user:hunter2@example.org/ refused {os.environ['SHOP_KEY']}")

hooks = turnstream.Hooks(run_end=run_end)
"""
CONFIG = """
[models.unused]
api = "openai-chat"
id = "m"
base_url = "http://127.0.0.1:1"
api_key_env = "SHOP_KEY"

[agents.default]
model = "demo"
hooks = ["shop_hooks:hooks"]
"""


async def test_a_log_that_is_no_terminal_is_json_lines_with_the_session_and_no_secret(nats_url, namespace, tmp_path):
    (tmp_path / "shop_hooks.py").write_text(HOOKS)
    (config := tmp_path / "turnstream.toml").write_text(CONFIG)
    with ServiceProcess(nats_url, namespace, config, "--log-level", "debug", env={"SHOP_KEY": KEY}) as service:
        async with caller(nats_url, namespace) as api:
            await api.ready()
            await api.call(session := await api.create(), "prompt", message="hello", wait=True)
        await until(lambda: "RuntimeError" in service.log.read_text())

    text = service.log.read_text()
    records = [json.loads(line) for line in text.splitlines()]
    assert all(record.keys() >= {"time", "level", "logger", "message"} for record in records)
    [failure] = [record for record in records if "exception" in record]
    assert [record["session_id"] for record in records if record["logger"] == "shop"] == [session]
    assert failure["exception"].endswith("RuntimeError: https://example.org/ refused [secret]")
    assert "never-logged" not in text and "hunter2" not in text


async def test_the_first_line_names_every_nats_server_and_none_of_their_credentials(nats_url, namespace, tmp_path):
    (config := tmp_path / "turnstream.toml").write_text("[agents.default]")
    shown = f"{nats_url},{nats_url}"
    urls = shown.replace("://", "://ann:hunter2@")
    with ServiceProcess(urls, namespace, config, env={"TURNSTREAM_NATS": urls}) as service:
        await until(lambda: "Serving" in service.log.read_text(), timeout_s=60)

    assert f"{namespace} on {shown}." in service.log.read_text()


@pytest.mark.parametrize(("flags", "is_json"), [([], False), (["--json"], True)])
def test_a_terminal_gets_text_unless_json_is_asked_for(nats_url, namespace, tmp_path, flags, is_json):
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "turnstream", "serve", "--nats", nats_url, "--namespace", namespace, *flags]
    with subprocess.Popen(command, stderr=terminal, cwd=tmp_path) as process, open(screen) as shown:
        os.close(terminal)
        try:
            line = shown.readline()
        finally:
            process.kill()

    assert "Serving api, turns, compaction, fanout" in line
    assert line.startswith("{") == is_json
