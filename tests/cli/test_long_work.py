"""Waits, timers and sub-agents from the terminal."""

import pytest

from tests.cli.support import SHOP, call
from tests.support.waiting import until

pytestmark = pytest.mark.slow


def test_chat_asks_the_question_and_the_next_line_answers_it(cli):
    chat = cli("chat", stdin=f"{call('ask_user', question='Which size?', options=['S', 'M'])}\nM\n")

    assert "Question: Which size? (S / M)\nanswer> M\n" in chat.out
    assert "The ask_user tool returned: M" in chat.out


def test_chat_asks_the_question_and_the_approval_of_a_durable_tool(cli):
    chat = cli("chat", stdin=f"{call('settle')}\n7\ny\n")

    assert "Question: Which order?" in chat.out
    assert "The settle tool returned: refunded 7" in chat.out


async def test_a_wait_is_listed_and_resolved(cli, session):
    run = cli.start("run", "--session", session.id, call("ask_user", question="Which\x1b[2J?")).wait_for("Waiting")
    [wait] = [wait for wait in cli("waits", "--json").json_lines if wait["sessionId"] == session.id]
    assert f"turnstream resolve {session.id} {wait['waitId']}" in run.err
    assert f"{wait['waitId']}  question  Which\\u001b[2J?" in cli("waits", session.id).out

    assert "No wait 'w0' is open" in cli("resolve", session.id, "w0", "That.", status=1).err
    cli("resolve", session.id, wait["waitId"], "-", stdin="That.")
    assert "returned: That." in run.finish().out


async def test_a_timer_is_set_listed_and_cancelled(cli, session):
    due_at = cli("schedule", session.id, "nudge", "Any news?", "--after", "3d", "--json").json["dueAt"]
    [timer] = [timer for timer in cli("timers", "--json").json_lines if timer["sessionId"] == session.id]
    assert (timer["timerId"], timer["dueAt"], due_at - timer["time"]) == ("nudge", due_at, 3 * 86_400_000)
    assert "timer    nudge, due " in cli("show", session.id).out

    assert "No timer 'nuge' is set" in cli("unschedule", session.id, "nuge", status=1).err
    cli("unschedule", session.id, "nudge")
    assert (await session.get_state()).timers == []


async def test_a_childs_approval_is_listed_once_and_takes_other_arguments(cli, session):
    async def mirrored():
        return (await session.get_state()).pending_approvals

    await session.prompt(call("clerk", task=call("refund", order=7)))
    [approval] = await until(mirrored)
    assert [each["approvalId"] for each in cli("approvals", "--json").json_lines].count(approval.approval_id) == 1

    cli("approvals", session.id, "--allow", approval.approval_id, "--args", '{"order": 8}')
    result = await session.resume_pending()
    assert "refunded 8" in (result.text if result else (await session.messages())[-1].text)


def test_run_hosts_the_sub_agents_of_its_agent(alone):
    assert "Hello" in alone("run", "--config", SHOP, call("clerk", task="hello")).out


async def test_retry_says_when_there_is_nothing_to_retry(cli, session):
    assert "did not fail" in cli("retry", session.id, status=1).err
