"""A compaction counts all that is sent, and buys many turns."""

import pytest

from tests.engine.story import Story, blocks, call
from turnstream.engine import loop
from turnstream.engine.run.answers import Answer
from turnstream.protocol import events as ev
from turnstream.protocol.messages import ThinkingContent, Usage

WINDOW = 32_768


def work_through(story, turns, *, fixed, text, tokens_a_char, reports):
    """A long run of tool turns against a server that counts in its own way. Returns the overflows."""
    story.user_says("Work.")
    done = overflows = 0
    while story.state.run and done < turns:
        if story.state.summary:
            story.summary_is("Notes. " * 100) if story.summary_begins() else story.work()
        elif isinstance(story.action, loop.RunTools):
            story.tool_returns("a", text)
        elif (tokens := fixed + int(len("".join(story.model_sees())) * tokens_a_char)) > WINDOW:
            overflows += 1
            story.model_fails("overflow")
        else:
            done += 1
            story.model_says(call("a"), tokens=tokens if reports else 0, fixed_tokens=fixed)
    return overflows


@pytest.mark.parametrize(
    ("fixed", "text", "tokens_a_char", "reports"),
    [
        (12_000, "word " * 400, 0.25, True),
        (12_000, "word " * 400, 0.25, False),
        (20_000, "word " * 400, 0.25, False),
        (0, "漢字" * 250, 1, True),
        (12_000, "漢字" * 250, 0.8, False),
        (12_000, "7f3a" * 170, 0.75, True),
    ],
    ids=["counted", "uncounted", "mostly fixed", "chinese", "uncounted chinese", "denser than it looks"],
)
def test_each_compaction_buys_many_turns_and_nothing_overflows(fixed, text, tokens_a_char, reports):
    story = Story(context_window=WINDOW)

    assert work_through(story, 80, fixed=fixed, text=text, tokens_a_char=tokens_a_char, reports=reports) == 0
    assert 1 <= len(story.events(ev.CompactionEnd)) <= 8
    assert all(event.result for event in story.events(ev.CompactionEnd))


@pytest.mark.parametrize("shown", [True, False], ids=["shown thinking", "hidden thinking"])
def test_thinking_that_is_not_sent_back_brings_no_compaction(shown):
    story = Story(context_window=WINDOW, api="openai-chat")
    content = blocks([ThinkingContent(thinking="Hmm " * 12_000)] * shown + ["word " * 200])
    for _ in range(40):
        story.user_says("Why?")
        if story.state.summary:
            story.summary_begins()
            story.summary_is("Notes.")
        read = sum(len(message.text) for message in story.request()) // 4
        story.model_gives(Answer(content, Usage(input=read, output=12_250, total_tokens=read + 12_250)))

    assert not story.events(ev.CompactionEnd)


def test_a_fixed_part_that_leaves_no_room_is_named_and_costs_no_summary():
    story = Story(context_window=WINDOW)
    work_through(story, 80, fixed=29_000, text="word " * 400, tokens_a_char=0.25, reports=True)

    assert [event.result for event in story.events(ev.CompactionEnd)] == [None, None]
    assert "The instructions and tools take about 2" in story.events(ev.InputFinished)[0].error_message


def test_an_unchanged_fixed_part_is_logged_once(story):
    for _ in range(3):
        story.exchange("Hello.", fixed_tokens=500)

    assert sum(type(record).__name__ == "FixedPartMeasured" for record in story.records) == 1
    assert story.state.format == 1
