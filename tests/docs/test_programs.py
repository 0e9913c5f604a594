"""The manual's Python programs. Those of the other pages are run beside the tests of their subjects."""

import pytest

from tests.support.pages import snippets

DEMO = "[demo: not a language model]"
PRINTED = {
    "README.md": [f"{DEMO} The add tool returned: 5\n{DEMO} The add tool returned: 42\n"],
    "docs/python.md": [
        f"{DEMO} The add tool returned: 5\nadd gave 8\n{DEMO} The add tool returned: 8",
        "Kept for the next run: ['Only since 2020.']\n",
        "['Plan a trip.', 'Make it Lisbon.']\n2 messages at seq ",
        f"T-17 completed {DEMO} Hello!",
    ],
    "docs/tools.md": [
        f'{DEMO} The lookup tool returned: {{"order":7,"status":"shipped"}}\n',
        "refunded\n",
        f"{DEMO} The weather__forecast tool returned: Rain in Oslo\n",
    ],
    "docs/remote-tools.md": [f"{DEMO} The refund tool returned: refunded order 7\n"],
    "docs/hooks.md": [
        f"{DEMO} The refund tool failed with: Not run: That is above this customer's limit.\n",
        "gold\n",
        f"{DEMO} The audit tool returned: all in order\n",
    ],
    "docs/guards.md": ["Charge [card], please.\n", "I cannot advise on that.\n"],
    "docs/testing.md": [""],  # It has assertions of its own.
    "docs/redaction.md": ["My card is [redacted].\n"],
    "docs/long-work.md": [
        f"{DEMO} The ship tool returned: Shipped with DHL.\n",
        "Which size?\nSize M is on its way.\n",
        f"{DEMO} The locate tool returned: Lisbon\n",
        "refunded 4500\n",
        "Nudge the customer.\n",
        "['user', 'assistant']\nTrue\n",
        "5000\n",
        "Here you are.\n",
    ],
    "docs/tenants.md": ["budget_exceeded\nHello!\n", "[]\n[]\n['Late parcel']\n"],
    "docs/configuration.md": [f"{DEMO} Hello!"],
}
PROGRAMS = [
    pytest.param(program, printed, id=f"{page}-{number}")
    for page, outputs in PRINTED.items()
    for number, (program, printed) in enumerate(zip(snippets(page, "python"), outputs, strict=True))
]


@pytest.mark.parametrize(("program", "printed"), PROGRAMS)
def test_each_program_runs(program, printed, capfd):
    exec(program, {"__name__": "__main__"})

    assert capfd.readouterr().out.startswith(printed)
