"""What each dialect sends. `body` also checks every request against the vendor's rules."""

import json
import random
from typing import get_args

import msgspec
import pytest

from tests.providers.helpers import ADD, ANTHROPIC, CHAT, PNG, RESPONSES, answer, body, call, request, result, user
from tests.support.validators import validate
from turnstream.protocol.messages import ImageContent, ThinkingContent, ThinkingLevel
from turnstream.providers import named_model
from turnstream.providers.dialects.form import first_form
from turnstream.providers.dialects.history import encoded_turns

SIGNED = ThinkingContent(thinking="So.", thinking_signature="c2ln")
REASONING = ThinkingContent(thinking="", thinking_signature='{"id": "r", "summary": [], "encrypted_content": "x"}')
UNSIGNED = ThinkingContent(thinking="Hm.")
LOOP = [user("Go"), answer(call("c1"), call("c2")), result("c1", PNG), result("c2", "two", PNG, is_error=True)]


def random_turn(rng, number):
    def content():
        return rng.choices(
            ['"}]}\x00', "é", PNG, ImageContent(data="eA==", mime_type="image/bmp")], k=rng.randint(1, 3)
        )

    calls = [call(f"c{number}_{index}") for index in range(rng.randint(0, 3))]
    said = rng.choices(["Text", SIGNED, REASONING, UNSIGNED], k=rng.randint(0 if calls else 1, 3)) + calls
    rng.shuffle(said)
    results = [result(made.id, *content(), is_error=rng.random() < 0.3) for made in calls]
    return [answer(*said), *results, *[user(*content()) for _ in range(rng.randint(0 if calls else 1, 2))]]


def test_every_valid_history_is_accepted_and_the_memo_changes_nothing():
    for seed in range(40):
        rng, memo, turns, api = random.Random(seed), {}, [[user("Go")]], ANTHROPIC
        for number in range(12):
            if rng.random() < 0.2:
                turns[rng.randrange(len(turns))] = [user("A summary")]
            if rng.random() < 0.1:
                del turns[rng.randint(1, len(turns)) :]
            if rng.random() < 0.3:
                api = rng.choice([ANTHROPIC, CHAT, RESPONSES])
            turns.append(random_turn(rng, number))
            messages = [message for turn in turns for message in turn]
            fields = {
                "system": rng.choice(["", " ", "Be terse."]),
                "tools": rng.choice([[ADD], [ADD], []]),
                "thinking_level": rng.choice(get_args(ThinkingLevel)),
                "max_tokens": rng.choice([1, 1_024, 1_025, 16_384]),
            }
            assert body(api, request(*messages, memo=memo, **fields)) == body(api, request(*messages, **fields)), seed


def test_only_new_messages_are_encoded_and_dropped_ones_are_forgotten():
    encoded, memo = [], {}

    def items_of(turn):
        encoded.extend(turn)
        return [{"text": turn[0].text}]

    def encode(*messages):
        model = named_model("openai/gpt-4o")
        encoded_turns(model, request(*messages, memo=memo), first_form(model), items_of)

    messages = [user("one"), answer("two"), user("three")]
    encode(*messages[:1])
    encode(*messages)
    assert encoded == messages
    encode(user("four"))
    assert "three" not in repr(memo)


@pytest.mark.parametrize(
    "name",
    [
        *(f"anthropic/claude-{model}" for model in ("3-7-sonnet-20250219", "sonnet-4-20250514", "haiku-4-5-20251001")),
        *(f"anthropic/claude-{model}" for model in ("opus-4-6", "opus-4-7", "opus-5-5", "fable-5")),
        *("openai/gpt-4o", "openai/o3", "openai/gpt-5.6", "ollama/gpt-oss:20b"),
    ],
)
def test_named_models_are_asked_in_a_way_that_they_accept_at_every_level(name):
    model = named_model(name)
    for level in get_args(ThinkingLevel):
        sent = body(model.api, request(thinking_level=level), **model.model_dump(exclude={"api"}))
        assert bool(sent.keys() & {"thinking", "reasoning", "reasoning_effort"}) == (model.reasoning and level != "off")


def test_effort_is_the_nearest_that_the_model_takes():
    def effort(level, **settings):
        return body(CHAT, request(thinking_level=level), **settings).get("reasoning_effort")

    assert [effort(level) for level in ("off", "minimal", "medium", "max")] == [None, "low", "medium", "high"]
    wide = ("none", "low", "xhigh")
    assert [effort(level, efforts=wide) for level in ("off", "minimal", "max")] == ["none", "low", "xhigh"]
    assert effort("high", id="gpt-5.4") == "none"


def test_a_schema_is_sent_as_a_plain_object(api):
    tool = msgspec.structs.replace(ADD, schema={"anyOf": [{"required": ["a"]}], "title": "Kept"})
    assert '{"properties": {}, "title": "Kept", "required": ["a"], "type": "object"}' in json.dumps(
        body(api, request(tools=[tool]))
    )


def test_no_image_of_a_tool_result_is_lost(api):
    for tools in ([ADD], []):
        assert json.dumps(body(api, request(*LOOP, tools=tools))).count(PNG.data) == 2


def test_chat_sends_the_images_of_tool_results_after_the_whole_batch():
    roles = [message["role"] for message in body(CHAT, request(*LOOP, system="Be terse."))["messages"]]
    assert roles == ["system", "user", "assistant", "tool", "tool", "user"]


def test_chat_asks_for_usage_and_names_the_output_limit_as_configured():
    sent = body(CHAT, request(max_tokens=9))
    assert (sent["stream_options"], sent["max_completion_tokens"]) == ({"include_usage": True}, 9)
    assert body(CHAT, request(max_tokens=9), max_tokens_field="max_tokens")["max_tokens"] == 9


def test_gemini_takes_calls_that_another_model_made():
    first, second = body(CHAT, request(*LOOP), id="gemini-3-pro")["messages"][1]["tool_calls"]
    assert ("extra_content" in first, "extra_content" in second) == (True, False)


def test_responses_stores_nothing_and_never_truncates():
    sent = body(RESPONSES, request(thinking_level="high"))
    assert (sent["store"], sent["reasoning"]) == (False, {"effort": "high", "summary": "auto"})
    assert "truncation" not in sent


def test_anthropic_thinking_is_adaptive_or_has_a_budget_below_the_output_limit():
    asked = request(thinking_level="high", max_tokens=4_000)
    assert body(ANTHROPIC, asked, id="claude-opus-4-5")["thinking"] == {"type": "enabled", "budget_tokens": 3_000}
    assert body(ANTHROPIC, asked, id="claude-opus-5")["output_config"] == {"effort": "high"}
    assert body(ANTHROPIC, asked, thinking_mode="adaptive")["thinking"]["type"] == "adaptive"


@pytest.mark.parametrize(("opening", "thinks"), [([SIGNED], True), ([UNSIGNED], False), ([], False)])
def test_anthropic_thinking_with_a_budget_waits_for_a_tool_loop_that_began_without_it(opening, thinks):
    loop = [user("Go"), answer(*opening, call("c1")), result("c1", "1"), answer(call("c2")), result("c2", "2")]
    assert ("thinking" in body(ANTHROPIC, request(*loop, thinking_level="low"))) == thinks
    assert "thinking" in body(ANTHROPIC, request(*loop, answer("Done"), user("More"), thinking_level="low"))


def test_anthropic_requests_are_marked_for_caching_and_keep_their_prefix():
    def unmarked(sent):
        for message in sent["messages"]:
            message["content"][-1].pop("cache_control", None)
        return sent

    history = [user("One"), answer(SIGNED, "1"), *LOOP]
    before, after = (body(ANTHROPIC, request(*messages, system="Be terse.")) for messages in (history[:3], history))
    assert ["cache_control" in message["content"][-1] for message in after["messages"]] == [0, 0, 1, 0, 1]
    assert "cache_control" in after["system"][-1].keys() & after["tools"][-1].keys()
    assert unmarked(before) == unmarked(after) | {"messages": after["messages"][:3]}


@pytest.mark.parametrize(
    "messages",
    [LOOP[:3], [LOOP[0], LOOP[2]], [user(" ")], [user("Go"), answer("Hi")], LOOP + LOOP[1:]],
    ids=["no result", "no call", "blank", "prefill", "id twice"],
)
def test_the_validators_refuse_broken_histories(api, messages):
    with pytest.raises(AssertionError):
        body(api, request(*messages))


def test_the_validators_refuse_unknown_fields(api):
    with pytest.raises(AssertionError, match="top_k"):
        validate(api, body(api, request()) | {"top_k": 1})
