"""The manual's Python programs. Those of the other pages are run beside the tests of their subjects."""

import asyncio

import pytest

from tests.support.pages import snippets
from tests.support.stack import replica
from turnstream.agents import load_config

DEMO = "[demo: not a language model]"
PRINTED = {
    "README.md": [f"{DEMO} The add tool returned: 5\n{DEMO} The add tool returned: 42\n"],
    "docs/python.md": [
        f"{DEMO} The add tool returned: 5\nadd gave 8\n{DEMO} The add tool returned: 8",
        "['Plan a trip.', 'Make it Lisbon.']\n2 messages at seq ",
        f"T-17 completed {DEMO} Hello!",
        None,  # It needs running services, so it has a test of its own.
    ],
    "docs/tools.md": [
        f'{DEMO} The lookup tool returned: {{"order":7,"status":"shipped"}}\n',
        "refunded\n",
    ],
    "docs/remote-tools.md": [f"{DEMO} The refund tool returned: refunded order 7\n"],
    "docs/hooks.md": [
        f"{DEMO} The refund tool failed with: Not run: That is above this customer's limit.\n",
        "gold\n",
    ],
    "docs/guards.md": ["Charge [card], please.\n", "I cannot advise on that.\n"],
    "docs/testing.md": [""],  # It has assertions of its own.
    "docs/redaction.md": ["My card is [redacted].\n"],
    "docs/long-work.md": [
        f"{DEMO} The ship tool returned: Shipped with DHL.\n",
        "Which size?\nSize M is on its way.\n",
        "Nudge the customer.\n",
    ],
    "docs/subagents.md": ["['user', 'assistant']\nTrue\n", "5000\n"],
    "docs/tenants.md": ["budget_exceeded\nHello!\n"],
}
PROGRAMS = [
    pytest.param(program, printed, id=f"{page}-{number}")
    for page, outputs in PRINTED.items()
    for number, (program, printed) in enumerate(zip(snippets(page, "python"), outputs, strict=True))
    if printed is not None
]


@pytest.mark.parametrize(("program", "printed"), PROGRAMS)
def test_each_program_runs(program, printed, capfd):
    exec(program, {"__name__": "__main__"})

    assert capfd.readouterr().out.startswith(printed)


@pytest.mark.slow
async def test_the_program_without_await_runs_against_a_service(nats_url, monkeypatch, capfd):
    monkeypatch.setenv("TURNSTREAM_NATS", nats_url)
    async with replica(nats_url, "turnstream", *load_config(None).agents.values()):
        await asyncio.to_thread(exec, snippets("docs/python.md", "python")[-1], names := {})
        names["client"].close()

    assert capfd.readouterr().out == f"{DEMO} The add tool returned: 5\n"
