"""A provider that refuses a part of the history, or its form."""

import json

import pytest

from tests.support.desk import seen
from tests.support.model_server import APIS, ModelServer
from tests.support.validators import require
from turnstream import Agent
from turnstream.testing import ModelError, ScriptedModel


@pytest.mark.parametrize("api", APIS)
async def test_a_refused_message_is_found_by_valid_trials_whose_tokens_count(desk, api):
    async with ModelServer() as server:
        vendor_rules = server.validate

        def refuse_poison(api, body):
            vendor_rules(api, body)
            assert "Poison" not in json.dumps(body), "Not that word."

        server.validate = refuse_poison
        session = await desk.start(model=server.config(api))
        runs = [await session.run(message) for message in ("My name is Ann.", "Poison.", "Hello.")]

    assert [run["outcome"] for run in runs] == ["completed", "failed", "completed"]
    assert all(reason.startswith("Not that word.") for reason in server.rejected)
    assert "Ann" in json.dumps(server.requests[-1])
    assert runs[-1]["usage"]["totalTokens"] > (await session.events("turn_end"))[-1]["message"]["usage"]["totalTokens"]
    assert (await session.get_state())["withheld"] == await session.events("context_withheld")


async def test_a_form_that_is_refused_in_unknown_words_costs_no_history(desk):
    async with ModelServer() as server:
        server.validate = lambda api, sent: require("foreign" not in json.dumps(sent), "In words that nobody knows.")
        server.script({"tool_calls": [{"id": "foreign", "name": "missing", "args": {}}]})
        session = await desk.start(model=server.config("openai-chat"))
        outcomes = [(await session.run())["outcome"] for _ in range(2)]

    assert outcomes == ["failed", "completed"]
    assert not await session.events("context_withheld")


async def test_a_limit_that_counts_the_output_allowance_does_not_end_the_session(desk):
    def answer(request):
        too_much = request.max_tokens + len("".join(seen(request))) > 2_000
        return ModelError("rejected", "In words that nobody knows.") if too_much else "Done."

    session = await desk.start(model=ScriptedModel(then=answer, max_tokens=1_000))
    outcomes = [(await session.run(message))["outcome"] for message in ("Hello.", "word " * 300, "Hello.")]

    assert outcomes == ["completed", "failed", "completed"]


@pytest.mark.parametrize("outage", [2, 3, 4, 7])
async def test_a_gateway_that_recovers_at_any_point_costs_no_history(desk, outage):
    model = ScriptedModel("Hello, Ann.", *[ModelError("rejected", "Not now.")] * outage, then="Yes.")
    session = await desk.start(model=model)
    prompts = [f"Mail {number}." for number in range(7)]
    for prompt in prompts:
        await session.run(prompt)

    assert [message.text for message in model.requests[-1].messages if message.role == "user"] == prompts


async def test_a_session_with_thinking_and_calls_moves_between_any_two_dialects(desk):
    def look() -> str:
        return "Found."

    async with ModelServer() as server:
        models = {api: server.config(api) for api in APIS}
        await desk.serve(Agent(name="default", model=APIS[0], tools=[look], thinking_level="high"), models=models)
        session = await desk.session()
        for number, api in enumerate([*APIS, APIS[0], *reversed(APIS)]):
            made = {"id": "call_1", "name": "look", "args": {}}
            server.script({"thinking": "Hm.", "tool_calls": [made]}, {"thinking": "So.", "text": f"Answer {number}."})
            assert (await session.run(model=api))["text"] == f"Answer {number}."

    assert not server.rejected
    assert all(f"Answer {number}." in json.dumps(server.requests[-1]) for number in range(6))
