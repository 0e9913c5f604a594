import pytest

from tests.support.pages import snippets

PRINTED = [
    "Total: 2500000\n",
    "b'PAY THE RENT'\nb'pay the rent'\n",
]


@pytest.mark.parametrize(("program", "printed"), list(zip(snippets("docs/files.md", "python"), PRINTED, strict=True)))
def test_each_program_runs(program, printed, capfd):
    exec(program, {"__name__": "__main__"})

    assert capfd.readouterr().out == printed
