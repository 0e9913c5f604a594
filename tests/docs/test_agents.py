"""The programs of docs/agents.md."""

import asyncio

import pytest

from tests.support.pages import snippets
from tests.support.stack import replica
from turnstream.agents import load_config

DEMO = "[demo: not a language model]"
*PROGRAMS, WITHOUT_AWAIT = snippets("docs/agents.md", "python")
PRINTED = [
    "Decision(refund=True, reason='')\n",
    f"{DEMO} The order_status tool returned: shipped\n{DEMO} The order_status tool returned: lost\n",
    "",  # It only defines the deps.
    "billing {'plan': 'gold'} The customer is Ann.\n",
    "invoices.csv text/plain\n",
    "['user', 'assistant', 'user', 'assistant']\n",
    "2026-12 Be terse.\n",
]

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("program", "printed"), list(zip(PROGRAMS, PRINTED, strict=True)), ids=range(len(PRINTED)))
def test_each_program_runs(program, printed, capfd):
    exec(program, {"__name__": "__main__"})

    assert capfd.readouterr().out == printed


async def test_the_program_without_await_runs_against_a_service(nats_url, monkeypatch, capfd):
    monkeypatch.setenv("TURNSTREAM_NATS", nats_url)
    async with replica(nats_url, "turnstream", *load_config(None).agents.values()):
        await asyncio.to_thread(exec, WITHOUT_AWAIT, names := {})
        names["client"].close()

    assert capfd.readouterr().out == f"{DEMO} The add tool returned: 5\n"
