"""Steers, follow-ups and screening."""

import pytest
from msgspec.json import encode

from tests.engine.story import Story, call
from turnstream.engine.run import inputs
from turnstream.protocol import commands as cmd
from turnstream.protocol import events as ev
from turnstream.protocol.errors import CommandError


def test_a_steer_joins_after_the_whole_batch_just_after_its_removal(story):
    story.user_says("Go.")
    story.model_says(call("a"), call("b"))
    story.tool_returns("a", "A")
    story.user_steers("Faster.")
    story.tool_returns("b", "B")

    assert story.news().endswith("toolResult toolResult turn_end turn_start queue_update user")
    assert story.model_sees()[-3:] == ["result a: A", "result b: B", "user: Faster."]


def test_a_steer_in_the_last_moment_shares_its_prompts_answer(story):
    prompt, steer = story.user_says("Go."), story.user_steers("In French.")
    story.model_says("Yes.")
    story.model_says("Oui.")

    assert [(event.input_ids, event.text) for event in story.events(ev.InputFinished)] == [([prompt, steer], "Oui.")]


def test_a_follow_up_waits_for_tool_results_and_steers(story):
    story.user_says("Go.")
    story.user_follows_up("Later.")
    story.model_says(call("a"))
    story.tool_returns("a", "A")
    story.user_steers("Now.")
    story.model_says("One.")
    story.model_says("Two.")

    assert story.model_sees()[2:] == ["result a: A", "assistant: One.", "user: Now.", "assistant: Two.", "user: Later."]


@pytest.mark.parametrize(("mode", "joined"), [("all", 2), ("one-at-a-time", 1)])
@pytest.mark.parametrize("queue", [cmd.Steer, cmd.FollowUp])
def test_the_mode_says_how_many_join_and_equal_texts_are_not_confused(queue, mode, joined):
    story = Story(steering_mode=mode, follow_up_mode=mode)
    story.user_says("Go.")
    ids = [story.send(queue(message="Same."))["inputId"] for _ in range(2)]
    story.model_says("Yes.")

    assert story.model_sees().count("user: Same.") == joined
    assert story.events(ev.QueueUpdate)[-1].input_ids == ids[joined:]


def test_queueing_while_idle_starts_nothing_and_joins_the_next_run(story):
    story.user_steers("Briefly.")
    story.work()
    assert story.news() == "input_accepted queue_update"

    story.user_says("Go.")
    assert story.model_sees() == ["user: Go.", "user: Briefly."]


@pytest.mark.parametrize(
    ("queue", "status", "outcome"),
    [("keep", "idle", None), ("clear", "idle", "cleared"), ("continue", "running", None)],
)
def test_an_abort_never_uses_up_a_steer_and_does_with_it_as_told(story, queue, status, outcome):
    story.user_says("Go.")
    story.model_says(call("a"))
    steer = story.user_steers("Wait.")
    story.user_aborts(queue=queue)

    assert (story.status, story.outcomes().get(steer)) == (status, outcome)
    assert ("user: Wait." in story.model_sees()) == (queue == "continue")


def test_what_was_queued_behind_a_failure_is_answered_in_a_new_run(story):
    story.user_says("One.")
    story.user_follows_up("Two.")
    story.model_fails("final")
    story.model_says("Yes.")

    assert [event.outcome for event in story.events(ev.AgentSettled)] == ["failed", "completed"]


def test_input_during_a_retry_wait_is_kept_and_does_not_shorten_it(story):
    story.user_says("Go.")
    story.model_fails("transient")
    story.user_says("Also.", streaming_behavior="steer")
    assert story.status == "retrying"

    story.time_passes(2_000)
    assert story.model_sees() == ["user: Go.", "user: Also."]


def test_a_second_plain_prompt_is_busy(story):
    story.send(cmd.Prompt(message="One."))

    with pytest.raises(CommandError, match="A run is in progress"):
        story.send(cmd.Prompt(message="Two."))


def screen(story, verdict=None):
    message = story.action.message
    story.advance(lambda step: inputs.screened(step, message, verdict or message))


def test_a_blocked_steer_fails_alone():
    story = Story(hooks=frozenset({"user_prompt_submit"}))
    prompt = story.user_says("Go.")
    screen(story)
    steer = story.user_steers("Forbidden.")
    story.model_says("Yes.")
    screen(story, "No.")

    assert story.outcomes() == {steer: "failed", prompt: "completed"}
    assert "user: Forbidden." not in story.model_sees()


def test_an_answer_does_not_wait_for_a_follow_up_to_be_screened():
    story = Story(hooks=frozenset({"user_prompt_submit"}))
    prompt = story.user_says("Go.")
    screen(story)
    story.user_follows_up("Next.")
    story.model_says("Yes.")

    assert story.outcomes() == {prompt: "completed"}


def test_an_input_cleared_while_it_is_screened_is_finished_once():
    story = Story(hooks=frozenset({"user_prompt_submit"}))
    steer = story.user_steers("Never mind.")
    story.user_says("Go.")
    screen(story)
    story.send(cmd.ClearQueue())
    screen(story, "No.")

    assert [(event.input_ids, event.outcome) for event in story.events(ev.InputFinished)] == [([steer], "cleared")]


def test_a_queue_of_long_texts_is_shown_shortened_and_delivered_whole(story):
    for _ in range(10):
        story.user_steers("x" * 90_000)
    assert sum(map(len, story.events(ev.QueueUpdate)[-1].steering)) < 1.01 * inputs.QUEUE_TEXT_CHARS

    story.user_says("Go.")
    assert [len(message.text) for message in story.request()[1:]] == [90_000] * 10


def test_the_queues_are_bounded(story, monkeypatch):
    monkeypatch.setattr(inputs, "MAX_QUEUED_INPUTS", 2)
    story.user_steers("One.")
    story.user_follows_up("Two.")

    with pytest.raises(CommandError, match="at most 2 inputs"):
        story.user_steers("Three.")


@pytest.mark.parametrize(
    "heavy",
    [{"message": "😀" * 300}, {"message": "\x01" * 200}, {"message": "Hi.", "metadata": {"note": "x" * 1_200}}],
    ids=["wide characters", "escapes", "metadata"],
)
def test_the_room_of_the_queues_is_counted_in_bytes_of_whole_messages(story, monkeypatch, heavy):
    monkeypatch.setattr(inputs, "MAX_QUEUED_BYTES", 2_000)
    story.send(cmd.Steer(**heavy))

    with pytest.raises(CommandError, match="2,000 bytes"):
        story.send(cmd.FollowUp(**heavy))
    story.send(cmd.ClearQueue())
    story.send(cmd.FollowUp(**heavy))


def test_a_full_queue_is_filled_and_delivered_in_proportion_to_its_texts(story):
    texts = [f"{number:04} " * 1_000 for number in range(inputs.MAX_QUEUED_INPUTS)]
    costs = []
    for text in texts:
        logged = len(story.records)
        story.user_steers(text)
        costs.append(len(encode(story.records[logged:])))
    story.user_says("Go.")

    assert sum(costs[-100:]) < sum(costs[:100])
    assert len(encode(story.events(ev.QueueUpdate))) < sum(map(len, texts)) / 2
    assert [entry.message.text for entry in story.state.context[1:]] == texts


def test_an_update_of_a_long_queue_names_every_input_and_previews_the_first(story):
    story.user_says("Go.")
    ids = [story.user_follows_up(f"{number}{'x' * 1_000}") for number in range(150)]
    story.model_says("Yes.")

    update = story.events(ev.QueueUpdate)[-1]
    assert (update.input_ids, len(update.follow_up)) == (ids[1:], 149)
    assert update.follow_up[0].startswith("1xxx") and len(update.follow_up[0]) < 300
    assert update.follow_up[inputs.LONG_QUEUE :] == ["…"] * 49


@pytest.mark.parametrize("queues", [[cmd.Steer], [cmd.FollowUp], [cmd.Steer, cmd.FollowUp]])
def test_a_run_that_is_given_inputs_without_end_settles_and_the_next_takes_them_up(queues):
    story = Story(max_turns=4)
    story.user_says("Go.")
    for turn in range(12):
        story.send(queues[turn % len(queues)](message="More."))
        story.model_says("Yes.")
    story.model_says("Yes.")

    assert [event.outcome for event in story.events(ev.AgentSettled)] == ["completed"] * 4
    assert list(story.outcomes().values()) == ["completed"] * 13


def test_shell_output_during_a_run_joins_when_it_settles(story):
    story.user_says("Go.")
    story.model_says(call("a"))
    story.send(cmd.Bash(command="ls"))
    story.shell_prints("notes.txt")
    story.tool_returns("a", "A")
    assert "notes.txt" not in str(story.model_sees())

    story.model_says("Yes.")
    assert "notes.txt" in story.model_sees()[-1]
