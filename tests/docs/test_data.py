"""The manual's configuration files and sample messages."""

import msgspec
import pytest

from tests.support.pages import snippets
from turnstream.agents import load_config
from turnstream.protocol.tools import ToolRequest
from turnstream.store.format.commits import Commit, parse, typed, unpack


@pytest.mark.parametrize(("page", "model_id"), [("docs/configuration.md", "qwen3"), ("docs/models.md", "smollm2")])
def test_a_configuration_file_loads(page, model_id, tmp_path):
    text = snippets(page, "toml")[0]
    (file := tmp_path / "turnstream.toml").write_text(text)

    config = load_config(file)

    assert config.models[config.agents["default"].model].id == model_id


def test_the_remote_call_is_one_that_a_responder_reads():
    [text] = snippets("docs/remote-tools.md", "json")

    assert msgspec.json.decode(text, type=ToolRequest).args == {"order": 7}


def test_the_commit_unpacks_to_its_prompt():
    [data] = [text.encode() for text in snippets("docs/storage.md", "json")]

    _, accepted = map(typed, unpack(Commit(2, "session", data), {2: parse(data)}).records)

    assert (accepted.seq, accepted.message.text) == (2, "Where is order 7?")
