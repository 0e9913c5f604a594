"""The manual's shell commands."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.pages import snippets
from tests.support.stack import ROOT

pytestmark = pytest.mark.slow

ANSWER = "The add tool returned: 5"
PRINTED = [[ANSWER, "idle"], ["tool_execution_end", '"outcome":"completed"'], [ANSWER, "/compact"], ["intact", "hello"]]


def shell(script, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path}
    return subprocess.check_output(["sh", "-ec", script], cwd=folder, env=env, text=True, timeout=100)


@pytest.mark.parametrize(
    ("script", "parts"),
    list(zip(snippets("docs/cli.md", "sh"), PRINTED, strict=True)),
    ids=["first", "run", "chat", "scripts"],
)
def test_the_commands_of_the_command_line_page_work_with_no_set_up(script, parts, tmp_path):
    printed = shell(script, tmp_path)

    assert [part for part in parts if part not in printed] == []


def test_the_first_command_of_the_readme_kills_a_worker_and_gets_the_answer():
    demo, _these_tests = snippets("README.md", "sh")[0].splitlines()

    printed = shell(demo, ROOT)

    assert printed.index("kill -9") < printed.index("goes on from the log") < printed.index(ANSWER)


def test_the_command_of_the_performance_page_runs_a_benchmark():
    [script] = snippets("docs/performance.md", "sh")

    assert "python -m turnstream --help: " in shell(script, ROOT)
