"""The loop, its tool calls, aborts, retries and limits."""

import pytest

from tests.engine.story import Story, call
from turnstream.engine import loop
from turnstream.engine.run import nested
from turnstream.protocol import commands as cmd
from turnstream.protocol import events as ev
from turnstream.protocol.errors import CommandError
from turnstream.protocol.limits import MAX_CALL_DEPTH
from turnstream.protocol.messages import ToolCall


def test_a_prompt_joins_inside_its_turn_and_the_run_settles_once(story):
    story.exchange("Hi.", "Hello.", tokens=7)

    assert story.news() == (
        "input_accepted agent_start turn_start user assistant turn_end input_finished agent_end agent_settled"
    )
    [finished] = story.events(ev.InputFinished)
    assert (finished.outcome, finished.text, finished.usage.total_tokens) == ("completed", "Hello.", 7)


def test_calls_start_in_order_end_as_they_finish_and_are_answered_in_order(story):
    story.user_says("Go.")
    story.model_says(call("a"), call("b"))
    story.tool_returns("b", "B")
    story.tool_returns("a", "A")

    assert [event.tool_call_id for event in story.events(ev.ToolExecutionStart)] == ["a", "b"]
    assert [event.tool_call_id for event in story.events(ev.ToolExecutionEnd)] == ["b", "a"]
    assert story.model_sees() == ["user: Go.", "call a", "call b", "result a: A", "result b: B"]


@pytest.mark.parametrize(
    ("made", "stop_reason", "reason"),
    [
        (call("a", "unknown"), "toolUse", "no such tool"),
        (ToolCall(id="a", name="tool", arguments={}, invalid_arguments='{"path": "a'), "toolUse", '{"path": "a'),
        (call("a"), "length", "output limit"),
    ],
)
def test_a_call_that_cannot_run_gets_an_error_at_once_and_the_run_goes_on(story, made, stop_reason, reason):
    story.user_says("Go.")
    story.news()
    story.model_says(made, stop_reason=stop_reason)

    assert story.news() == "assistant tool_execution_start tool_execution_end toolResult turn_end turn_start"
    assert story.request()[-1].is_error
    assert reason in story.request()[-1].text


def test_calls_with_missing_or_repeated_ids_each_get_their_own_id_and_key(story):
    story.user_says("Go.")
    story.model_says(call(""), call("a"), call("a"), call("a/1"))

    assert len({one.id for one in story.state.run.open_calls} - {""}) == 4
    assert len({one.idempotency_key for one in story.state.run.open_calls}) == 4


def test_a_nested_call_has_its_parents_id_and_no_message_and_ends_with_its_parent(story):
    story.user_says("Go.")
    story.model_says(call("a"))
    story.commit(lambda step: nested.start(step, "a", "inner", {}))
    story.tool_returns("a", "A")

    ends = [(e.tool_call_id, e.parent_tool_call_id, e.is_error) for e in story.events(ev.ToolExecutionEnd)]
    assert ends == [("a/1", "a", True), ("a", None, False)]
    assert story.model_sees() == ["user: Go.", "call a", "result a: A"]


def test_nesting_is_bounded(story):
    story.user_says("Go.")
    story.model_says(call("a"))
    inner = story.state.run.calls["a"]
    for _ in range(MAX_CALL_DEPTH + 1):
        inner = story.commit(lambda step, parent=inner: nested.start(step, parent.id, "inner", {}))

    assert inner.startswith("Not run")


def test_an_aborted_answer_is_logged_and_never_sent_again(story):
    story.user_says("One.")
    story.user_aborts()
    story.user_says("Two.")

    answer = story.events(ev.TurnEnd)[0].message
    assert (answer.stop_reason, answer.text, answer.error_message) == ("aborted", "Half an ans", "Aborted.")
    assert story.model_sees() == ["user: One.", "user: Two."]


def test_an_abort_after_the_first_of_three_calls_answers_all_three_and_adds_an_empty_aborted_turn(story):
    story.user_says("Go.")
    story.model_says(call("a"), call("b"), call("c"))
    story.tool_returns("a", "A")
    story.news()
    story.user_aborts()

    assert story.news() == (
        "tool_execution_end tool_execution_end toolResult toolResult toolResult turn_end "
        "turn_start assistant turn_end agent_end input_finished agent_settled"
    )
    assert [message.is_error for message in story.request()[2:]] == [False, True, True]


def test_an_abort_before_any_worker_came_needs_no_worker(story):
    story.send(cmd.Prompt(message="Go."))
    story.send(cmd.Abort())

    assert story.news() == "input_accepted input_finished agent_settled"
    assert list(story.outcomes().values()) == ["aborted"]


def test_an_abort_for_an_earlier_run_leaves_this_one_alone(story):
    story.exchange("One.")
    story.user_says("Two.")
    story.send(cmd.Abort(run_id=story.events(ev.AgentSettled)[0].run_id))
    story.model_says("Yes.")

    assert list(story.outcomes().values()) == ["completed", "completed"]


def test_a_retry_waits_with_no_worker_and_its_success_follows_the_answer(story):
    story.user_says("Go.")
    story.news()
    story.model_fails("transient")
    assert story.news() == "assistant turn_end agent_end auto_retry_start"
    assert story.events(ev.AgentEnd)[0].will_retry

    story.time_passes(1_999)
    assert (story.status, story.state.claims) == ("retrying", {})
    story.time_passes(1)
    assert story.model_sees() == ["user: Go."]
    story.model_says("Yes.")
    assert story.news().startswith("agent_start turn_start assistant auto_retry_end turn_end")


def test_delays_double_and_a_restart_does_not_reset_the_count(story):
    story.user_says("Go.")
    for _ in range(4):
        story.news()
        story.model_fails("transient")
        story.crash_and_replay()
        story.time_passes(60_000)

    assert [(e.attempt, e.delay_ms) for e in story.events(ev.AutoRetryStart)] == [(1, 2_000), (2, 4_000), (3, 8_000)]
    assert story.news() == "assistant turn_end agent_end auto_retry_end input_finished agent_settled"
    assert story.events(ev.InputFinished)[0].error_code == "model_error"


def test_a_good_answer_resets_the_count(story):
    story.user_says("Go.")
    story.model_fails("transient")
    story.time_passes(2_000)
    story.model_says(call("a", "unknown"))
    story.model_fails("transient")

    assert [event.attempt for event in story.events(ev.AutoRetryStart)] == [1, 1]


def test_jitter_varies_the_delay_but_never_goes_below_retry_after():
    policy = Story(jitter=0.2).policy

    assert [policy.retry_delay_ms(1, None, chance) for chance in (0, 1)] == [1_600, 2_400]
    assert policy.retry_delay_ms(1, 3_000, 0) == 3_000


@pytest.mark.parametrize(("kind", "retry_after_ms"), [("final", None), ("rejected", None), ("transient", 7_200_000)])
def test_a_final_error_or_a_wait_of_hours_fails_the_input_at_once(story, kind, retry_after_ms):
    story.user_says("Go.")
    story.news()
    story.model_fails(kind, retry_after_ms)

    assert story.news() == "assistant turn_end agent_end input_finished agent_settled"
    assert story.events(ev.AgentSettled)[0].outcome == "failed"
    assert ("a wait of 7,200 s" in story.events(ev.InputFinished)[0].error_message) == bool(retry_after_ms)


@pytest.mark.parametrize(("command", "outcome"), [(cmd.AbortRetry(), "failed"), (cmd.Abort(), "aborted")])
def test_both_aborts_end_the_wait_and_only_abort_settles_as_aborted(story, command, outcome):
    story.user_says("Go.")
    story.model_fails("transient")
    story.news()
    story.send(command)

    assert story.news() == "auto_retry_end input_finished agent_settled"
    assert not story.events(ev.AutoRetryEnd)[0].success
    assert [(e.aborted, e.outcome) for e in story.events(ev.AgentSettled)] == [(outcome == "aborted", outcome)]


@pytest.mark.parametrize(
    ("limit", "code"),
    [
        ({"max_turns": 2}, "turn_limit"),
        ({"run_tokens": 20}, "budget_exceeded"),
        ({"session_tokens": 20}, "budget_exceeded"),
    ],
)
def test_a_model_that_loops_meets_a_limit(limit, code):
    story = Story(**limit)
    story.user_says("Go.")
    for _ in range(2):
        story.model_says(call("a", "unknown"), tokens=10)

    assert [event.error_code for event in story.events(ev.InputFinished)] == [code]
    story.user_says("Again.")
    assert (story.action == loop.CallModel()) == ("session_tokens" not in limit)


def test_an_answer_that_spends_the_budget_counts_and_what_is_queued_gets_a_run_of_its_own():
    story = Story(run_tokens=10)
    story.user_says("One.")
    story.user_follows_up("Two.")
    story.model_says("First.", tokens=50)
    story.model_says("Second.", tokens=50)

    assert [event.outcome for event in story.events(ev.AgentSettled)] == ["completed", "completed"]


def test_a_request_id_has_one_effect_and_one_body(story):
    first = story.send(cmd.Prompt(message="Go.", request_id="r"))

    assert story.send(cmd.Prompt(message="Go.", request_id="r", wait=True)) == first
    with pytest.raises(CommandError, match="another request"):
        story.send(cmd.Prompt(message="Stop.", request_id="r"))
    assert story.news() == "input_accepted"


def test_the_last_thousand_request_ids_are_remembered_and_no_more(story):
    for number in range(1_001):
        story.send(cmd.AbortRetry(request_id=str(number)))

    assert list(story.state.requests) == [str(number) for number in range(1, 1_001)]
