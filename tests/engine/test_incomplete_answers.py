"""An answer that is cut off, refused, empty or paused does not pass for a whole one."""

import pytest
from msgspec.structs import replace

from tests.engine.family import Family
from tests.engine.story import Story, call
from turnstream.protocol import commands as cmd
from turnstream.protocol import events as ev
from turnstream.protocol.messages import Citation, TextContent, ThinkingContent

THOUGHT = ThinkingContent(thinking="Hm.")
INCOMPLETE = [
    ("It was a dark and", "length", "cut off by the output limit"),
    (THOUGHT, "length", "before it answered"),
    ("I cannot help.", "refused", "The model refused: I cannot help."),
]


@pytest.mark.parametrize(("said", "reason", "words"), INCOMPLETE)
def test_it_fails_its_input_and_the_session_goes_on(story, said, reason, words):
    story.exchange("One.", said, stop_reason=reason)
    story.exchange("Two.", "Yes.")

    first, second = story.events(ev.InputFinished)
    assert (first.outcome, first.incomplete, first.text) == ("failed", reason, None)
    assert words in first.error_message
    assert (second.outcome, second.incomplete) == ("completed", None)
    assert story.state.format == 1


@pytest.mark.parametrize(("said", "reason"), [("Half", "length"), ("No.", "refused"), ("", "empty")])
def test_an_agent_that_allows_it_gets_it_marked(said, reason):
    story = Story(allows_incomplete=True)
    story.exchange("One.", said, stop_reason="stop" if reason == "empty" else reason)

    [finished] = story.events(ev.InputFinished)
    assert (finished.outcome, finished.incomplete, finished.text) == ("completed", reason, said)


def test_a_retry_asks_for_the_whole_answer_and_not_for_its_rest(story):
    story.exchange("One.", "It was a dark and", stop_reason="length")
    story.send(cmd.Retry())
    story.work()
    assert story.model_sees() == ["user: One."]

    story.model_says("It was night.")
    story.user_says("Two.")
    assert story.model_sees() == ["user: One.", "assistant: It was night.", "user: Two."]


def test_a_model_that_says_nothing_is_told_so_once(story):
    story.exchange("One.", THOUGHT, " ")
    story.time_passes(0)
    assert story.model_sees() == ["user: One.", "user: Your answer had no text. Give your answer now."]

    story.model_says()
    [finished] = story.events(ev.InputFinished)
    assert (finished.outcome, finished.incomplete) == ("failed", "empty")


def test_an_answer_at_the_second_attempt_is_whole(story):
    story.exchange("One.", THOUGHT)
    story.time_passes(0)
    story.model_says("Yes.")

    [finished] = story.events(ev.InputFinished)
    assert (finished.text, finished.incomplete) == ("Yes.", None)


def test_a_paused_answer_goes_back_as_it_is_and_another_model_is_asked_to_go_on(story):
    story.exchange("One.", "I will look.", stop_reason="paused")
    assert story.model_sees() == ["user: One.", "assistant: I will look."]
    assert story.model_sees(model="other")[-1] == "user: Continue."

    story.model_says("It is 42.")
    assert [finished.text for finished in story.events(ev.InputFinished)] == ["It is 42."]
    assert story.state.format == 3


def test_pauses_count_as_turns():
    story = Story(max_turns=2)
    story.exchange("One.", "Wait.", stop_reason="paused")
    story.model_says("Wait.", stop_reason="paused")

    assert story.events(ev.InputFinished)[0].error_code == "turn_limit"


def test_commentary_is_no_part_of_the_result(story):
    story.user_says("One.")
    story.model_says(TextContent(text="I look.", commentary=True), call("a"))
    story.tool_returns("a", "42")
    story.model_says(TextContent(text="I have it.", commentary=True), "42")

    assert story.events(ev.InputFinished)[0].text == "42"
    assert story.state.format == 1


@pytest.mark.parametrize(
    ("allowed", "said", "reason", "told"),
    [
        (False, "The lease, the", "length", "did not finish. It failed: The answer was cut off"),
        (True, "The lease, the", "length", "The lease, the\n[The answer was cut off by the output limit.]"),
        (
            False,
            TextContent(text="21", citations=[Citation(url="https://a.example")]),
            "stop",
            "21\n[Source: https://a.",
        ),
    ],
)
def test_a_parent_is_told_of_a_cut_and_of_sources(allowed, said, reason, told):
    family = Family()
    family.parent.user_says("Go.")
    family.parent.model_says(call("a", "helper"))
    child = family.hand_over(family.parent, "a", background=False)
    child.policy = replace(child.policy, allows_incomplete=allowed)
    child.model_says(said, stop_reason=reason)
    family.deliver()

    assert told in family.parent.model_sees()[-1]
