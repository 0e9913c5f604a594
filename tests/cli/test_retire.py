import json
from argparse import ArgumentParser

import pytest

from tests.store import raw
from tests.support.stack import Refused, caller, replica
from tests.support.waiting import until
from turnstream import Agent, CommandError, tool
from turnstream.cli.commands.doctor import services
from turnstream.cli.commands.retire import declare_retire
from turnstream.client import Client
from turnstream.testing import Call, ScriptedModel


@tool(approval=True)
async def refund() -> str:
    """Pay it back."""
    return "Refunded."


def agent(name):
    def answer(request):
        return Call("refund") if request.messages[-1].text == "refund" else f"{name} answers"

    return Agent(name=name, model=ScriptedModel(then=answer), tools=[refund], shell=True)


@pytest.fixture
async def api(nats_url, namespace, monkeypatch, tmp_path):
    """All services run, and host the agent `new`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("turnstream.store.tables.guards.RECHECK_MS", 0)
    async with replica(nats_url, namespace, agent("new")), caller(nats_url, namespace) as api:
        yield api


@pytest.fixture
def hosting_old(nats_url, namespace):
    return lambda: replica(nats_url, namespace, agent("old"), only=["turns", "compaction"])


@pytest.fixture
def retire(nats_url, namespace, capsys):
    async def run(*arguments):
        declare_retire(parser := ArgumentParser())
        args = parser.parse_args([*arguments, "--nats", nats_url, "--namespace", namespace, "--json"])
        try:
            await args.handler(args)
        except ExceptionGroup as group:  # As the command line reports it.
            raise group.exceptions[0] from None
        return json.loads(capsys.readouterr().out)

    return run


async def answer(api, session, **fields):
    return (await api.call(session, "prompt", message="Hello.", wait=True, **fields))["text"]


async def status(api, session):
    return (await api.call(session, "get_state"))["status"]


async def test_a_retired_agent_takes_no_work_keeps_its_sessions_and_can_return(api, hosting_old, retire):
    async with hosting_old():
        session = await api.create(agent="old")
        await answer(api, session, requestId="first")
        with pytest.raises(CommandError, match="still hosts"):
            await retire("old")
    before = await api.events(session)

    assert await retire("old") == await retire("old") == {"agent": "old", "retired": True, "aborted": []}

    assert [one["name"] for one in (await api.request("agents", {}))["agents"]] == ["new"]
    for queue in ("TURNS", "COMPACTION"):
        assert (await raw.api(api.nc, f"CONSUMER.NAMES.{api.namespace.upper()}_{queue}"))["consumers"] == ["new"]
    for refused in (api.create(agent="old"), answer(api, session), api.call(session, "compact")):
        with pytest.raises(Refused, match="unknown_agent"):
            await refused
    assert await api.events(session) == before
    assert await answer(api, session, requestId="first") == "old answers"
    assert await answer(api, session, agent="new") == "new answers"
    async with hosting_old():
        assert await answer(api, session) == "old answers"


async def test_unfinished_work_stops_a_retirement_unless_it_is_aborted(api, hosting_old, retire):
    async with hosting_old():
        waiting, queued, shell = [await api.create(agent="old") for _ in range(3)]
        await api.call(waiting, "prompt", message="refund")
        await until(lambda: is_status(api, waiting, "awaiting_approval"))
    visited, unrelated = await api.create(agent="new"), await api.create(agent="new")
    await api.call(queued, "prompt", message="Hello.")
    await api.call(queued, "follow_up", message="Keep this.")
    await api.call(shell, "bash", command="true")
    await api.call(visited, "prompt", message="Hello.", agent="old")
    await api.call(unrelated, "prompt", message="refund")
    unfinished = sorted([waiting, queued, shell, visited])

    with pytest.raises(CommandError, match=f"unfinished work in {', '.join(unfinished)}. Host it"):
        await retire("old")
    assert await status(api, waiting) == "awaiting_approval"
    assert (await retire("old", "--abort"))["aborted"] == unfinished

    assert {await status(api, session) for session in unfinished} == {"idle"}
    assert (await api.call(queued, "get_state"))["followUp"] == ["Keep this."]
    assert (await api.events(shell))[-1]["message"]["cancelled"]
    await until(lambda: is_status(api, unrelated, "awaiting_approval"))
    assert not [
        item for item in await raw.messages(api.nc, f"{api.namespace.upper()}_TURNS") if ".old." in item.subject
    ]


async def is_status(api, session, wanted):
    return await status(api, session) == wanted


async def test_a_prompt_that_races_with_a_retirement_is_reported_and_kept(api, hosting_old, retire, monkeypatch):
    async def not_noticed_yet(*_): ...

    monkeypatch.setattr("turnstream.api.commands.retirement.RetiredAgents.check", not_noticed_yet)
    monkeypatch.setattr("turnstream.cli.commands.doctor.processes._QUIET_S", 0)
    async with hosting_old():
        session = await api.create(agent="old")
    await retire("old")
    await api.call(session, "prompt", message="Hello.", requestId="late")

    findings = await services.check(Client(api.nc, api.namespace), None, is_local=False)

    assert [one.status for one in findings if one.check == "agent old" and session in one.detail] == ["warning"]
    async with hosting_old():
        assert await answer(api, session, requestId="late") == "old answers"


@pytest.mark.parametrize("name", ["odl", "*", "a.b c"])
async def test_an_unknown_name_is_refused_with_the_known_ones(api, retire, name):
    with pytest.raises(CommandError, match="The agents are: new"):
        await retire(name)
