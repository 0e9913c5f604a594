"""One queued input is dropped, edited or run."""

import pytest

from tests.engine.story import IMAGE, Story
from turnstream.engine.run import inputs
from turnstream.engine.views import state_views
from turnstream.protocol import commands as cmd
from turnstream.protocol.errors import CommandError


def refusal(story, command):
    before = story.state.seq
    with pytest.raises(CommandError) as refused:
        story.send(command)
    assert story.state.seq == before
    return refused.value.code


def test_only_the_named_inputs_are_dropped(story):
    first, second = story.user_steers("One."), story.user_follows_up("Two.")

    assert story.send(cmd.ClearQueue(input_ids=[])) == {"steering": [], "followUp": []}
    assert story.send(cmd.ClearQueue(input_ids=[second])) == {"steering": [], "followUp": ["Two."]}
    assert story.outcomes() == {second: "cleared"}
    assert refusal(story, cmd.ClearQueue(input_ids=[first, second])) == "conflict"


def test_an_edited_input_keeps_its_id_its_place_and_its_images(story):
    image = cmd.Image(data=IMAGE.data, mime_type=IMAGE.mime_type)
    first = story.send(cmd.Steer(message="Teh first.", images=[image]))["inputId"]
    story.user_steers("The second.")
    assert refusal(story, cmd.EditInput(input_id=first, message=" ")) == "invalid_request"

    story.send(cmd.EditInput(input_id=first, message="The first."))
    story.user_says("Go.")

    assert story.model_sees()[:3] == ["user: Go.", "user: The first.", "user: <image>"]
    assert first in story.state.run.unanswered
    assert refusal(story, cmd.EditInput(input_id=first, message="Too late.")) == "conflict"


@pytest.mark.parametrize("edited_during_the_hook", [False, True])
def test_an_edit_does_not_get_past_the_hooks(edited_during_the_hook):
    story = Story(hooks=frozenset({"user_prompt_submit"}))

    def screen(verdict=None):
        message = story.action.message
        story.advance(lambda step: inputs.screened(step, message, verdict or message))
        return message.text

    later = story.user_follows_up("Harmless.")
    story.user_says("Go.")
    screen()
    if not edited_during_the_hook:
        assert screen() == "Harmless."
    story.send(cmd.EditInput(input_id=later, message="Harmful."))
    if edited_during_the_hook:
        assert screen() == "Harmless."
    else:
        story.model_says("Gone.")

    assert screen("No.") == "Harmful."
    assert story.outcomes()[later] == "failed"


def test_an_input_that_an_abort_left_is_run_first_and_the_others_follow(story):
    story.user_says("Go.")
    steer, first, second = story.user_steers("Briefly."), story.user_follows_up("A."), story.user_follows_up("B.")
    assert refusal(story, cmd.RunInput(input_id=second)) == "busy"
    story.user_aborts()

    assert story.send(cmd.RunInput(input_id=second))["inputId"] == second
    story.work()
    assert story.model_sees()[-2:] == ["user: B.", "user: Briefly."]
    story.model_says("Done.")
    story.model_says("Done too.")

    assert [story.outcomes()[one] for one in (steer, first, second)] == ["completed"] * 3
    assert refusal(story, cmd.RunInput(input_id=second)) == "conflict"


def test_the_state_has_a_failure_for_as_long_as_it_can_be_retried(story):
    def failure():
        return state_views.session_state(story.state, "", None, None).failure

    story.user_says("Go.")
    story.model_fails("final")
    assert (failure().error_code, failure().error_message) == ("model_error", "It is final.")

    story.send(cmd.Retry())
    assert failure() is None
    story.work()
    story.model_says("Done.")
    assert failure() is None
