"""What a call is counted as, and what it costs."""

import asyncio

import pytest

from tests.providers.helpers import ANTHROPIC, CHAT, RESPONSES, Watched, body, chunk, request, user
from turnstream import ConfigError, Draft, Price, ProviderModel
from turnstream.protocol.messages import Usage
from turnstream.testing import ScriptedModel

COUNTS = {"prompt_tokens": 100, "completion_tokens": 5, "total_tokens": 105}
CACHED = COUNTS | {"prompt_tokens_details": {"cached_tokens": 60}}


@pytest.mark.parametrize(
    "last",
    [
        {"usage": CACHED},
        {"usage": COUNTS | {"prompt_cache_hit_tokens": 60}},
        {"usage": COUNTS | {"cached_tokens": 60}},
        {"usage": COUNTS | {"num_cached_tokens": 60}},
        {"usage": CACHED | {"cache_read_input_tokens": 60}},
        {"usage": COUNTS | {"prompt_tokens": 40, "cache_read_input_tokens": 60}},
        {"usage": COUNTS, "timings": {"cache_n": 60}},
        {"x_groq": {"usage": CACHED}},
        {"choices": [{"usage": CACHED}]},
    ],
)
async def test_cached_tokens_are_read_wherever_a_server_reports_them(caller, last):
    draft = await caller.ask(CHAT, {"raw": [chunk("stop", content="Hi."), last]})
    assert draft.usage == Usage(input=40, output=5, cache_read=60, total_tokens=105)


@pytest.mark.parametrize("name", ["cache_write_tokens", "cache_creation_tokens", "cache_creation_input_tokens"])
async def test_so_are_the_tokens_that_were_written_to_the_cache(caller, name):
    last = {"usage": COUNTS | {"prompt_tokens_details": {name: 60}}}
    draft = await caller.ask(CHAT, {"raw": [chunk("stop", content="Hi."), last]})
    assert draft.usage == Usage(input=40, output=5, cache_write=60, total_tokens=105)


def test_a_model_that_does_not_cache_the_field_gets_its_instructions_as_the_first_input():
    older, newer = (body(RESPONSES, request(system="Be brief."), id=name) for name in ("gpt-6.1", "gpt-6.2-sol"))

    assert older["instructions"] == "Be brief." and "instructions" not in newer
    assert newer["input"] == [{"type": "message", "role": "system", "content": "Be brief."}, *older["input"]]


@pytest.mark.parametrize("code", ["cmek_key_disabled", "organization_on_hold", "inference_geo_required"])
async def test_a_400_about_the_account_makes_the_model_unavailable(caller, code):
    refusal = {"error": {"type": "invalid_request_error", "message": "No.", "details": {"error_code": code}}}
    error = await caller.fail(ANTHROPIC, {"error": {"status": 400, "body": refusal}})
    assert (error.kind, error.unavailable) == ("final", True)


LONG = request(user("word " * 800), tools=[])


async def test_an_answer_that_is_stopped_counts_what_was_sent_and_streamed(caller, api):
    reply, draft = {"text": "x" * 4_000 + " more", "hold": "never", "usage": {"input": 900, "output": 1}}, Watched()
    call = asyncio.create_task(caller.ask(api, reply, asked=LONG, draft=draft, price={"input": 1, "output": 2}))
    await draft.published.wait()
    call.cancel()
    await asyncio.wait([call])

    usage = draft.usage
    assert usage.estimated and usage.input == (900 if api == ANTHROPIC else 1_000) and 1_000 <= usage.output <= 1_001
    assert usage.cost == pytest.approx((usage.input + 2 * usage.output) / 1_000_000)


@pytest.mark.parametrize(
    ("reply", "tokens"),
    [
        ({"error": {"status": 503}}, 0),
        ({"raw": [{"error": {"type": "server_error", "message": "Busy."}}]}, 0),
        ({"raw": [chunk()]}, 1_000),
        ({"raw": [chunk(content="word" * 10)]}, 1_010),
    ],
)
async def test_a_failed_call_counts_unless_the_server_said_that_it_did_not_serve_it(caller, reply, tokens):
    await caller.fail(CHAT, reply, asked=LONG, draft=(draft := Draft()))
    assert (draft.usage.total_tokens, draft.usage.estimated) == (tokens, bool(tokens))


async def test_a_provider_that_reports_nothing_is_estimated(caller):
    class Silent:
        async def answer(self, request, draft):
            await draft.say("word" * 10)

    await caller.providers.complete(ProviderModel(Silent()), LONG, draft := Draft())
    assert draft.usage == Usage(input=1_000, output=10, total_tokens=1_010, estimated=True)


async def test_a_scripts_usage_gets_its_total(caller):
    await caller.providers.complete(ScriptedModel(["Hi.", Usage(input=5_000, output=1)]), LONG, draft := Draft())
    assert draft.usage == Usage(input=5_000, output=1, total_tokens=5_001)


@pytest.mark.parametrize(
    ("usage", "millionths"),
    [
        (Usage(input=100, output=10), 120),
        (Usage(input=101, output=10), 1_210),
        (Usage(input=1, cache_read=100), 510),
        (Usage(input=1, cache_write=200), 20_100),
    ],
)
async def test_the_whole_prompt_chooses_the_tier_for_the_whole_call(caller, usage, millionths):
    tiers = [
        {"above_tokens": 200, "input": 100, "output": 200},
        {"above_tokens": 100, "input": 10, "output": 20, "cache_read": 5},
    ]
    model = ScriptedModel(["Hi.", usage], price={"input": 1, "output": 2, "tiers": tiers})
    await caller.providers.complete(model, LONG, draft := Draft())
    assert draft.usage.cost == millionths / 1_000_000


def test_two_tiers_cannot_begin_at_the_same_length():
    with pytest.raises(ConfigError, match="above_tokens"):
        Price(input=1, output=1, tiers=[{"above_tokens": 5, "input": 2, "output": 2}] * 2)
