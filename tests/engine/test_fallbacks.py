"""Which of an agent's models a run asks first."""

import pytest
from msgspec.structs import replace

from tests.engine.story import Story, call
from turnstream.engine.policy import in_asking_order
from turnstream.engine.run.answers import Answer, Failure

SPARE = ("anthropic-messages", "spare")


def order(story):
    spare = replace(story.policy, model="spare", context_window=8_000)
    choices = in_asking_order(story.state, [(story.policy, "main"), (spare, "spare")])
    return [(model, policy.context_window) for policy, model in choices]


def test_a_run_stays_on_its_fallback_without_compacting_for_it_and_the_next_run_does_not():
    story = Story()
    story.user_says("Hi.")
    assert order(story) == [("main", 128_000), ("spare", 8_000)]

    story.model_says(call("a"), given_by=SPARE)
    assert order(story) == [("spare", 128_000), ("main", 128_000)]

    story.tool_returns("a", "Done.")
    story.model_says("Bye.", given_by=SPARE)
    story.user_says("Again.")
    assert order(story) == [("main", 128_000), ("spare", 8_000)]


@pytest.mark.parametrize(("kind", "first"), [("transient", ("main", 128_000)), ("overflow", ("spare", 8_000))])
def test_a_fallback_that_fails_is_left_but_one_that_overflows_is_compacted_for(kind, first):
    story = Story(keep_recent_tokens=1)
    story.user_says("Earlier. " * 100)
    story.model_says("Yes. " * 100)
    story.user_says("Hi.")

    story.model_gives(Answer(failure=Failure(kind, "No."), given_by=SPARE))

    assert order(story)[0] == first
