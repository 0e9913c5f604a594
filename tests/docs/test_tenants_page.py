"""The commands and the configuration of docs/tenants.md."""

import pytest

from tests.docs.test_commands import shell
from tests.support.pages import snippets
from turnstream import Tenants
from turnstream.agents import load_config


def test_the_defaults_load(tmp_path):
    (file := tmp_path / "turnstream.toml").write_text(snippets("docs/tenants.md", "toml")[0])

    assert load_config(file).tenants == Tenants(max_runs=10, monthly_cost=100)

    file.write_text(snippets("docs/tenants.md", "toml")[1])
    assert load_config(file).storage.delete_after_s == 90 * 86_400


@pytest.mark.slow
def test_the_commands_set_and_show_a_tenants_limits(tmp_path):
    script, *_ = snippets("docs/tenants.md", "sh")

    printed = shell(f"turnstream run --tenant acme Hi\n{script}", tmp_path)

    assert "max runs      5\nmonthly cost  50\n" in printed and "idle" in printed


@pytest.mark.slow
def test_the_commands_find_and_erase_a_tenants_sessions(tmp_path):
    _, find, erase = snippets("docs/tenants.md", "sh")

    assert "Sessions erased: 1." in shell(f"turnstream run --tenant acme Hi\n{find}\n{erase}", tmp_path)
