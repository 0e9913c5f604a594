"""The programs of docs/durable.md."""

import pytest

from tests.support.pages import snippets


@pytest.mark.parametrize(
    ("program", "printed"),
    list(zip(snippets("docs/durable.md", "python"), ["100\n", "Paid 30.\n"], strict=True)),
    ids=["fan out", "script"],
)
def test_each_program_runs(program, printed, capfd):
    exec(program, {"__name__": "__main__"})

    assert capfd.readouterr().out == printed
