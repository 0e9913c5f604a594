"""Inputs that a cap or a budget refused."""

import pytest
from msgspec.structs import replace

from tests.engine.story import Story, call
from turnstream.engine.fold import fold
from turnstream.engine.run.answers import Answer, Failure
from turnstream.protocol import commands as cmd

AT_THE_CAP = Answer(failure=Failure("final", "Over the cap.", code="budget_exceeded"))


def prompt(story, text):
    story.user_says(text)


def timer(story, text):
    story.send(cmd.Schedule(timer_id="t", message=text, after_s=1))
    story.time_passes(3_600_000)


@pytest.mark.parametrize("send", [prompt, timer])
def test_inputs_that_the_cap_refused_do_not_pile_up(send):
    story = Story()
    story.exchange("Hello.")
    for number in range(20):
        send(story, f"Refused {number}.")
        story.model_gives(AT_THE_CAP)
        assert len(story.state.context) == 4
    story.user_says("Now?")

    assert story.model_sees() == ["user: Hello.", "assistant: Yes.", "user: Now?"]
    assert fold(story.records) == story.state and story.state.format < 3


def test_of_a_queue_that_a_budget_refused_retry_takes_up_the_last():
    story = Story(session_tokens=10)
    story.user_says("Hello.")
    queued = [story.user_follows_up(f"Queued {number}.") for number in range(5)]
    story.model_says("Yes.", tokens=10)
    assert [story.outcomes()[one] for one in queued] == ["failed"] * 5

    story.policy = replace(story.policy, session_tokens=100)
    story.send(cmd.Retry())
    story.work()

    assert story.model_sees() == ["user: Hello.", "assistant: Yes.", "user: Queued 4."]


def test_an_input_that_the_model_had_begun_to_work_on_stays():
    story = Story()
    story.user_says("Look.")
    story.model_says(call("a"))
    story.user_steers("Refused.")
    story.tool_returns("a", "Seen.")
    story.model_gives(AT_THE_CAP)
    story.user_says("Go on.")

    assert story.model_sees() == ["user: Look.", "call a", "result a: Seen.", "user: Go on."]


def test_an_input_that_failed_for_another_reason_stays():
    story = Story()
    story.user_says("One.")
    story.model_fails("final")
    story.user_says("Two.")

    assert story.model_sees() == ["user: One.", "user: Two."]
