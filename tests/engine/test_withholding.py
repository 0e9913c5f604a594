"""What a provider refuses is left out only on evidence, and can come back."""

import itertools
import random

import pytest

from tests.engine.story import IMAGE, Story, call
from turnstream.engine.fold import fold
from turnstream.engine.prompt.suspects import CONFIRMATIONS, TRIALS
from turnstream.engine.prompt.transcript import transcript
from turnstream.protocol import commands as cmd
from turnstream.protocol import events as ev
from turnstream.protocol.messages import ImageContent, ThinkingContent
from turnstream.protocol.wire import encode

MAX_TRIALS = 2 + sum(TRIALS.values()) + 1 + CONFIRMATIONS + 1
BAD_IMAGE = ImageContent(data="UG9pc29u", mime_type="image/png")


def without(*words):
    return lambda messages: not any(word.encode() in encode(messages) for word in words)


def ask(story, takes, message="Hello.", **fields):
    """One run against a provider with this rule. Returns its outcome, and the number of trials."""
    input_id, trials = story.user_says(message, **fields), 0
    while story.state.run:
        if takes(story.request()):
            story.model_says("Yes.")
        else:
            trials += story.model_refuses(takes)
    return story.outcomes()[input_id], trials


def withheld(story):
    return [(event.what, event.seqs) for event in story.events(ev.ContextWithheld)]


def seqs_of(story, word):
    return [entry.seq for entry in story.state.context if word.encode() in encode(entry.message)]


@pytest.fixture
def poisoned(story):
    story.exchange("My name is Ann.")
    assert ask(story, without("Poison"), "Poison.") == ("failed", 0)
    assert ask(story, without("Poison")) == ("completed", 10)
    return story


def test_one_bad_message_is_left_out_and_nothing_else(poisoned):
    assert withheld(poisoned) == [("messages", seqs_of(poisoned, "Poison"))]
    assert poisoned.model_sees()[:4] == [
        "user: My name is Ann.",
        "assistant: Yes.",
        "user: [Messages are left out here: the provider kept refusing them.]",
        "user: Hello.",
    ]
    assert ask(poisoned, without("Poison")) == ("completed", 0)
    assert fold(poisoned.records).withheld == poisoned.state.withheld


def test_another_model_gets_everything_and_so_does_this_one_on_command(poisoned):
    assert "user: Poison." in poisoned.model_sees(model="second")
    poisoned.send(cmd.RestoreWithheld())
    assert "user: Poison." in poisoned.model_sees()


def test_restoring_a_session_that_nobody_refused_logs_nothing(story):
    before = story.exchange("Hello.")
    story.send(cmd.RestoreWithheld())

    assert (story.state.seq, story.state.format) == (before, 1)


def test_a_summary_is_not_made_from_what_is_withheld(poisoned):
    poisoned.exchange("word " * 20_000)
    poisoned.send(cmd.Compact())

    text = transcript(poisoned.summary_begins().entries)
    assert "Ann" in text
    assert "Poison" not in text
    poisoned.summary_is("Notes.")
    assert poisoned.state.withheld == ()


def test_a_gateway_that_refuses_everything_costs_one_trial_a_run_and_no_history(story):
    story.exchange("My name is Ann.")
    runs = [ask(story, lambda _: False, f"Mail {number}.") for number in range(9)]

    assert runs == [("failed", 0)] + [("failed", 1)] * 8
    assert story.model_sees() == ["user: My name is Ann.", "assistant: Yes.", *(f"user: Mail {n}." for n in range(9))]
    assert story.state.format == 1


@pytest.mark.parametrize("verdicts", [[False, True], [False, False, True], [False, True, True], [False] * 3 + [True]])
def test_a_gateway_that_fails_at_times_gets_nothing_withheld(story, verdicts):
    calls = itertools.cycle(verdicts)
    for _ in range(15):
        ask(story, lambda _: next(calls))

    assert withheld(story) == []


def test_the_input_that_awaits_its_answer_is_never_left_out(story):
    story.exchange("Hello.")

    assert [ask(story, without("Poison"), "Poison.")[0] for _ in range(3)] == ["failed"] * 3
    assert ask(story, without("Poison"))[0] == "completed"
    assert withheld(story) == [("messages", seqs_of(story, "Poison"))]


def test_a_bad_image_costs_neither_its_text_nor_other_images(story):
    for text, image in (("Good.", IMAGE), ("Bad.", BAD_IMAGE)):
        story.user_says(text, images=[image])
        story.model_says("Nice.")
    for _ in range(2):
        ask(story, without(BAD_IMAGE.data))

    assert withheld(story) == [("images", seqs_of(story, "Bad."))]
    assert {"user: Bad.", "user: <image>"} <= set(story.model_sees())


def test_bad_thinking_costs_no_message(story):
    story.exchange("One.", ThinkingContent(thinking="Hm.", thinking_signature="Poison"), "Two.")
    for _ in range(2):
        ask(story, without("Poison"))

    assert withheld(story) == [("thinking", seqs_of(story, "Poison"))]
    assert story.model_sees()[:2] == ["user: One.", "assistant: Two."]


@pytest.mark.parametrize(
    ("argument", "result", "kept"), [("Poison", "Found.", "user: Found."), ("fine", "Poison", "call a")]
)
def test_a_call_and_its_result_are_withheld_apart(story, argument, result, kept):
    story.user_says("Go.")
    story.model_says(call("a", text=argument))
    story.tool_returns("a", result)
    story.model_refuses(without("Poison"))

    assert ask(story, without("Poison"))[0] == "completed"
    assert withheld(story) == [("messages", seqs_of(story, "Poison"))]
    assert kept in story.model_sees()


@pytest.mark.parametrize(("what", "mark", "most"), [("messages", b"Mail", 12), ("images", IMAGE.data.encode(), 8)])
def test_a_limit_on_the_amount_costs_the_oldest_parts_in_large_steps(story, what, mark, most):
    def takes(messages):
        return encode(messages).count(mark) <= most

    images = [IMAGE] if what == "images" else []
    outcomes = [ask(story, takes, f"Mail {number:02}.", images=images)[0] for number in range(30)]

    assert outcomes.count("failed") == 1
    assert {kind for kind, _ in withheld(story)} == {what}
    assert len(withheld(story)) <= 6
    assert max(seq for _, seqs in withheld(story) for seq in seqs) < seqs_of(story, "Mail 26")[0]


@pytest.mark.parametrize("seed", range(12))
def test_old_culprits_are_found_with_bounded_trials(seed):
    chance, story = random.Random(seed), Story()
    count = chance.choice([1, 1, 2, 25])
    bad = chance.sample(range(50), count)
    for number in range(50):
        story.exchange("Poison." if number in bad else f"Fact {number}.")
    ask(story, without("Poison"))
    outcome, trials = ask(story, without("Poison"))

    assert outcome == "completed"
    assert trials <= MAX_TRIALS
    ((_, seqs),) = withheld(story)
    assert set(seqs) >= set(seqs_of(story, "Poison"))
    assert count > 1 or len(seqs) == 1
