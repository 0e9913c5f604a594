"""Workers that die, guests that leave, approvals that wait."""

import pytest

from tests.engine.story import HOST, Story, call
from turnstream.engine import loop
from turnstream.engine.run import calls, nested, work
from turnstream.protocol import commands as cmd
from turnstream.protocol import events as ev
from turnstream.protocol.errors import CommandError

GUEST = cmd.GuestRef(name="visitor", token="t")


def test_a_half_streamed_answer_is_closed_and_asked_for_again(story):
    story.user_says("Go.")
    story.news()
    story.crash_and_replay()

    assert story.news() == "run_resumed assistant turn_end turn_start"
    assert story.model_sees() == ["user: Go."]


def test_a_replaced_worker_is_refused(story):
    story.user_says("Go.")
    holder = story.state.claims["turn"]
    story.crash_and_replay()

    with pytest.raises(work.Superseded):
        work.check_claim(story.state, "turn", holder)


def test_after_a_crash_only_an_interrupted_call_that_is_safe_runs_again_with_the_same_key(story):
    story.user_says("Go.")
    story.model_says(call("done"), call("safe"), call("once"))
    story.tool_returns("done", "Done.")
    story.commit(lambda step: calls.begin_once(step, "once"))
    before = story.state.run.calls["safe"]
    story.crash_and_replay()

    assert calls.runnable(story.state.run) == [before]
    assert story.state.run.calls["once"].result.text == calls.UNKNOWN_OUTCOME


def test_a_call_that_runs_again_repeats_neither_its_nested_calls_nor_its_entries(story):
    story.user_says("Go.")
    story.model_says(call("a"))
    for _ in range(2):
        inner = nested.Recall(story.state.run, story.state.run.calls["a"]).take("inner", {"n": 1})
        inner = inner or story.commit(lambda step: nested.start(step, "a", "inner", {"n": 1}))
        story.tool_returns(inner.id, "Inner.")
        story.commit(lambda step: calls.append_entry(step, "a", 0, ev.CustomEntry(custom_type="note")))
        story.crash_and_replay()

    assert inner.result.text == "Inner."
    assert (len(story.events(ev.ToolExecutionEnd)), len(story.events(ev.EntryAppended))) == (1, 1)


def test_a_run_that_keeps_killing_its_workers_fails_and_leaves_a_valid_history(story):
    story.user_says("Go.")
    story.model_says(call("a"))
    for _ in range(work.MAX_LOSSES):
        story.crash_and_replay()

    assert [event.error_code for event in story.events(ev.InputFinished)] == ["workers_lost"]
    assert "workers in a row died" in story.model_sees()[-1]


def test_a_queued_input_whose_screening_kills_every_worker_fails_in_the_end():
    story = Story(hooks=frozenset({"user_prompt_submit"}))
    story.user_says("Go.")
    deadly = story.user_follows_up("Deadly.")
    story.user_aborts(queue="continue")
    for _ in range(work.MAX_LOSSES):
        story.crash_and_replay()

    assert (story.outcomes()[deadly], story.status) == ("failed", "idle")


def test_a_shell_command_whose_worker_died_is_not_run_again(story):
    story.send(cmd.Bash(command="rm notes.txt"))
    story.claim("shell")
    story.crash_and_replay()

    assert not work.due(story.state)
    assert "outcome is unknown" in story.model_sees()[-1]


def test_a_run_whose_guest_left_waits_until_someone_answers_for_it(story):
    story.user_says("Go.", guest=GUEST)
    story.advance(loop.suspend)
    assert (story.status, work.unclaimed(story.state)) == ("awaiting_guest", [])
    with pytest.raises(CommandError, match="waits for its guest"):
        story.send(cmd.ResumePending())

    story.send(cmd.ResumePending(agent=HOST))
    story.work()
    story.model_says("Yes.")
    assert story.events(ev.TurnEnd)[0].message.agent == HOST


def test_a_guest_that_left_with_its_answer_does_not_hold_the_session_up():
    story = Story(keep_recent_tokens=0)
    story.user_says("Go.", guest=GUEST)
    story.guest_answers()
    story.model_says("Yes.", tokens=120_000)
    story.user_follows_up("Next.")
    story.summary_is("Notes.")
    story.advance(loop.suspend)
    story.model_says("Yes.")

    assert [event.message.agent for event in story.events(ev.TurnEnd)] == ["visitor", HOST]


def test_the_hook_of_a_guest_with_no_worker_does_not_hold_the_session_up():
    story = Story(hooks=frozenset({"run_end"}))
    story.user_says("One.", agent="other")
    story.worker_dies()
    story.send(cmd.Abort())
    story.user_says("Two.")
    assert (story.agent, story.action) == (HOST, loop.CallModel())

    story.model_says("Yes.")
    assert (story.action.hook.agent, story.action.hook.outcome) == (HOST, "completed")
    story.advance()
    story.work()
    assert (story.action.hook.agent, story.action.hook.outcome) == ("other", "aborted")


def test_an_advisory_hook_that_kills_its_worker_is_not_fired_again():
    story = Story(hooks=frozenset({"session_end"}))
    story.send(cmd.Close())
    story.work()
    assert story.action.hook.hook == "session_end"

    story.send(cmd.Close())
    story.crash_and_replay()
    assert (story.action, work.due(story.state)) == (None, [])


@pytest.fixture
def approval(story):
    story.user_says("Go.")
    story.model_says(call("a"), call("b"))
    approval_id = story.tool_asks("a", timeout_s=60)
    story.tool_returns("b", "B")
    return approval_id


def test_an_approval_holds_no_worker_and_outlasts_a_restart_and_a_newer_message(story, approval):
    story.crash_and_replay()
    story.user_says("Hello?", streaming_behavior="steer")
    assert (story.status, story.state.claims) == ("awaiting_approval", {})
    assert [item.lane for item in work.unclaimed(story.state)] == ["wait"]

    for _ in range(2):
        story.send(cmd.Approve(approval_id=approval, allow=True))
    story.work()
    story.tool_returns("a", "A")
    assert story.model_sees()[-3:] == ["result a: A", "result b: B", "user: Hello?"]
    assert len(story.events(ev.ApprovalResolved)) == 1


def test_resume_pending_only_joins_a_run_that_awaits_approval(story, approval):
    assert story.send(cmd.ResumePending(agent="other"))["pending"]
    assert story.state.run.agent == HOST


@pytest.mark.parametrize(
    ("ending", "decision"),
    [
        (lambda story, id: story.send(cmd.Approve(approval_id=id, allow=False)), "denied"),
        (lambda story, id: story.time_passes(60_000), "expired"),
        (lambda story, id: story.send(cmd.Abort()), "aborted"),
        (lambda story, id: story.send(cmd.Close()), "aborted"),
    ],
)
def test_an_approval_that_is_not_given_is_closed_with_a_result_for_the_model(story, approval, ending, decision):
    ending(story, approval)
    story.work()

    assert [event.decision for event in story.events(ev.ApprovalResolved)] == [decision]
    refusal, kept = story.model_sees()[-2:]
    assert (decision in refusal, kept) == (True, "result b: B")
    with pytest.raises(CommandError, match=f"it was {decision}"):
        story.send(cmd.Approve(approval_id=approval, allow=True))


def test_the_prompt_of_a_call_whose_worker_died_is_counted_once_by_an_estimate():
    story = Story()
    story.user_says("word " * 800)
    story.crash_and_replay()
    story.model_says("Done.", tokens=7)

    [finished] = story.events(ev.InputFinished)
    assert finished.usage.estimated and 1_007 <= finished.usage.input < 1_020
