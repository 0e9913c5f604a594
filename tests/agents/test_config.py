import sys

import pytest

from turnstream.agents import Agent, Compaction, Config, load_config
from turnstream.protocol.errors import ConfigError
from turnstream.testing import RecordingContext, ScriptedModel

MODULE = """
from turnstream.agents import Capability, Hooks

def add(a: int, b: int): return a + b
def neg(a: int): return -a
more = [neg]
notes = Capability(instructions="Take notes.")
audit = Hooks(run_end=lambda ctx, outcome: None)
"""

FULL = """
[models.main]
api = "anthropic-messages"
base_url = "http://127.0.0.1:8089"
id = "smollm2"
api_key_env = "MY_KEY"

[agents.default]
model = "main"
tools = ["shop:add", "refund", "shop:more"]
capabilities = ["shop:notes", "files"]
hooks = "shop:audit"
retry = { max_retries = 5 }
compaction = { model = "ollama/small", keep_recent_tokens = 100 }
budget = { run_tokens = 1000 }

[tools.refund]
description = "Refund an order."
schema = { type = "object", properties = { order = { type = "integer" } }, required = ["order"] }
approval = true

[mcp.files]
command = "file-server"
pass_env = ["FILES_TOKEN"]

[storage]
archive_after_s = 0.5

[workers]
max_runs = 10
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "shop.py").write_text(MODULE)
    (tmp_path / "broken.py").write_text("x = 1\nimport not_installed\n")

    def load(content):
        (tmp_path / "t.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(tmp_path / "t.toml")

    yield load
    sys.modules.pop("shop", None)


@pytest.mark.parametrize("text", [FULL, "\ufeff" + FULL.replace("\n", "\r\n")], ids=["clean", "bom-crlf"])
def test_a_file_defines_everything(load, text, tmp_path):
    config = load(text)
    agent = config.agents["default"]
    assert [(tool.spec.name, tool.spec.approval) for tool in agent.tools] == [
        ("add", False),
        ("refund", True),
        ("neg", False),
    ]
    assert (agent.capabilities[0].instructions, agent.capabilities[1].cwd) == ("Take notes.", tmp_path)
    assert agent.hooks[0].run_end is not None
    assert (agent.retry.max_retries, agent.retry.base_delay_ms, agent.budget.run_tokens) == (5, 2000, 1000)
    assert config.model(config.model_name(agent)).id == "smollm2"
    assert config.model_names == ["main", "ollama/small"]
    assert {"MY_KEY", "FILES_TOKEN", "OPENAI_API_KEY", "TURNSTREAM_NATS_TOKEN"} <= config.secret_variables
    assert (config.storage.archive_after_s, config.storage.replicas, config.workers.max_runs) == (0.5, None, 10)


def test_variables_and_the_home_folder_are_filled_into_an_mcp_table(load, monkeypatch, caplog):
    for name, value in {"HOME": "/home/ada", "FILES_TOKEN": "se${cret}", "EMPTY": "", "HOST": "files.test"}.items():
        monkeypatch.setenv(name, value)
    config = load(
        """
        [agents.default]
        capabilities = ["local", "remote"]
        [mcp.local]
        command = "~/bin/files"
        args = ["~", "a~", "${HOME}/x", "${EMPTY:-8}", "$${HOME}", "${TOKEN}", "${NOT_SET_HERE}", "${input:key}"]
        cwd = "~/work"
        env = { TOKEN = "${env:FILES_TOKEN}", BARE = "$HOST" }
        [mcp.remote]
        url = "https://${HOST}/mcp"
        """
    )
    local, remote = config.agents["default"].capabilities
    assert (local.command, str(local.cwd)) == ("/home/ada/bin/files", "/home/ada/work")
    assert local.args == [
        "/home/ada",
        "a~",
        "/home/ada/x",
        "8",
        "${HOME}",
        "se${cret}",
        "${NOT_SET_HERE}",
        "${input:key}",
    ]
    assert (local.env, remote.url) == ({"TOKEN": "se${cret}", "BARE": "$HOST"}, "https://files.test/mcp")
    assert [line.split(":")[0] for line in caplog.messages] == [
        "mcp.local.env.BARE",
        "mcp.local.args",
        "mcp.local.args",
    ]
    assert "NOT_SET_HERE is not set" in caplog.text
    assert {"FILES_TOKEN", "HOST", "HOME"} & config.secret_variables == {"FILES_TOKEN", "HOST"}


async def test_with_no_file_the_default_agent_adds_on_the_demo_model():
    config = load_config(None)
    agent = config.agents["default"]
    assert (config.model_name(agent), config.summary_model_name(agent)) == ("demo", None)
    assert (await RecordingContext().run(agent.tools[0], a=2, b=3)).text == "5"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[agents.a]\nmodel = main", "not valid TOML.*line 2"),
        ("[agents.a]".encode("utf-16"), "Save it as UTF-8"),
        ("[agent.a]", "agent: Unknown key. Did you mean 'agents'"),
        ("[agents]\nmodel = 'demo'", "agents.model: Give a table"),
        ("[agents.a]\ninstruction = ''", "agents.a.instruction: .*'instructions'"),
        ("[agents.a]\nname = 'b'", "agents.a.name: The table's heading"),
        ("[agents.a]\nretry = { max_retry = 1 }", "agents.a.retry.max_retry: .*'max_retries'"),
        ("[agents.a]\nthinking_level = 'lots'", "agents.a.thinking_level: .*'xhigh'"),
        ("[agents.a]\nmodel = 'main'", "agents.a.model: No such model.*anthropic/ID"),
        ("[agents.a]\ncompaction.model = 'x'", "agents.a.compaction.model: No such model"),
        ("[agents.a]\ntools = [1]", "agents.a.tools: Give a list of names"),
        ("[agents.a]\ntools = ['refund']", r"agents.a.tools: .*\[tools.refund\]"),
        ("[agents.a]\ntools = ['shop.py:add']", "no module 'shop.py'"),
        ("[agents.a]\ntools = [':add']", "agents.a.tools: "),
        ("[agents.a]\ntools = ['shop.add']", 'such as "shop:add"'),
        ("[agents.a]\ntools = ['shop:ad']", "Did you mean 'add'"),
        ("[agents.a]\ntools = ['broken:x']", "broken.py, line 2: .*not_installed"),
        ("[agents.a]\ntools = ['shop:notes']", "agents.a.tools: .*not a Capability"),
        ("[tools.t]", "tools.t.description: "),
        ("[tools.t]\ndescription = ''\nschema = 'x'", "tools.t.schema: Give a JSON Schema"),
        ("[storage]\nreplicas = 0", "storage.replicas: "),
        ("[models.m]\nid = 'x'", "models.m.api: Field required"),
        ("[models.m]\napi_key = 'sk-secret'", "models.m.api_key: .*'api_key_env'"),
        ("[models.m]\nid = 'x'\napi = 'openai-chat'\napi_key_env = 'sk-secret'", "models.m.api_key_env: "),
        ("[mcp.m]\nurl = 'http://me:sk-secret@127.0.0.1/mcp'", "mcp.m.url: .*token_env"),
        ("[mcp.m]\nurl = 'http://127.0.0.1/mcp'\ntoken_env = 'sk-secret'", "mcp.m.token_env: "),
    ],
)
def test_a_mistake_names_the_file_the_key_and_the_remedy_but_no_secret(load, text, words):
    with pytest.raises(ConfigError, match=rf"t\.toml.*{words}") as refusal:
        load(text)
    assert "sk-secret" not in str(refusal.value)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"Cannot read .*gone\.toml"):
        load_config(tmp_path / "gone.toml")


def test_model_objects_get_distinct_names_even_when_equal():
    first, second = ScriptedModel(), ScriptedModel()
    a = Agent(name="a", model=first, compaction=Compaction(model=second))
    b = Agent(name="b", model=second)
    config = Config.of([a, b])
    assert config.model_names == ["scripted", "scripted-2"]
    assert config.model(config.model_name(a)) is first
    assert config.model(config.model_name(b)) is config.model(config.summary_model_name(a)) is second
    assert config.model("unheard-of") is None


def test_agents_must_be_agents_with_distinct_names():
    with pytest.raises(ConfigError, match="Two agents"):
        Config.of([Agent(name="a"), Agent(name="a")])
    with pytest.raises(ConfigError, match="list of agents"):
        Config.of(Agent(name="a"))
