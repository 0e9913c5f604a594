import re
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[2] / "docs" / "python.md").read_text()
PRINTED = [
    "[demo: not a language model] The add tool returned: 5\n"
    "add gave 8\n"
    "[demo: not a language model] The add tool returned: 8",
    "Kept for the next run: ['Only since 2020.']\n",
    "['Plan a trip.', 'Make it Lisbon.']\n2 messages at seq ",
    "T-17 completed [demo: not a language model] Hello!",
]
SNIPPETS = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


@pytest.mark.parametrize(
    ("snippet", "printed"), list(zip(SNIPPETS, PRINTED, strict=True)), ids=["run", "cancel", "timeline", "feed"]
)
def test_each_program_on_the_page_runs(snippet, printed, capsys):
    exec(snippet, {"__name__": "__main__"})

    assert capsys.readouterr().out.startswith(printed)
