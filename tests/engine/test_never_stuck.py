"""Whatever is in the history, a later short prompt is answered. A test's id ends with its seed."""

import random

import pytest

from tests.engine.story import IMAGE, Story, call
from turnstream.engine import loop
from turnstream.engine.prompt import transcript
from turnstream.protocol import commands as cmd
from turnstream.protocol import events as ev
from turnstream.protocol.wire import encode

POISON = "poison"
MOST_TRIES = 8


def tokens_in(messages):
    blocks = [block for message in messages for block in message.content]
    return sum(800 if block.type == "image" else len(encode(block)) // 3 for block in blocks)


class Against(Story):
    """A provider with this true window, which refuses any request that holds the poison."""

    def __init__(self, window, summariser, **policy):
        super().__init__(base_delay_ms=0, **policy)
        self.window, self.summariser = window, summariser

    def ask(self, question, *answers, result="Done.", **fields):
        """Run a prompt to its end, and return its outcome."""
        script, input_id = list(answers), self.user_says(question, **fields)
        for _ in range(60):
            if not self.state.run:
                return self.outcomes()[input_id]
            if self.state.summary:
                self.summarise()
            elif isinstance(self.action, loop.RunTools):
                self.tool_returns(self.state.run.open_calls[0].id, result)
            elif not self.action:
                self.work()
            elif (tokens := tokens_in(request := self.request())) > self.window:
                self.model_fails("overflow")
            elif POISON.encode() in encode(request):
                self.model_refuses(lambda trial: POISON.encode() not in encode(trial))
            else:
                self.model_says(*script.pop(0) if script else ["Yes."], tokens=tokens)
        raise AssertionError("the run goes round in circles")

    def summarise(self):
        if not (job := self.summary_begins()):
            self.work()
        elif self.summariser == "brief":
            self.summary_is(f"Notes on {POISON}." if POISON in transcript.transcript(job.entries) else "Notes.")
        elif self.summariser == "wordy":
            self.summary_is("word" * job.max_tokens)
        else:
            self.summary_fails(None if self.summariser == "cut off" else "rejected")

    def recovers(self):
        return any(self.ask("Hi.") == "completed" for _ in range(MOST_TRIES))


def random_story(chance):
    window = chance.choice([300, 2_000, 16_385])
    summariser = chance.choice(["brief", "brief", "wordy", "cut off", "refuses"])
    return Against(window, summariser, context_window=chance.choice([window, window * 2, 128_000]))


@pytest.mark.parametrize("seed", range(80))
def test_no_history_is_too_long_for_good(seed):
    chance = random.Random(seed)
    story = random_story(chance)

    def text():
        return "word " * int(story.window * chance.choice([0.01, 0.1, 0.4, 3]))

    for _ in range(chance.randint(1, 8)):
        batch = [call(f"c{number}", text=text()[:2_000]) for number in range(chance.randint(0, 4))]
        story.ask(text(), batch or [text()], [text()], result=text(), images=[IMAGE] * chance.choice([0, 0, 2]))

    assert story.recovers()
    assert story.recovers()


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("place", ["prompt", "answer", "arguments", "result", "shell", "summary"])
def test_no_entry_is_refused_for_good(place, seed):
    chance = random.Random(seed)
    story = random_story(chance)
    for _ in range(chance.randint(1, 3)):
        story.ask("Hello.")
    match place:
        case "prompt":
            story.ask(POISON)
        case "answer":
            story.ask("Say it.", [POISON])
        case "arguments":
            story.ask("Call it.", [call("c", text=POISON)])
        case "result":
            story.ask("Fetch it.", [call("c")], result=POISON)
        case "shell":
            story.send(cmd.Bash(command="cat"))
            story.shell_prints(POISON)
        case "summary":
            story.send(cmd.Rewind(seq=1, summarize=True))
            story.summary_is(POISON)

    assert story.recovers()
    assert any(event.message.error_kind == "rejected" for event in story.events(ev.TurnEnd))
    assert story.recovers()


def test_a_model_with_a_window_just_over_the_default_reserve_is_not_compacted_at_every_turn():
    story = Against(16_385, "brief", context_window=16_385)

    assert [story.ask("word " * 100) for _ in range(5)] == ["completed"] * 5
    assert not story.events(ev.CompactionStart)
