"""Whatever is lost or retried, and whenever a client looks, the changes that it is sent add up to the log's answer."""

import json
import random

import pytest

from turnstream.gateway.adapters import cursor
from turnstream.gateway.adapters.transcript import Transcript


def random_blocks(chance):
    """Few words and few ids, so that attempts often begin alike, and calls often share an id."""
    blocks = []
    for kind in chance.choices(["text", "thinking", "toolCall"], k=chance.randint(0, 3)):
        if kind == "toolCall":
            blocks.append(
                {"type": kind, "id": f"c{len(blocks)}", "name": "t", "arguments": {"n": chance.randint(1, 2)}}
            )
        else:
            blocks.append({"type": kind, kind: "".join(chance.choices("ab", k=chance.randint(1, 3)))})
    return blocks


def updates(blocks):
    for at, block in enumerate(blocks):
        kind = block["type"].lower()
        yield {"type": f"{kind}_start", "contentIndex": at, "id": block.get("id"), "toolName": "t"}
        for letter in block.get(kind) or json.dumps(block["arguments"]):
            yield {"type": f"{kind}_delta", "contentIndex": at, "delta": letter}
        yield {"type": f"{kind}_end", "contentIndex": at}


def random_run(chance, answers):
    yield {"type": "input_accepted", "message": {"role": "user", "inputId": "i", "content": []}}
    for answer in answers:
        attempts = [(random_blocks(chance), "error") for _ in range(chance.randint(0, 2))]
        for blocks, stop_reason in [*attempts, (answer, "stop")]:
            yield {"type": "message_start", "message": {"role": "assistant"}}
            arriving = list(updates(blocks))
            for update in arriving[: chance.choice([None, chance.randint(0, len(arriving))])]:
                yield {"type": "message_update", "assistantMessageEvent": update}
            yield {
                "type": "message_end",
                "message": {"role": "assistant", "content": blocks, "stopReason": stop_reason},
            }
    yield {"type": "input_finished", "inputIds": ["i"], "outcome": "completed"}


class Screen:
    def __init__(self):
        self.shown, self.open = {}, set()

    def show(self, change):
        match change:
            case cursor.Opened(piece):
                assert piece.id not in self.shown
                self.shown[piece.id] = ""
                self.open.add(piece.id)
            case cursor.Grew(piece, delta):
                assert delta and piece.id in self.open
                self.shown[piece.id] += delta
            case cursor.Closed(piece, call):
                self.open.remove(piece.id)
                if call:
                    self.shown[piece.id] = call.args
            case cursor.Withdrawn(_, pieces):
                assert not self.open
                for piece in pieces:
                    del self.shown[piece.id]


@pytest.mark.parametrize("first_seed", range(0, 1000, 250))
def test_the_changes_add_up_to_the_answer(first_seed):
    for seed in range(first_seed, first_seed + 250):
        chance, transcript, screen, position = random.Random(seed), Transcript(), Screen(), None
        answers, attention = [random_blocks(chance) for _ in range(3)], chance.choice([0, 0.3, 1])
        for event in random_run(chance, answers):
            place = {"after": transcript.seq} if event["type"] == "message_update" else {"seq": transcript.seq + 1}
            transcript.apply(event | place | {"time": 1})
            position = position or cursor.Cursor(transcript.current)
            if chance.random() < attention or transcript.current.ending:
                for change in position.advance():
                    screen.show(change)

        expected = [block.get("arguments") or block[block["type"]] for answer in answers for block in answer]
        assert (list(screen.shown.values()), screen.open) == (expected, set()), f"seed {seed}"
