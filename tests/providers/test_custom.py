"""A provider of the user's own, with the slips that its author may make."""

import msgspec
import pytest

from tests.providers.helpers import request
from turnstream import Draft, ModelError, ProviderModel
from turnstream.protocol.messages import Citation, ProviderStep, TextContent, ThinkingContent, ToolCall, Usage
from turnstream.providers import Providers


async def ask(act, draft):
    class Own:
        async def answer(self, request, draft):
            return act(draft)

    await Providers().complete(ProviderModel(Own(), price={"input": 1, "output": 2}), request(), draft)


def reports(usage):
    return lambda draft: setattr(draft, "usage", usage)


def raises(kind, *args, **fields):
    def act(draft):
        raise kind(*args, **fields)

    return act


async def test_usage_gets_its_total_and_its_cost():
    await ask(reports(Usage(input=1_000, output=500)), draft := Draft())
    assert draft.usage == Usage(input=1_000, output=500, total_tokens=1_500, cost=0.002)


@pytest.mark.parametrize(
    ("act", "kind", "words"),
    [
        (lambda draft: "Hello.", "final", "draft.say"),
        (reports(Usage(input=None)), "final", "input"),
        (raises(ModelError, "temporary", "Down."), "final", "kind is one of"),
        (raises(ConnectionResetError, "Reset."), "transient", "Reset"),
    ],
)
async def test_a_slip_fails_the_call_and_leaves_nothing_that_a_log_could_not_hold(act, kind, words):
    with pytest.raises(ModelError, match=words) as caught:
        await ask(act, draft := Draft())
    assert caught.value.kind == kind and msgspec.json.decode(msgspec.json.encode(draft.usage), type=Usage).cost >= 0


def test_a_wait_is_a_whole_number_of_milliseconds():
    assert repr(ModelError("transient", "Later.", retry_after_ms=1500.5).retry_after_ms) == "1501"


async def test_a_wrapper_passes_on_all_that_the_parts_of_an_answer_carry():
    parts = [
        ThinkingContent(thinking="", thinking_signature="opaque", redacted=True),
        ProviderStep(name="search", data={"query": "ferry"}, at=1, call_id="s"),
        TextContent(text="I look.", commentary=True),
        TextContent(text="At 21.", citations=[Citation(url="https://a.example")], text_signature="[]"),
        ToolCall(id="c", name="add", arguments={"a": 1}, thought_signature="signed"),
    ]
    draft = Draft()
    for part in parts:
        await draft.add(part)
    assert draft.parts() == parts
