"""A recorded request comes back exactly, whatever it holds and however it differs from the last."""

import json
import random

import msgspec
import pytest

from tests.engine.story import Story, check
from turnstream.engine import notes
from turnstream.engine.run import answers, recording
from turnstream.engine.run.answers import Answer
from turnstream.engine.state import State
from turnstream.protocol.messages import TextContent

WORDS = ["assistant", '"', "\\", "\\n", "\n", ". ", "},", "\0", "☃", "a long enough sentence", "x" * 60]


def answer(story, text, body):
    """Returns the seq of its message_end."""
    given = Answer(content=[TextContent(text=text)], request=body.encode())
    story.advance(lambda step: answers.finish(step, story.policy, given, check))
    return story.state.context[-1].seq


@pytest.mark.parametrize("seed", range(20))
def test_any_series_of_requests_is_restored_from_the_log_and_across_snapshots(seed):
    chance, story, sent, texts = random.Random(seed), Story(), {}, []

    def text():
        return "Say " + "".join(chance.choices(WORDS, k=chance.randint(0, 6)))

    for _ in range(15):
        texts += [text(), text()]
        story.user_says(texts[-2])
        quoted = [chance.choice([one, one, text() + one, one + text()]) for one in texts[chance.randint(0, 3) :]]
        body = json.dumps(quoted, ensure_ascii=chance.random() < 0.2) + chance.choice(["", text()])
        sent[answer(story, texts[-1], body)] = body
        story.state = msgspec.json.decode(msgspec.json.encode(story.state), type=State)

    assert {seq: recording.request_at(story.state_at(seq)) for seq in sent} == sent


def test_the_stored_form_stays_as_it_is():
    story = Story()
    story.user_says("The first prompt.")
    answer(story, "The first answer.", '{"system":"Be terse. Be kind.","said":["The first prompt."]}')
    story.user_says("Go.")
    answer(story, "Yes.", '{"system":"Be terse. Be kind.","said":["The first prompt.","The first answer.","Go."]}')

    assert [record.edits for record in story.records if isinstance(record, notes.RequestRecorded)] == [
        ['{"system":"Be terse. ', 'Be kind.","said":["', 6_000, '"]}'],
        [(0, 3), '","', 8_000, '","Go."]}'],
    ]
