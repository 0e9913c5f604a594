import subprocess
import sys

import pytest

from tests.cli.support import COMMAND
from tests.support.nats import NatsServer, free_port
from turnstream.cli import main
from turnstream.cli.parser import COMMANDS


def status_of(*arguments):
    try:
        return main(arguments)
    except SystemExit as stop:
        return stop.code


@pytest.mark.parametrize("command", sorted(COMMANDS.keys() - {"token", "user-token"}))
def test_every_command_that_needs_a_server_can_be_pointed_at_one(command, capsys):
    assert status_of(command, "--help") == 0
    assert {"--nats", "--data", "--namespace", "--creds", "--tls-ca"} <= set(capsys.readouterr().out.split())


def test_help_imports_nothing_heavy():
    imported = subprocess.run([sys.executable, "-X", "importtime", *COMMAND[1:], "--help"], capture_output=True).stderr
    names = {line.rpartition("|")[2].strip() for line in imported.decode().splitlines()}
    assert "argparse" in names
    assert not names & {"asyncio", "nats", "msgspec", "pydantic", "httpx", "prompt_toolkit"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["dance"], "invalid choice"),
        (["run", " "], "the text is empty"),
        (["run", "hi", "--image", "missing.png"], "there is no file missing.png"),
        (["run", "hi", "--image", __file__], "PNG"),
        (["run", "hi", "--config", "missing.toml"], "there is no file missing.toml"),
        (["run", "hi", "--session", "a", "--agent", "b"], "not allowed with"),
        (["show", "a.*\n\x1b[2J"], "is not a session id"),
        (["fork", "a", "--seq", "-1"], "not a whole number"),
        (["serve", "--only", "api,turn"], "there is no service 'turn'"),
        (["serve", "--http", "8080"], "is not HOST:PORT"),
        (["verify", "missing.jsonl"], "there is no file missing.jsonl"),
        (["verify", "a", "--hash", "a8deab88ea35"], "is not a whole hash"),
        (["verify", "a", "--hash", ""], "is not a whole hash"),
    ],
)
def test_a_bad_argument_gets_one_line(arguments, cause, capsys):
    assert status_of(*arguments) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line
    assert "\x1b" not in line


def test_an_unreachable_server_is_named_without_its_password(alone):
    port = free_port()
    [line] = alone("sessions", env={"TURNSTREAM_NATS": f"nats://me:s3cret@127.0.0.1:{port}"}, status=1).err.splitlines()
    assert f"127.0.0.1:{port}" in line
    assert "s3cret" not in line


def test_credentials_come_from_options_and_the_environment(alone, tmp_path):
    with NatsServer(tmp_path / "server", "authorization { user: ann, password: right }") as server:
        command = ("sessions", "--nats", server.url, "--user", "ann")
        assert "refused the credentials" in alone(*command, env={"TURNSTREAM_NATS_PASSWORD": "wrong"}, status=1).err
        assert "No sessions" in alone(*command, env={"TURNSTREAM_NATS_PASSWORD": "right"}).err


def test_the_folders_configuration_is_read_and_its_mistake_is_named(alone):
    (alone.folder / "turnstream.toml").write_text("[agents.default]\ninstrucions = 'Be brief.'\n")
    [line] = alone("serve", status=1).err.splitlines()
    assert "agents.default.instrucions" in line


async def test_a_missing_key_is_refused_before_a_session_is_created(cli, client):
    (cli.folder / "turnstream.toml").write_text(
        f"""
        [models.main]
        api = "openai-chat"
        base_url = "http://127.0.0.1:{free_port()}/v1"
        id = "some-model"
        api_key_env = "UNSET_MODEL_KEY"
        [agents.keyless]
        model = "main"
        """
    )
    [line] = cli("run", "hi", "--agent", "keyless", status=1).err.splitlines()
    assert "Set UNSET_MODEL_KEY" in line
    assert [session async for session in client.sessions(agent="keyless")] == []
    assert "keyless" not in [agent.name for agent in await client.agents()]


@pytest.mark.parametrize(
    "arguments", [("run", "hi", "--agent", "nobody"), ("run", "hi", "--model", "nobody"), ("show", "nobody")]
)
async def test_an_unknown_agent_model_or_session_gets_one_line_and_makes_no_session(cli, client, arguments):
    before = [info.session_id async for info in client.sessions()]
    [line] = cli(*arguments, status=1).err.splitlines()
    assert "nobody" in line
    assert [info.session_id async for info in client.sessions()] == before
