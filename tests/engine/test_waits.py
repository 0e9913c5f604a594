"""Calls that stay open, and what each command does to them."""

import pytest

from tests.engine.story import call
from turnstream.engine.run import work
from turnstream.engine.waiting import waits
from turnstream.protocol import commands as cmd
from turnstream.protocol import events as ev
from turnstream.protocol.errors import CommandError
from turnstream.protocol.tools import Defer

KINDS = ["result", "client", "question"]


def waiting(story, kind="result", timeout_s=None):
    story.user_says("Go.")
    story.model_says(call("a"))
    return story.tool_defers("a", kind, timeout_s)


def refusal(story, command):
    before = len(story.records)
    with pytest.raises(CommandError) as caught:
        story.send(command)
    assert len(story.records) == before
    return caught.value.code


@pytest.mark.parametrize("kind", KINDS)
def test_a_wait_holds_no_worker_outlasts_a_crash_and_ends_with_its_result(story, kind):
    wait_id = waiting(story, kind)
    story.crash_and_replay()
    assert (story.status, story.state.claims, work.unclaimed(story.state)) == ("running", {}, [])

    story.send(cmd.Resolve(wait_id=wait_id, content="Shipped.", actor="warehouse"))
    story.work()

    assert story.model_sees()[-1] == "result a: Shipped."
    assert [(end.reason, end.actor) for end in story.events(ev.WaitEnded)] == [("resolved", "warehouse")]


def test_the_same_result_again_does_nothing_and_another_is_a_conflict(story):
    wait_id = waiting(story)
    story.send(cmd.Resolve(wait_id=wait_id, content="Shipped."))
    story.work()
    story.model_says("Done.")
    head = story.state.seq

    assert story.send(cmd.Resolve(wait_id=wait_id, content="Shipped.", actor="another")) == {"seq": head}
    assert refusal(story, cmd.Resolve(wait_id=wait_id, content="Lost.")) == "conflict"
    assert refusal(story, cmd.Resolve(wait_id=wait_id, content="Shipped.", is_error=True)) == "conflict"
    assert refusal(story, cmd.Resolve(wait_id="w0", content="Shipped.")) == "not_found"


def test_a_result_that_beats_its_wait_is_kept_through_a_crash(story):
    story.user_says("Go.")
    story.model_says(call("a"))
    story.send(cmd.Resolve(wait_id=story.wait_id("a"), content="Quick."))
    assert refusal(story, cmd.Resolve(wait_id=story.wait_id("a"), content="Other.")) == "conflict"
    story.crash_and_replay()

    story.tool_defers("a")

    assert story.model_sees()[-1] == "result a: Quick."


def test_a_deadline_passes_while_another_call_runs(story):
    story.user_says("Go.")
    story.model_says(call("a"), call("b"), call("slow"))
    wait_id, _ = story.tool_defers("a", timeout_s=60), story.tool_asks("b", timeout_s=30)
    assert "turn" in story.state.claims
    assert work.unclaimed(story.state) == [work.Due("wait", at_ms=story.now_ms + 30_000)]

    story.time_passes(60_000)

    assert [end.is_error for end in story.events(ev.ToolExecutionEnd)] == [True, True]
    assert refusal(story, cmd.Resolve(wait_id=wait_id, content="Late.")) == "conflict"


def test_the_next_message_answers_a_question_and_joins_as_a_steer(story):
    waiting(story, "question")

    input_id = story.user_says("Size M.")

    assert story.model_sees()[-2:] == ["result a: The user's answer is the next message.", "user: Size M."]
    story.model_says("Ordered.")
    assert story.outcomes()[input_id] == "completed"
    assert len(story.events(ev.AgentSettled)) == 1


def test_a_prompt_that_needs_a_run_of_its_own_is_told_how_to_answer_the_question(story):
    waiting(story, "question")

    with pytest.raises(CommandError, match="waits for the answer to a question") as caught:
        story.send(cmd.Prompt(message="M.", instructions="Be brief."))

    assert caught.value.code == "busy"


def test_a_question_does_not_hide_what_the_user_has_already_said(story):
    story.user_says("Go.")
    story.user_steers("Size M, by the way.")
    story.model_says(call("a"))

    story.tool_defers("a", "question")

    assert story.model_sees()[-1] == "user: Size M, by the way."


@pytest.mark.parametrize("kind", ["result", "client"])
def test_a_message_waits_behind_any_other_wait(story, kind):
    wait_id = waiting(story, kind)
    assert refusal(story, cmd.Prompt(message="Hello?")) == "busy"
    story.user_steers("Hello?")
    assert story.events(ev.WaitEnded) == []

    story.send(cmd.Resolve(wait_id=wait_id, content="Shipped."))
    story.work()

    assert story.model_sees()[-2:] == ["result a: Shipped.", "user: Hello?"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("command", [cmd.Abort(), cmd.Close(), cmd.Delete()], ids=repr)
def test_an_abort_a_close_and_a_delete_end_every_wait_with_no_worker(story, kind, command):
    wait_id = waiting(story, kind)

    story.send(command)

    assert [end.reason for end in story.events(ev.WaitEnded)] == ["aborted"]
    assert story.status == "idle"
    assert refusal(story, cmd.Resolve(wait_id=wait_id, content="Late.")) == "conflict"


@pytest.mark.parametrize("kind", KINDS)
def test_a_compaction_a_rewind_and_a_guest_are_refused_during_a_wait(story, kind):
    waiting(story, kind)

    for command in (cmd.Compact(), cmd.Rewind(seq=1), cmd.Prompt(message="Hi.", agent="other")):
        assert refusal(story, command) == "busy"
    assert not story.state.at_boundary  # So it cannot be forked here.


def test_an_approval_and_a_wait_do_not_take_each_others_answers(story):
    story.user_says("Go.")
    story.model_says(call("a"), call("b"))
    wait_id, approval_id = story.tool_defers("a"), story.tool_asks("b")

    assert refusal(story, cmd.Resolve(wait_id=approval_id, content="Yes.")) == "invalid_request"
    assert refusal(story, cmd.Approve(approval_id=wait_id, allow=True)) == "not_found"


def test_a_retry_goes_on_with_the_failed_run_and_repeats_no_call(story):
    input_id = story.user_says("Go.")
    assert refusal(story, cmd.Retry()) == "conflict"
    story.model_says(call("a"))
    story.tool_returns("a", "A")
    story.model_fails("final")
    story.crash_and_replay()

    assert story.send(cmd.Retry())["inputId"] == input_id
    story.work()
    assert story.model_sees() == ["user: Go.", "call a", "result a: A"]
    story.model_says("Done.")

    assert [(end.input_ids, end.outcome) for end in story.events(ev.InputFinished)] == [
        ([input_id], "failed"),
        ([input_id], "completed"),
    ]
    assert refusal(story, cmd.Retry()) == "conflict"


@pytest.mark.parametrize("since", ["run", "rewind"])
def test_a_failed_run_that_the_session_has_left_behind_cannot_be_retried(story, since):
    story.user_says("Go.")
    story.model_fails("final")

    story.exchange("Never mind.") if since == "run" else story.send(cmd.Rewind(seq=1))

    assert refusal(story, cmd.Retry()) == "conflict"


def test_the_data_of_a_sessions_open_waits_is_bounded(story, monkeypatch):
    monkeypatch.setattr(waits, "MAX_OPEN_WAITS_BYTES", 250)
    story.user_says("Go.")
    story.model_says(*(call(one) for one in "abc"))

    for one in "abc":
        story.advance(lambda step, one=one: waits.start(step, one, "result", {}, Defer(data="x" * 100), story.policy))

    [refused] = story.events(ev.ToolExecutionEnd)
    assert (refused.tool_call_id, refused.is_error, len(waits.waiting_calls(story.state))) == ("c", True, 2)
