"""The programs of docs/agents.md."""

import pytest

from tests.support.pages import snippets

DEMO = "[demo: not a language model]"
PROGRAMS = snippets("docs/agents.md", "python")
PRINTED = [
    "Decision(refund=True, reason='')\n",
    f"{DEMO} The order_status tool returned: shipped\n{DEMO} The order_status tool returned: lost\n",
    "",  # It only defines the deps.
]

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("program", "printed"), list(zip(PROGRAMS, PRINTED, strict=True)), ids=range(len(PRINTED)))
def test_each_program_runs(program, printed, capfd):
    exec(program, {"__name__": "__main__"})

    assert capfd.readouterr().out == printed
