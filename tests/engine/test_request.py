"""What the model is sent."""

from msgspec.structs import replace

from tests.engine.story import IMAGE, Story, call
from turnstream.engine.prompt.request import RequestBuilder
from turnstream.protocol import commands as cmd
from turnstream.protocol import events as ev
from turnstream.protocol.limits import MAX_IMAGES
from turnstream.protocol.messages import ThinkingContent

THOUGHT = ThinkingContent(thinking="Hm.", thinking_signature="signed")


def think(story, question):
    story.user_says(question)
    builder = RequestBuilder(story.target())
    builder.build(story.state.context)
    story.model_says(THOUGHT, "Yes.", binding=builder.binding_of([THOUGHT]))


def test_only_a_reused_id_is_changed_and_in_the_same_way_on_every_request(story):
    story.user_says("Go.")
    story.model_says(call("a|b", "unknown"), call("x" * 100, "unknown"), call("fine", "unknown"))
    first = story.request()
    story.model_says(call("fine", "unknown"))

    ids = [message.tool_call_id for message in story.request() if message.role == "toolResult"]
    assert len(set(ids)) == 4
    assert ids[:3] == ["a|b", "x" * 100, "fine"]
    assert story.request()[: len(first)] == first


def test_nothing_empty_is_sent(story):
    story.policy = replace(story.policy, allows_incomplete=True)
    story.exchange("One.", " ", THOUGHT)
    story.user_says("Two.")
    story.model_says("", call("a"))
    story.tool_returns("a", "")

    assert story.model_sees() == ["user: One.", "user: Two.", "call a", "result a: (Empty.)"]


def test_an_answer_cut_off_by_length_stays(story):
    story.exchange("One.", "It was a dark and", stop_reason="length")
    story.user_says("Go on.")

    assert "assistant: It was a dark and" in story.model_sees()


def test_a_huge_result_is_logged_whole_and_shown_shortened():
    story = Story(context_window=1_000)
    story.user_says("Go.")
    story.model_says(call("a"))
    story.tool_returns("a", "é" * 100_000)

    assert len(story.events(ev.ToolExecutionEnd)[0].result.text) == 100_000
    assert len(story.request()[-1].text) < 2_000
    assert "characters left out" in story.request()[-1].text


def test_the_oldest_images_make_way_and_a_blind_model_gets_none(story):
    for _ in range(3):
        story.user_says("Look.", images=[IMAGE] * (MAX_IMAGES // 2))
        story.model_says("Nice.")

    assert story.model_sees().count("user: <image>") == MAX_IMAGES // 2
    assert story.model_sees()[1] == "user: [An image is left out here.]"
    assert "user: <image>" not in story.model_sees(images=False)


def test_images_make_way_in_large_steps_so_that_the_prefix_seldom_changes(story):
    changes, last = 0, []
    for _ in range(3 * MAX_IMAGES):
        story.user_says("Look.", images=[IMAGE])
        request = story.request()
        changes, last = changes + (request[: len(last)] != last), request
        assert story.model_sees()[-1] == "user: <image>"
        assert story.model_sees().count("user: <image>") <= MAX_IMAGES
        story.model_says("Nice.")

    assert changes == 4


def test_signed_thinking_goes_only_to_its_model_under_its_instructions(story):
    think(story, "One.")

    assert "thinking: Hm." in story.model_sees()
    for change in ({"model": "second"}, {"api": "openai-chat"}, {"preamble": "new tools"}, {"agent": "other"}):
        assert "thinking: Hm." not in story.model_sees(**change)


def test_a_compaction_drops_earlier_signed_thinking_and_not_later():
    story = Story(keep_recent_tokens=3)
    think(story, "One.")
    think(story, "Two.")
    story.send(cmd.Compact())
    story.summary_is("Notes.")
    think(story, "Three.")

    assert story.model_sees()[1:5] == ["user: Two.", "assistant: Yes.", "user: Three.", "thinking: Hm."]


def test_speakers_and_guests_are_named(story):
    story.user_says("Hi.", actor="Ann\nLee", agent="other")
    story.model_says("Hello.")

    assert story.model_sees()[:2] == ["user: [Ann Lee]: Hi.", "assistant: [The agent other answered:]\n"]
