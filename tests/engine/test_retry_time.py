"""Retries that are bounded by time, whatever their number."""

import pytest

from tests.engine.story import Story
from turnstream.protocol import commands as cmd
from turnstream.protocol import events as ev


@pytest.mark.parametrize("max_retries", [0, 100])
def test_a_run_is_retried_until_the_time_is_up_even_across_crashes(max_retries):
    story = Story(retry_for_ms=60_000, max_retries=max_retries)
    story.user_says("Go.")
    story.model_fails("transient")
    while story.state.run:
        story.crash_and_replay()
        story.time_passes(story.state.run.retry_at - story.now_ms)
        story.model_fails("transient")

    assert [event.delay_ms for event in story.events(ev.AutoRetryStart)] == [2_000, 4_000, 8_000, 16_000, 30_000]


def test_a_summary_is_retried_for_as_long():
    story = Story(retry_for_ms=10_000, max_retries=0, keep_recent_tokens=1)
    story.exchange("One.")
    story.send(cmd.Compact())
    story.summary_fails("transient")
    while story.state.summary:
        story.time_passes(story.state.summary.retry_at - story.now_ms)
        story.summary_fails("transient")

    assert [event.delay_ms for event in story.events(ev.SummarizationRetryScheduled)] == [2_000, 4_000, 4_000]


@pytest.mark.parametrize(
    ("kind", "wait_ms", "status"),
    [("transient", 900_000, "retrying"), ("transient", 4_000_000, "idle"), ("final", 0, "idle")],
)
def test_only_a_transient_failure_is_waited_out_and_only_within_the_time(kind, wait_ms, status):
    story = Story(retry_for_ms=3_600_000)
    story.user_says("Go.")
    story.model_fails(kind, wait_ms)

    assert story.status == status
