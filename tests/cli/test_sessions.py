import asyncio
import signal

import pytest

from tests.cli.support import Cli, call
from tests.support.picky import picky_model
from tests.support.stack import caller, replica
from tests.support.waiting import until
from turnstream import Agent, CommandError


async def test_sessions_and_show_tell_what_is_there_and_keep_text_harmless(cli, session):
    await session.set_session_name("two\nlines\x1b[2J")
    key = (await session.get_state()).key
    table, shown = cli.start("sessions", "--key", key), cli.start("show", session.id)

    _, row = table.finish().out.splitlines()
    assert row.startswith(session.id)
    assert row.endswith("two lines\\u001b[2J")
    assert "> What is 2 + 3?\n→ add(a=2, b=3)\n← 5\n" in shown.finish().out
    assert "\x1b" not in shown.out


async def test_tail_goes_from_the_log_to_what_happens_next(cli, session):
    one, every = cli.start("tail", session.id, "--after", "2", "--json"), cli.start("tail")
    one.wait_for("agent_settled")
    every.wait_for("Following")
    seq = await session.append_entry("marker")

    for tail in (one, every):
        tail.wait_for("marker").popen.send_signal(signal.SIGINT)
        tail.finish(130)
    assert [event["seq"] for event in one.json_lines] == list(range(3, seq + 1))
    assert session.id in every.out


async def test_rate_logs_a_rating(cli, client, session):
    input_id = (await session.run("What is 2 + 3?")).input_id

    cli("rate", session.id, input_id, "-1", "--comment", "Too slow.", "--actor", "ann")

    [rated] = (await client.request("get_events", {"types": ["answer_rated"]}, session.id))["events"]
    assert (rated["inputId"], rated["score"], rated["comment"], rated["actor"]) == (input_id, -1, "Too slow.", "ann")


async def test_a_fork_has_the_history_and_outlives_its_deleted_parent(cli, client, session):
    history, head = await session.messages(), (await session.point()).seq
    fork = await client.open_session(cli("fork", session.id).out.strip())
    cli("delete", session.id)
    with pytest.raises(CommandError):
        await session.messages()
    assert await fork.messages() == history
    remains = cli("show", session.id, "--events", "--json").json
    assert (remains["type"], remains["head"]) == ("session_deleted", head + 1)  # It was closed first.


async def test_approvals_lists_what_waits_and_answers_it(cli, client, session):
    async def is_listed():
        return session.id in [info.session_id async for info in client.sessions(status="awaiting_approval")]

    await session.prompt(call("refund", order=7))
    await until(is_listed, what="the approval")
    [pending] = [each for each in cli("approvals", "--json").json_lines if each["sessionId"] == session.id]
    assert pending["args"] == {"order": 7}

    cli("approvals", session.id, "--deny", pending["approvalId"], "--actor", "ann", "--reason", "too late")
    [resolved] = [event for event in await session.events() if event.type == "approval_resolved"]
    assert (resolved.decision, resolved.actor, resolved.reason) == ("denied", "ann", "too late")


@pytest.mark.slow
async def test_what_is_withheld_is_told_and_can_be_restored(tmp_path, nats_url, namespace):
    def converse(session):
        with Cli(tmp_path, "--nats", nats_url, "--namespace", namespace) as cli:
            chat = cli.start("run", "--session", session, "Hello.").finish()
            assert f"turnstream restore-withheld {session}" in chat.out + chat.err
            shown = cli("show", session).out
            assert "withheld picky refuses the messages at seq" in shown
            assert "\ncost     0." in shown
            cli("restore-withheld", session)
            assert "withheld" not in cli("show", session, "--json").json["state"]

    agent = Agent(name="default", model=picky_model(id="picky", price={"input": 100, "output": 100}))
    async with replica(nats_url, namespace, agent), caller(nats_url, namespace) as api:
        session = await api.create()
        await api.call(session, "prompt", message="Poison.", wait=True)
        await asyncio.to_thread(converse, session)


async def test_set_changes_a_session_and_request_says_when_nothing_is_recorded(cli, session):
    cli("set", session.id, "--metadata", '{"tier": "gold"}', "--instructions", "Be brief.", "--agent", "default")
    state, answer = await session.get_state(), (await session.messages())[-1]

    assert (state.metadata, state.instructions) == ({"tier": "gold"}, "Be brief.")
    assert "record_requests" in cli.start("request", session.id, str(answer.seq)).finish(1).err
