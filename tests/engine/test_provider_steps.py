"""What a provider's own tools did goes back to it, in a form that it takes."""

from tests.engine.story import call
from turnstream.engine.prompt.request import RequestBuilder
from turnstream.engine.prompt.size import measure
from turnstream.protocol.messages import Citation, ProviderStep, TextContent, ThinkingContent, parts_of

SEARCH = ProviderStep(name="search", data={"query": "ferry"}, call_id="s1", at=1)
FOUND = ProviderStep(name="found", data={"page": "21:40"}, result_of="s1", at=1)


def steps(messages):
    return [step.name for message in messages for step in getattr(message, "provider_steps", None) or ()]


def test_steps_keep_their_places_and_go_to_their_own_model_alone(story):
    story.exchange("One.", " ", "At 21:40.", provider_steps=[SEARCH, FOUND])
    story.user_says("Two.")

    assert [getattr(part, "name", "text") for part in parts_of(story.request()[1])] == ["search", "found", "text"]
    assert steps(story.request(model="other")) == []


def test_a_call_may_get_its_result_in_the_next_answer(story):
    story.user_says("One.")
    story.model_says("I look.", call("a"), provider_steps=[SEARCH])
    story.tool_returns("a", "Bergen")
    assert steps(story.request()) == ["search"]

    story.model_says("At 21:40.", provider_steps=[FOUND])
    story.user_says("Two.")
    assert steps(story.request()) == ["search", "found"]


def test_a_call_that_never_got_its_result_is_left_out_once_the_user_speaks(story):
    story.exchange("One.", "I look.", provider_steps=[SEARCH], stop_reason="paused")
    builder = RequestBuilder(story.target())
    assert steps(builder.build(story.state.context.copy())) == ["search"]

    story.user_aborts()
    story.user_says("Two.")
    assert steps(builder.build(story.state.context.copy())) == steps(story.request()) == []


def test_a_result_is_not_sent_without_its_call(story):
    story.exchange("One.", "At 21:40.", provider_steps=[FOUND])
    story.user_says("Two.")

    assert steps(story.request()) == []


def test_steps_that_the_provider_refuses_are_withheld_and_the_text_stays(story):
    story.exchange("One.", "At 21:40.", provider_steps=[SEARCH, FOUND])
    for question in ("Two.", "Three."):
        story.user_says(question)
        story.model_refuses(lambda messages: not steps(messages))

    assert steps(story.request()) == []
    assert "assistant: At 21:40." in story.model_sees()


def test_the_usage_of_a_search_is_not_taken_for_the_size_of_the_context(story):
    story.exchange("One.", "At 21:40.", provider_steps=[SEARCH, FOUND], tokens=400_000)

    assert measure(story.state, story.policy).total < 1_000
    assert "compaction_start" not in story.news()


def test_a_binding_is_the_same_for_a_worker_that_does_not_know_citations(story):
    story.exchange("One.", "At 21:40.")
    plain = RequestBuilder(story.target())
    plain.build(story.state.context)
    story = type(story)()
    story.exchange("One.", TextContent(text="At 21:40.", citations=[Citation(url="https://a.example")]))
    cited = RequestBuilder(story.target())
    cited.build(story.state.context)

    signed = [ThinkingContent(thinking="", thinking_signature="s")]
    assert cited.binding_of(signed) == plain.binding_of(signed)
