"""Pydantic AI's real model classes, against the scripted server.

These tests are slow because importing the SDKs of the vendors takes seconds.
"""

import asyncio
import json
import struct
import zlib

import pytest
from msgspec.structs import replace

from tests.providers.helpers import (
    ANTHROPIC,
    CHAT,
    PNG,
    RESPONSES,
    URL,
    USE,
    Watched,
    answer,
    call,
    chunk,
    claude_searches,
    request,
    result,
    user,
)
from tests.support.model_server import DIALECTS
from tests.support.pages import snippets
from turnstream import Agent, ModelError, ProviderModel
from turnstream.agents import Config
from turnstream.protocol.messages import AssistantMessage, Citation, Usage, text_of, with_parts
from turnstream.providers import Providers

pytestmark = pytest.mark.slow
KEY = "sk-hidden"


def their_model(api, server):
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    address = {"base_url": server.table(api)["base_url"], "api_key": KEY}
    if api == ANTHROPIC:
        return AnthropicModel("claude-opus-5", provider=AnthropicProvider(**address))
    if api == RESPONSES:
        return OpenAIResponsesModel("gpt-5.6", provider=OpenAIProvider(**address))
    return OpenAIChatModel("qwen3", provider=OpenAIProvider(**address))


@pytest.fixture
async def theirs(api, server):
    server.validate = lambda api, sent: None  # The form of its requests is Pydantic AI's business.
    async with their_model(api, server) as model:
        yield model


async def ask(model, asked=None, draft=None):
    draft = draft or Watched()
    await Providers().complete(model, asked or request(), draft)
    return draft


async def failure(model, **options):
    with pytest.raises(ModelError) as caught:
        await ask(model, **options)
    return caught.value


def refusal(status, message="No.", headers=None, **fields):
    return {"error": {"status": status, "body": {"error": {"message": message} | fields}, "headers": headers}}


async def test_thinking_text_and_calls_stream_and_go_back_with_their_signatures(theirs, server, api):
    model = ProviderModel(theirs, price={"input": 1, "output": 2}, headers={"x-team": "shop"})
    calls = [{"id": f"c{number}", "name": "add", "args": {"a": number}} for number in (1, 2)]
    server.script(
        {"thinking": "Let me see.", "text": "I add.", "tool_calls": calls, "usage": {"input": 9, "output": 4}}
    )
    draft = await ask(model, request(system="Be terse.", thinking_level="low"))

    thought, said, *made = content = draft.content()
    assert (thought.thinking, said.text, draft.stop_reason) == ("Let me see.", "I add.", "toolUse")
    assert [(one.id, one.name, one.arguments) for one in made] == [("c1", "add", {"a": 1}), ("c2", "add", {"a": 2})]
    assert [step[2] for step in draft.steps() if step[0] == "text_delta"] == ["I ", "add."]
    assert (draft.usage.input, draft.usage.output, draft.usage.cost) == (9, 4, 17e-6)
    assert "Be terse." in json.dumps(server.requests[0]) and "x-team: shop" in server.heads[0]

    fields = {"api": model.api, "model": model.id, "agent": "a", "usage": draft.usage, "timestamp": 0}
    earlier = AssistantMessage(content=content, stop_reason="toolUse", **fields)
    results = [result("c1", "one", PNG), result("c2", "broken", is_error=True)]
    server.script({"text": "Three."})
    assert (
        text_of((await ask(model, request(user("Hi"), earlier, *results, thinking_level="low"))).content()) == "Three."
    )
    sent = json.dumps(server.requests[1])
    assert all(part in sent for part in ("Let me see.", "one", PNG.data, "broken"))
    assert '"reasoning_content"' in sent if api == CHAT else '"c2ln"' in sent


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        (refusal(503), "transient"),
        (refusal(429), "transient"),
        ({"text": "Cut off here.", "cut": 1}, "transient"),
        ({"text": "Stalls here.", "hold": "for ever"}, "transient"),
        ({"raw": [": nothing\n\n"]}, "transient"),
        (refusal(400, "prompt is too long"), "overflow"),
        (refusal(400, "messages.0: not this"), "rejected"),
        (refusal(401, f"Wrong key {KEY}"), "final"),
        (refusal(404), "final"),
        (refusal(429, type="insufficient_quota"), "final"),
    ],
)
async def test_each_kind_of_error_is_told_apart_after_one_request(theirs, server, reply, kind):
    await ask(ProviderModel(theirs))  # The SDK is slow on its first call, which would count as a stall.
    server.script(reply)
    failed = await failure(ProviderModel(theirs, stall_timeout_s=0.3 if "hold" in reply else 60))
    assert (failed.kind, server.count, KEY in failed.message) == (kind, 2, False)


async def test_a_rate_limit_is_waited_out_and_a_refused_form_is_changed(theirs, server):
    too_many = refusal(400, "max_tokens: 16384 > 4000, which is the maximum")
    server.script(refusal(429, headers={"retry-after-ms": "1"}), too_many, {"text": "Long.", "stop": "length"})
    draft = await ask(ProviderModel(theirs), request(user("Go."), answer(call("a|b")), result("a|b", "1")))
    assert (text_of(draft.content()), draft.stop_reason) == ("Long.", "length")
    assert ": 4000" in json.dumps(server.requests[-1]) and "a|b" not in json.dumps(server.requests)


async def test_cancelling_closes_the_connection_and_keeps_the_text_so_far(theirs, server):
    server.script({"text": "Half an answer.", "hold": "for ever"})
    asking = asyncio.create_task(ask(ProviderModel(theirs), draft=(draft := Watched())))
    await draft.published.wait()
    asking.cancel()
    await server.until(lambda: not server.open_connections)
    assert text_of(draft.content()) == "Half "


async def test_a_stream_that_ends_early_in_good_order_is_no_answer(theirs, server, api):
    reply, usage = {"text": "Half an answer."}, {"input": 1, "output": 1}
    content, envelope = DIALECTS[api]
    server.script({"raw": [*envelope(reply, usage)[0], *[frame for _, frame in content(reply)][:2]]})
    assert (await failure(ProviderModel(theirs))).kind == "transient"


async def converse(model, server, first_reply, second_reply):
    """A call and its result. Returns the first draft, and the second request as text."""
    server.validate = lambda api, sent: None
    server.script(first_reply, second_reply)
    draft = await ask(model)
    fields = {"api": model.api, "model": model.id, "agent": "a", "usage": draft.usage, "timestamp": 0}
    earlier = AssistantMessage(content=draft.content(), stop_reason="toolUse", **fields)
    failed = await failure(model, asked=request(user("Hi"), earlier, result(earlier.tool_calls[0].id, "one")))
    assert (failed.kind, earlier.tool_calls[0].arguments, server.count) == ("overflow", {"a": 1}, 2)
    return draft, json.dumps(server.requests[1])


async def test_an_agent_takes_gemini_as_it_is_and_its_calls_keep_their_signatures(server):
    from pydantic_ai.models.google import GoogleModel
    from pydantic_ai.providers.google import GoogleProvider

    provider = GoogleProvider(api_key=KEY, base_url=server.url)
    parts = [{"text": "Hm.", "thought": True}, {"functionCall": {"name": "add", "args": {"a": 1}}}]
    parts[1]["thoughtSignature"] = "c2ln"
    usage = {"promptTokenCount": 9, "cachedContentTokenCount": 4, "candidatesTokenCount": 2, "thoughtsTokenCount": 50}
    frame = {"candidates": [{"content": {"parts": parts}, "finishReason": "STOP"}], "usageMetadata": usage}
    too_long = refusal(400, "The input token count (9) exceeds the maximum number of tokens allowed (8).")
    async with GoogleModel("gemini-3.5-flash", provider=provider, profile={"context_window": 9_000}) as theirs:
        config = Config.of([agent := Agent(name="default", model=theirs)])
        model = config.model(config.model_name(agent))
        draft, sent = await converse(model, server, {"raw": [frame]}, too_long)

    assert (draft.content()[0].thinking, draft.usage) == (
        "Hm.",
        Usage(input=5, cache_read=4, output=52, total_tokens=61),
    )
    assert '"thoughtSignature": "c2ln"' in sent
    assert (model.context_window, "GEMINI_API_KEY" in config.secret_variables) == (9_000, True)


def aws_event(name, **fields):
    """One message of AWS's binary event stream."""
    named = {b":event-type": name.encode(), b":message-type": b"event"}
    headers = b"".join(
        bytes([len(key)]) + key + struct.pack(">BH", 7, len(value)) + value for key, value in named.items()
    )
    payload = json.dumps(fields).encode()
    prelude = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + payload
    return message + struct.pack(">I", zlib.crc32(message))


async def test_bedrock_is_reached_and_its_thinking_keeps_its_signature(server):
    from pydantic_ai.models.bedrock import BedrockConverseModel
    from pydantic_ai.providers.bedrock import BedrockProvider

    account = {"aws_access_key_id": "id", "aws_secret_access_key": KEY, "region_name": "us-east-1"}
    theirs = BedrockConverseModel("anthropic.claude-opus-5", provider=BedrockProvider(base_url=server.url, **account))
    events = [
        aws_event("messageStart", role="assistant"),
        aws_event("contentBlockDelta", contentBlockIndex=0, delta={"reasoningContent": {"text": "Hm."}}),
        aws_event("contentBlockDelta", contentBlockIndex=0, delta={"reasoningContent": {"signature": "c2ln"}}),
        aws_event("contentBlockStart", contentBlockIndex=1, start={"toolUse": {"toolUseId": "c1", "name": "add"}}),
        aws_event("contentBlockDelta", contentBlockIndex=1, delta={"toolUse": {"input": '{"a": 1}'}}),
        aws_event("messageStop", stopReason="tool_use"),
        aws_event("metadata", usage={"inputTokens": 9, "outputTokens": 4, "totalTokens": 13}),
    ]
    too_long = {"status": 400, "body": {"message": "Input is too long for requested model."}}
    too_long["headers"] = {"x-amzn-errortype": "ValidationException"}
    draft, sent = await converse(ProviderModel(theirs), server, {"raw": events}, {"error": too_long})

    assert draft.usage.total_tokens == 13
    assert '"signature": "c2ln"' in sent


def test_the_manuals_example_defines_its_agents(monkeypatch):
    monkeypatch.setenv("GOOGLE_API_KEY", KEY)
    exec(snippets("docs/models.md", "python")[0], names := {})
    assert Config.of([names["simple"], names["priced"]]).model_names == [
        "gemini-3.8-flash",
        "gemini-3.8-flash-2",
    ]


@pytest.mark.parametrize("api", [ANTHROPIC])
async def test_a_paused_search_keeps_its_sources_and_goes_back(theirs, server):
    from pydantic_ai.native_tools import WebSearchTool

    model = ProviderModel(theirs, native_tools=[WebSearchTool()])
    searches = claude_searches("pause_turn")
    server.script(searches, {"text": "Done."})
    draft = await ask(model)
    assert (draft.stop_reason, draft.content()[0].citations) == (
        "paused",
        [Citation(url=URL, title="Winter", text="21")],
    )

    paused = replace(with_parts(answer(), draft.parts()), api=model.api, model=model.id, paused=True)
    await ask(model, request(user("Hi"), paused))
    assert {tool["name"] for tool in server.requests[-1]["tools"]} == {"add", "web_search"}
    use, found, said = server.requests[-1]["messages"][-1]["content"]
    assert (use["input"], found["content"][0]["encrypted_content"], said["text"]) == (USE["input"], "opaque", "At 21.")


@pytest.mark.parametrize("api", [ANTHROPIC])
@pytest.mark.parametrize("reason", ["schema_enforcement_failed", "server_timeout", "never_seen_before", "refusal"])
async def test_a_stop_reason_that_means_no_whole_answer_fails_the_call(theirs, server, reason):
    server.script(claude_searches(reason))
    await failure(ProviderModel(theirs))


@pytest.mark.parametrize("api", [CHAT])
async def test_a_refusal_keeps_its_words(theirs, server):
    head = {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "m"}
    server.script({"raw": [head | chunk(refusal="No."), head | chunk("stop")]})
    draft = await ask(ProviderModel(theirs))
    assert (text_of(draft.content()), draft.stop_reason) == ("No.", "refused")


@pytest.mark.parametrize("api", [RESPONSES])
async def test_commentary_is_told_from_the_answer_and_keeps_its_phase(theirs, server):
    whole = {"id": "r", "model": "gpt-5.6", "created_at": 1, "status": "completed", "output": []}
    frames = [{"type": "response.created", "response": whole | {"status": "in_progress"}}]
    for index, (phase, text) in enumerate([("commentary", "I look."), ("final_answer", "42")]):
        item = {"type": "message", "id": f"m{index}", "role": "assistant", "phase": phase, "content": []}
        place = {"item_id": item["id"], "output_index": index, "content_index": 0}
        frames.append({"type": "response.output_item.added", "output_index": index, "item": item})
        frames.append({"type": "response.output_text.delta", "delta": text} | place)
        frames.append({"type": "response.output_text.done", "text": text} | place)
    server.script({"raw": [*frames, {"type": "response.completed", "response": whole}]}, {"text": "Yes."})
    draft = await ask(model := ProviderModel(theirs))
    assert text_of(draft.content()) == "42"

    own = replace(answer(*draft.content()), api=model.api, model=model.id)
    await ask(model, request(user("Hi"), own, user("Thanks.")))
    assert server.requests[-1]["input"][1]["phase"] == "commentary"


@pytest.mark.parametrize("api", [RESPONSES])
@pytest.mark.parametrize(("settings", "effort"), [({}, "none"), ({"thinking": "high"}, "high")])
async def test_thinking_is_off_unless_the_models_own_settings_ask_for_it(theirs, server, settings, effort):
    from pydantic_ai.models.openai import OpenAIResponsesModel

    server.script({"text": "Yes."})
    await ask(ProviderModel(OpenAIResponsesModel("gpt-5.6", provider=theirs.provider, settings=settings)))
    assert server.requests[-1]["reasoning"]["effort"] == effort


@pytest.mark.parametrize("api", [ANTHROPIC])
@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        ({"text": "Cut off here.", "cut": 1}, "transient"),
        (refusal(529), "transient"),
        (refusal(400, "prompt is too long"), "overflow"),
        (refusal(401), "final"),
    ],
)
async def test_the_errors_of_a_vendors_sdk_in_an_own_provider_are_judged_as_the_servers(theirs, server, reply, kind):
    class Own:
        async def answer(self, request, draft):
            messages, asked = theirs.client.with_options(max_retries=0).messages, [{"role": "user", "content": "Hi"}]
            async with messages.stream(model="m", max_tokens=9, messages=asked) as stream:
                await stream.until_done()

    server.script(reply)
    assert (await failure(ProviderModel(Own()))).kind == kind


@pytest.mark.parametrize("api", [CHAT])
async def test_a_chat_stream_that_closes_in_good_order_before_its_end_is_no_answer(theirs, server):
    server.script({"raw": [chunk(role="assistant", content="Half an ans")]})
    assert (await failure(ProviderModel(theirs))).kind == "transient"
