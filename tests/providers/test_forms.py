"""A server that refuses a request's form gets the same conversation in another form, from then on."""

import json
import re

import msgspec
import pytest

from tests.providers.helpers import ADD, ANTHROPIC, CHAT, PNG, RESPONSES, answer, body, call, request, result, user
from tests.support.validators import require
from turnstream.protocol.messages import ThinkingContent
from turnstream.providers import ModelError


def by(api, message):
    return msgspec.structs.replace(message, api=api, model="scripted")


def conversation(api, **fields):
    thought = ThinkingContent(thinking="Hm.", thinking_signature="c2ln" if api == ANTHROPIC else None)
    messages = [
        *(user("Notes."), user("Go."), by(api, answer(thought, call("add:0"))), result("add:0", "one", PNG)),
        *(user("More."), answer(call("a|b")), result("a|b", "two"), answer("Done."), user("Again.")),
    ]
    return request(*messages, **{"system": "Be terse.", "thinking_level": "high"} | fields)


def lacks(text):
    return lambda sent: text not in json.dumps(sent)


def has(text):
    return lambda sent: text in json.dumps(sent)


def ids_match(pattern):
    ids = re.compile(r'"(?:id|call_id|tool_call_id|tool_use_id)": "([^"]*)"')
    return lambda sent: all(re.fullmatch(pattern, found) for found in ids.findall(json.dumps(sent)))


def answers_have(name, usable=lambda value: value is not None):
    return lambda sent: all(usable(one.get(name)) for one in sent["messages"] if one["role"] == "assistant")


def alternates(sent):
    return not re.search("uu|tu", "".join(message["role"][0] for message in sent["messages"]))


DEMANDS = [
    (CHAT, ids_match("[A-Za-z0-9]{9}"), "Tool call id was x but must be a-z, A-Z, 0-9, with a length of 9."),
    (ANTHROPIC, ids_match(r"[\w-]+"), "messages.1.content.0.tool_use.id: String should match pattern"),
    (RESPONSES, ids_match(r"\w{9}"), "Invalid 'input[2].call_id': string too long."),
    (CHAT, alternates, "Conversation roles must alternate user/assistant/..."),
    (CHAT, alternates, "Unexpected role 'user' after role 'tool'"),
    (CHAT, lacks('"system"'), "Unsupported value: 'messages[0].role' does not support 'system' with this model."),
    (CHAT, has('"max_tokens"'), "Unrecognized request argument supplied: max_completion_tokens"),
    (CHAT, lacks("stream_options"), "{'type': 'extra_forbidden', 'loc': ['body', 'stream_options']}"),
    (CHAT, lacks("reasoning_content"), "messages.2: property 'reasoning_content' is unsupported"),
    (CHAT, lacks("reasoning_content"), "reasoning_content must not appear in the input"),
    (CHAT, answers_have("reasoning_content"), "The `reasoning_content` must be passed back."),
    (CHAT, answers_have("reasoning_content", bool), "thinking is enabled but reasoning_content is missing"),
    (CHAT, answers_have("content"), "messages.2.content: Input should be a valid string"),
    (CHAT, has("thought_signature"), "Function call is missing a thought_signature."),
    (CHAT, has('"one", "name": "add"'), "contents[2].parts[0].function_response.name: Name cannot be empty."),
    (CHAT, lacks("effort"), "Model x does not support parameter reasoningEffort."),
    (CHAT, has('effort": "none"'), "Function tools with reasoning_effort are not supported for this model."),
    (CHAT, has('effort": "medium"'), "Unsupported value: 'reasoning_effort' does not support 'high'."),
    (RESPONSES, has('effort": "xhigh"'), "reasoning.effort: 'high' is not supported. Use 'low' or 'xhigh'."),
    (RESPONSES, lacks("summary"), "Your organization must be verified to generate reasoning summaries."),
    (RESPONSES, lacks("include"), "Encrypted content is not supported with this model."),
    (ANTHROPIC, has("adaptive"), '"thinking.type.enabled" is not supported for this model.'),
    (ANTHROPIC, lacks("cache_control"), "system.0.cache_control: Extra inputs are not permitted"),
    (ANTHROPIC, has('"max_tokens": 4000'), "max_tokens: 16384 > 4000, which is the maximum allowed"),
]


@pytest.mark.parametrize(("api", "takes", "refusal"), DEMANDS)
async def test_a_refused_form_is_changed_with_nothing_lost_and_is_remembered(caller, server, api, takes, refusal):
    server.validate = lambda api, sent: require(takes(sent), refusal)
    await caller.ask(api, asked=conversation(api))
    refused = len(server.rejected)
    await caller.ask(api, asked=conversation(api))

    assert 0 < refused == len(server.rejected) <= 3
    assert server.requests[-1] == server.requests[-2]
    for said in ("Be terse.", "Notes.", "Go.", "one", PNG.data, "More.", "two", "Done.", "Again."):
        assert said in json.dumps(server.requests[-1])


@pytest.mark.parametrize("takes", [ids_match(r"\w{9}"), alternates, answers_have("content"), has('_content": " "')])
async def test_a_form_is_guessed_only_on_request_and_is_then_remembered(caller, server, takes):
    server.validate = lambda api, sent: require(takes(sent), "In words that nobody knows.")
    with pytest.raises(ModelError, match="nobody knows"):
        await caller.ask(CHAT, asked=conversation(CHAT))
    assert len(server.rejected) == 1

    await caller.ask(CHAT, asked=conversation(CHAT, _guess_form=True))
    await caller.ask(CHAT, asked=conversation(CHAT))
    assert server.requests[-1] == server.requests[-2]


async def test_many_demands_are_met_in_one_call_and_the_prefix_then_stays_the_same(caller, server):
    def strict(api, sent):
        for _, takes, refusal in [DEMANDS[number] for number in (0, 4, 5, 6, 7, 8)]:
            require(takes(sent), refusal)

    server.validate, whole, memo = strict, conversation(CHAT).messages, {}
    await caller.ask(CHAT, asked=conversation(CHAT))
    for length in (1, 2, 4, 5, 7, 9):
        await caller.ask(CHAT, asked=request(*whole[:length], system="Be terse.", memo=memo))

    assert len(server.rejected) == 6
    *_, shorter, longer = (sent["messages"] for sent in server.requests)
    assert longer[: len(shorter)] == shorter
    assert longer == server.requests[6]["messages"]


async def test_a_form_that_was_refused_too_is_not_remembered(caller, server):
    refusal = {"error": {"status": 400, "body": {"error": {"message": "Unknown parameter: stream_options"}}}}
    await caller.fail(CHAT, refusal, refusal)
    await caller.ask(CHAT)
    assert ["stream_options" in sent for sent in server.requests] == [True, False, True]


async def test_a_models_own_ids_go_back_unchanged_and_anothers_are_made_safe(caller, server, api):
    server.validate = lambda api, sent: None
    await caller.ask(api, asked=conversation(api))
    sent = json.dumps(server.requests[0])
    assert (sent.count('"add:0"'), sent.count("a|b")) == (2, 0)


async def test_a_server_that_takes_only_so_many_tools_gets_the_first_and_the_log_names_the_rest(caller, server, caplog):
    refusal = "Invalid 'tools': array too long. Expected an array with maximum length 128."
    server.validate = lambda api, sent: require(len(sent["tools"]) <= 128, refusal)
    tools = [msgspec.structs.replace(ADD, name=f"tool{number}") for number in range(130)]
    await caller.ask(CHAT, asked=request(tools=tools))
    assert "not offered these: tool128, tool129." in caplog.text


def test_a_server_that_would_ignore_the_newer_name_of_the_output_limit_gets_the_older():
    assert "max_tokens" in body(CHAT, request(), base_url="https://api.deepseek.com/v1")
    assert "max_tokens" not in body(CHAT, request(), base_url="https://example.com/v1")
