"""What a call is counted as, and what it costs."""

import pytest

from tests.providers.helpers import ANTHROPIC, CHAT, RESPONSES, body, chunk, request
from turnstream.protocol.messages import Usage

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
