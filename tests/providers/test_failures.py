"""How a server's errors are classified."""

import email.utils
import json
import time

import pytest

from tests.providers.helpers import ANTHROPIC, CHAT, PNG, answer, call, request, result, user
from turnstream.providers.dialects.failures import Failure
from turnstream.providers.dialects.negotiation import MAX_AMENDMENTS


def error(message="x", **fields):
    return {"error": {"message": message} | fields}


def gemini(code, status, message="x", **fields):
    return [error(message, code=code, status=status, **fields)]


def failure(status, body, headers=None):
    return Failure.from_body(json.dumps(body).encode(), status, headers)


CASES = {
    "overflow": [
        (400, error(type="too_many_prompt_tokens")),
        (429, error("Request too large (TPM): Limit 300, Requested 362", code="rate_limit_exceeded")),
        (400, error(code="context_length_exceeded")),
        (400, error("This model's MAXIMUM context length is 8192 tokens")),
        (400, error("Your input exceeds the context window of this model")),
        (400, error("Input tokens exceed the configured limit of 272000 tokens")),
        (400, error("prompt is too long: 130000 tokens > 128000 maximum", type="invalid_request_error")),
        (400, error("input length and `max_tokens` exceed context limit: 198157 + 21333 > 200000")),
        (413, error(type="request_too_large")),
        (413, "<html>Request Entity Too Large</html>"),
        (400, gemini(400, "INVALID_ARGUMENT", "The input token count (9) exceeds the maximum number allowed (8)")),
        (400, {"object": "error", "message": "This model's maximum context length is 4096 tokens", "code": 400}),
        (400, error(code=400, type="exceed_context_size_error")),
        (400, {"error": "prompt too long; exceeded max context length by 4 tokens"}),
        (400, error("This endpoint's maximum context length is 8192 tokens", code=400)),
        (400, error("Provider returned error", metadata={"raw": "prompt is too long"})),
        (400, {"message": "Input is too long for requested model."}),
        (400, error("This model's maximum prompt length is 131072 but the request contains 537812 tokens.")),
        (400, error("The input (9 tokens) is longer than the model's context length (8 tokens).")),
        (400, error("The decoder prompt (length 9) is longer than the maximum model length of 8.")),
        (400, error("prompt token count of 9 exceeds the limit of 8")),
        (500, error("Context size has been exceeded.", code=500, type="server_error")),
    ],
    "transient": [
        (400, error("The call does not fit the tool's schema", code="tool_use_failed")),
        (429, error("Rate limit reached (TPM): Limit 300, Used 290, Requested 62")),
        *[(status, {}) for status in (408, 409, 429, 500, 502, 503, 504, 529)],
        (429, error(code="rate_limit_exceeded")),
        (429, error(code="slow_down")),
        (429, {"message": "Too many tokens, please wait before trying again."}),
        (429, error("Your prompt is too long for this minute's budget")),
        (429, gemini(429, "RESOURCE_EXHAUSTED", "You exceeded your current quota, please check your billing details")),
        (429, error("You have hit your usage limit for this minute"), {"retry-after": "3"}),
        (503, error("Failed to load image model")),
        (402, error(), {"retry-after": "3"}),
        (400, error(), {"x-should-retry": "true"}),
    ],
    "rejected": [
        (400, error("Filtered", param="prompt")),
        (400, error("messages.0: 'the temperature in Oslo' is not allowed")),
        (500, error("Jinja Exception: this template has no tool role")),
        (400, error("Bad field, request id req_500_503", type="invalid_request_error")),
        (422, {"detail": [{"msg": "bad"}]}),
        (400, None),
        (400, error("messages.3.content.0: cannot read 'set max_tokens to 5'")),
        (500, error("image input is not supported - hint: you may need to provide the mmproj", type="server_error")),
        (404, error("No endpoints found that support image input", code=404)),
        (403, error('This model requires moderation. Your input was flagged for "violence"', code=403)),
    ],
    "final": [
        (400, error("Budget has been exceeded!", type="budget_exceeded")),
        (400, error("This organization has been disabled.", type="invalid_request_error")),
        (400, error("Not for this model", param="seed")),
        (400, error("temperature must be at most 1")),
        (400, error("The schema is too complex")),
        (400, {"error": "Incorrect API key"}),
        (400, {"error": "Model not found: m"}),
        (500, error("this requires --jinja")),
        *[(status, error()) for status in (301, 401, 402, 403, 404)],
        (429, error(type="insufficient_quota")),
        (429, error(code="credit_balance_exhausted")),
        (429, error(code="project_spend_limit_exceeded")),
        (429, error(code="organization_usage_limit_exceeded")),
        (429, error(type="rate_limit_error", details={"error_code": "enforced_spend_limit_reached"})),
        (400, error("You have reached your specified API usage limits.", type="invalid_request_error")),
        (400, error("Your credit balance is too low", type="invalid_request_error")),
        (429, gemini(429, "RESOURCE_EXHAUSTED", details=[{"violations": [{"quotaId": "RequestsPerDayPerProject"}]}])),
        (400, gemini(400, "INVALID_ARGUMENT", details=[{"reason": "API_KEY_INVALID"}])),
        (400, error(code="unsupported_parameter")),
        (429, error("Insufficient balance or no resource package. Please recharge.", code="1113")),
        (429, error(type="exceeded_current_quota_error")),
        (429, error(type="usage_limit_reached")),
        (400, error("tools.0.custom.input_schema: JSON schema is invalid", type="invalid_request_error")),
        (400, error("Invalid schema for function 'add'", code="invalid_function_parameters")),
        (400, error('"thinking.type.enabled" is not supported for this model', type="invalid_request_error")),
        (400, error("registry.ollama.ai/library/gemma3 does not support tools", type="api_error")),
        (400, error("gpt-9 is not a valid model ID", code=400)),
        (500, error(), {"x-should-retry": "false"}),
    ],
}


@pytest.mark.parametrize(("kind", "case"), [(kind, case) for kind, cases in CASES.items() for case in cases])
def test_status_and_code_come_before_wording(kind, case):
    assert failure(*case).verdict()[0] == kind


@pytest.mark.parametrize(
    ("headers", "wait_ms"),
    [
        ({"retry-after": "3"}, 3_000),
        ({"retry-after": "0.25"}, 250),
        ({"retry-after": "3", "retry-after-ms": "2500"}, 2_500),
        ({"retry-after": "3", "retry-after-ms": "soon"}, 3_000),
        ({"retry-after": "7200"}, 7_200_000),
        ({"retry-after": "Wed, 21 Oct 2015 07:28:00 GMT"}, 0),
        *[({"retry-after": text}, None) for text in ("", "soon", "-1", "nan", "inf", "1 Jan 99999999999 00:00 GMT")],
    ],
)
def test_retry_after_is_read_in_each_form(headers, wait_ms):
    assert failure(429, {}, headers).retry_after_ms() == wait_ms


def test_a_wait_may_be_a_date_or_in_the_body():
    date = email.utils.formatdate(time.time() + 3_600, usegmt=True)
    assert 3_500_000 < failure(429, {}, {"retry-after": date}).retry_after_ms() <= 3_600_000
    assert failure(429, gemini(429, "RESOURCE_EXHAUSTED", details=[{"retryDelay": "7s"}])).retry_after_ms() == 7_000


async def test_a_failed_call_is_made_once_and_carries_its_wait(caller, server, api):
    reply = {"error": {"status": 503, "body": error("Slow down"), "headers": {"Retry-After": "3"}}}
    failed = await caller.fail(api, reply)
    assert (failed.kind, failed.retry_after_ms, server.count) == ("transient", 3_000, 1)
    assert "status 503: Slow down. Try again" in str(failed)


WINDOW = "This model's maximum context length is 4096 tokens"


@pytest.mark.parametrize(
    "message",
    [
        "input length and `max_tokens` exceed context limit: 96 + 16384 > 4096",
        f"{WINDOW}. However, you requested 16480 tokens (46 in the messages, 50 in the functions, 16384 in the output)",
        f"{WINDOW}. However, you requested about 16480 tokens (96 of text input, 16384 in the output).",
        f"'max_tokens' is too large: 16384. {WINDOW} and your request has 96 input tokens (16384 > 4096 - 96).",
        "max_tokens: 16384 > 4000, which is the maximum allowed number of output tokens",
        "max_tokens is too large: 16384. This model supports at most 4000 completion tokens",
        "Invalid max_tokens value, the valid range of max_tokens is [1, 4000]",
        "`max_completion_tokens` must be less than or equal to `4000`",
        "max_tokens=16384 cannot be greater than max_model_len=max_total_tokens=4000.",
        "The maximum tokens you requested exceeds the model limit of 4000",
        "`inputs` tokens + `max_new_tokens` must be <= 4096. Given: 96 `inputs` tokens and 16384 `max_new_tokens`",
        "Requested token count exceeds the model's maximum context length of 4096 tokens. You requested a total of "
        "16480 tokens: 96 tokens from the input messages and 16384 tokens for the completion.",
    ],
)
async def test_a_huge_allowance_beside_a_small_prompt_is_lowered(caller, server, message):
    draft = await caller.ask(ANTHROPIC, {"error": {"status": 400, "body": error(message)}}, {"text": "Fits."})
    assert [sent["max_tokens"] for sent in server.requests] == [16_384, 4_000]
    assert draft.content()[0].text == "Fits."


@pytest.mark.parametrize(
    "prompt", ["at least 97 input tokens", "9 characters (more than 0 characters, the upper bound for 0 input tokens)"]
)
def test_an_allowance_beside_a_prompt_that_was_not_counted_becomes_a_quarter_of_the_window(prompt):
    message = f"{WINDOW}. However, you requested 4000 output tokens and your prompt contains {prompt}."
    assert failure(400, error(message)).allowance_that_fits() == 1_024


@pytest.mark.parametrize(("prompt", "attempts"), [(3_900, 1), (96, 2)])
async def test_the_allowance_is_only_ever_lowered_and_never_for_a_large_prompt(caller, server, prompt, attempts):
    reply = {"error": {"status": 400, "body": error(f"exceed context limit: {prompt} + 16384 > 4096")}}
    assert ((await caller.fail(CHAT, reply, reply, reply)).kind, server.count) == ("overflow", attempts)


async def test_a_server_that_keeps_asking_for_less_is_not_asked_for_ever(caller, server):
    replies = [{"error": {"status": 400, "body": error(f"max_tokens: 9 > {limit}")}} for limit in range(99, 0, -1)]
    assert ((await caller.fail(CHAT, *replies)).kind, server.count) == ("final", 1 + MAX_AMENDMENTS)


@pytest.mark.parametrize("status", [400, 500])
async def test_a_template_that_needs_roles_to_alternate_gets_them(caller, server, status):
    refusal = {"error": {"status": status, "body": error("Conversation roles must alternate user/assistant/...")}}
    asked = request(user("Notes."), user("Go."), answer(call("c")), result("c", "1"), user("Stop."), user(PNG))
    await caller.ask(CHAT, refusal, {"text": "Yes."}, asked=asked)
    sent = server.requests[-1]["messages"]
    assert [message["role"] for message in sent] == ["user", "assistant", "tool", "assistant", "user"]
    assert (sent[0]["content"], len(sent[-1]["content"])) == ("Notes.\n\nGo.", 2)

    await caller.fail(CHAT, refusal, asked=request(user("Hi.")))
    assert server.count == 3


@pytest.mark.parametrize(
    "body", ["<html>\x1b[2J\n" + "x" * 200_000, "[" * 60_000, '{"error": {"message": "\\ud83d"}}'], ids=len
)
async def test_any_error_body_gives_one_short_printable_line(caller, body):
    message = str(await caller.fail(CHAT, {"error": {"status": 502, "body": body}}))
    assert len(message) < 1_100
    assert message.isprintable()


async def test_a_document_in_place_of_a_stream_is_explained(caller):
    page = {"status": 200, "body": "<html>", "headers": {"content-type": "text/html"}}
    failed = await caller.fail(CHAT, {"error": page})
    assert (failed.kind, "base_url" in str(failed)) == ("final", True)
    assert (await caller.fail(CHAT, {"error": {"status": 200, "body": error(code=503)}})).kind == "transient"
