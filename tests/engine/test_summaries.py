"""Compactions and rewinds."""

import pytest

from tests.engine.story import Story, call
from turnstream.engine.prompt import transcript
from turnstream.engine.prompt.tokens import weight
from turnstream.engine.run import work
from turnstream.protocol import commands as cmd
from turnstream.protocol import events as ev
from turnstream.protocol.errors import CommandError

FULL = 120_000
LONG = "This prompt alone fills the tokens that are kept."
SUMMARY = "user: Summary of the conversation so far:\nNotes."


@pytest.fixture
def story():
    story = Story(keep_recent_tokens=10)
    story.exchange("One.")
    story.news()
    return story


def test_a_full_context_is_compacted_between_agent_end_and_settling(story):
    story.exchange(LONG, tokens=FULL)
    story.summary_is("Notes.", tokens=5)

    assert story.news().endswith("agent_end compaction_start compaction_end agent_settled")
    assert story.model_sees()[:3] == [SUMMARY, f"user: {LONG}", "assistant: Yes."]
    assert story.state.usage.total_tokens == FULL + 5


def test_usage_from_before_a_compaction_is_ignored(story):
    story.exchange(LONG, tokens=FULL)
    story.summary_is("Notes.")
    story.exchange(LONG)

    assert len(story.events(ev.CompactionStart)) == 1


@pytest.mark.parametrize("reported", [0, 100])
def test_with_no_usage_or_one_that_is_far_too_low_the_size_is_estimated(story, reported):
    story.user_says("Write.")
    story.model_says("word" * FULL, tokens=reported)

    assert story.status == "compacting"


def test_the_size_is_checked_before_a_prompt_starts(story):
    story.exchange(LONG, tokens=111_000)
    story.news()
    story.user_says("word" * 1_000)
    story.summary_is("Notes.")

    assert story.news() == "input_accepted compaction_start compaction_end agent_start turn_start user"


def test_a_compaction_between_turns_keeps_a_batch_whole_and_the_request_in_view(story):
    story.user_says("Count the files.")
    story.model_says(call("a"), call("b"), tokens=FULL)
    story.tool_returns("a", "A")
    story.tool_returns("b", LONG)
    story.summary_is("Notes.")

    assert story.news().endswith("turn_end compaction_start compaction_end turn_start")
    summary, *kept = story.model_sees()
    assert kept == ["call a", "call b", "result a: A", f"result b: {LONG}"]
    assert summary.endswith("Count the files.")


def test_a_second_compaction_covers_the_first_and_what_was_kept_with_it(story):
    story.exchange(LONG, "Kept.", tokens=FULL)
    story.summary_is("Old notes.")
    story.exchange(LONG, tokens=FULL)

    text = transcript.transcript(story.summary_begins().entries)
    assert text == f"Earlier summary: Old notes.\n\nUser: {LONG}\n\nAssistant: Kept."
    story.summary_is("Notes.")
    assert story.model_sees()[:2] == [SUMMARY, f"user: {LONG}"]


def test_input_during_the_last_compaction_gets_a_new_loop_before_settling(story):
    story.exchange(LONG, tokens=FULL)
    story.user_follows_up("Next.")
    story.news()
    story.summary_is("Notes.")

    assert story.news() == "compaction_end agent_start turn_start queue_update user"


def test_an_abort_in_the_last_compaction_settles_as_aborted_and_keeps_the_answer(story):
    story.exchange(LONG, tokens=FULL)
    story.summary_begins()
    story.send(cmd.Abort())

    assert story.events(ev.CompactionEnd)[0].aborted
    assert story.events(ev.AgentSettled)[-1].aborted
    assert (set(story.outcomes().values()), story.state.claims) == ({"completed"}, {})


def test_an_overflow_is_no_retry_and_a_second_in_a_row_fails_with_no_second_compaction(story):
    story.user_says(LONG)
    story.model_fails("overflow")
    story.summary_is("Notes.")
    assert story.news().endswith("agent_end compaction_start compaction_end agent_start turn_start")
    assert (story.events(ev.AgentEnd)[-1].will_retry, story.events(ev.CompactionEnd)[0].will_retry) == (False, True)

    story.model_fails("overflow")
    assert story.news() == "assistant turn_end agent_end compaction_end input_finished agent_settled"
    assert story.events(ev.InputFinished)[-1].error_code == "context_overflow"


def test_a_prompt_that_alone_overflows_fails_and_is_not_summarised_in_its_place():
    story = Story()
    story.user_says(LONG)
    story.model_fails("overflow")

    assert not story.summary_begins()
    assert "alone is too long" in story.events(ev.InputFinished)[0].error_message


def test_a_failed_summary_leaves_the_context_and_is_not_tried_again_in_that_run(story):
    story.user_says(LONG)
    story.model_says(call("a", "unknown"), tokens=FULL)
    story.summary_fails()
    story.model_says("Yes.", tokens=FULL)

    assert [event.error_message for event in story.events(ev.CompactionEnd)] == ["No summary."]
    assert (story.status, story.model_sees()[0]) == ("idle", "user: One.")


def test_summary_retries_are_bounded_hold_no_worker_and_finish_once(story):
    story.exchange(LONG)
    story.news()
    story.send(cmd.Compact())
    for _ in range(4):
        story.summary_fails("transient")
        assert not story.summary_begins()
        story.time_passes(60_000)

    retry = "summarization_retry_scheduled summarization_retry_attempt_start "
    assert story.news() == f"compaction_start {retry * 3}summarization_retry_finished compaction_end"


def test_a_summary_that_keeps_killing_its_workers_fails(story):
    story.exchange(LONG)
    story.send(cmd.Compact())
    while story.summary_begins():
        story.worker_dies("summary")

    assert f"{work.MAX_LOSSES} workers died" in story.events(ev.CompactionEnd)[0].error_message


def test_a_prompt_during_a_manual_compaction_starts_after_it_and_does_not_pay_for_it(story):
    story.exchange(LONG)
    story.send(cmd.Compact())
    story.user_says("Next.")
    assert story.action is None
    story.summary_is("Notes.", tokens=500)
    story.model_says("Yes.", tokens=7)

    assert story.events(ev.CompactionEnd)[0].run_id is None
    assert story.events(ev.InputFinished)[-1].usage.total_tokens == 7


def test_a_prompt_behind_a_manual_compaction_can_be_aborted_alone(story):
    story.send(cmd.Compact())
    run_id = story.send(cmd.Prompt(message="Next."))["runId"]
    story.send(cmd.Abort(run_id=run_id))

    assert [(event.type, event.run_id) for event in story.events()[-2:]] == [
        ("input_finished", run_id),
        ("agent_settled", run_id),
    ]
    assert story.status == "compacting"


@pytest.mark.parametrize("word", ["word ", "漢字"])
def test_the_summariser_is_never_asked_more_than_its_window_holds(story, word):
    story.exchange(word * 80_000)
    plan, sizes = transcript.Summarising(story.state.context, "x" * 9_000, window=1_000, max_tokens=4_000), []
    while not plan.done:
        sizes.append(weight(transcript.SYSTEM + plan.prompt()) // 4 + plan.max_tokens)
        plan.take_answer("word" * plan.max_tokens, "stop")

    assert max(sizes) <= 1_000
    assert len(sizes) <= transcript.MAX_PARTS + 1


@pytest.mark.parametrize(
    ("answer", "stop_reason"), [("Half", "length"), (" ", "stop"), ("Notes.", "toolUse"), ("word " * 500, "stop")]
)
def test_a_summary_is_used_only_if_it_is_whole_and_within_bounds(story, answer, stop_reason):
    plan = transcript.Summarising(story.state.context, "", window=1_000, max_tokens=250)

    with pytest.raises(transcript.Unusable):
        plan.take_answer(answer, stop_reason)


def test_text_in_a_dense_script_is_compacted_before_it_fills_the_window():
    story = Story(context_window=4_096)
    for _ in range(3):
        story.exchange("漢字" * 600)
    story.user_says("漢字" * 600)

    assert story.status == "compacting"


def test_a_rewind_reaches_behind_a_compaction_and_can_be_undone(story):
    first = story.state.seq
    story.exchange(LONG, tokens=FULL)
    story.summary_is("Notes.")
    second, compacted = story.state.seq, story.model_sees()

    story.send(cmd.Rewind(seq=first))
    assert story.model_sees()[:-1] == ["user: One.", "assistant: Yes."]
    story.send(cmd.Rewind(seq=second))
    assert story.model_sees() == compacted


def test_a_rewind_whose_summary_fails_changes_nothing(story):
    before = story.model_sees()
    story.send(cmd.Rewind(seq=1, summarize=True))
    story.summary_fails("final")

    assert (story.news(), story.model_sees()) == ("rewind_started rewind_failed", before)


def test_a_rewind_takes_only_boundaries(story):
    with pytest.raises(CommandError, match="not a boundary"):
        story.send(cmd.Rewind(seq=story.state.seq - 1))
