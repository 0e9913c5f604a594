"""What a model's table adds to its calls."""

import pytest

from tests.providers.helpers import CHAT, RESPONSES, request
from tests.support.pages import snippets
from turnstream import Agent, ConfigError, Draft, ModelError
from turnstream.agents import Config, load_config
from turnstream.protocol.messages import Usage
from turnstream.protocol.wire import encode
from turnstream.providers import Providers
from turnstream.testing import ScriptedModel


async def test_sampling_settings_and_headers_are_sent_and_a_query_is_kept(caller, server, api, monkeypatch):
    monkeypatch.setenv("GATEWAY_KEY", " Bearer gw-1\n")
    base_url = server.table(api)["base_url"] + "/?api-version=1"
    headers = {"headers": {"User-Agent": "shop"}, "header_env": {"X-Gateway": "GATEWAY_KEY"}}
    await caller.ask(api, temperature=0, top_p=0.5, base_url=base_url, api_key="sk-1", **headers)

    assert (server.requests[0]["temperature"], server.requests[0]["top_p"]) == (0, 0.5)
    head = server.heads[0]
    assert all(sent in head for sent in ("?api-version=1 ", "user-agent: shop\r", "x-gateway: Bearer gw-1\r", "sk-1\r"))
    assert head.lower().count("user-agent") == 1


async def test_extra_body_is_merged_into_what_is_there(caller, server):
    server.validate = lambda api, sent: None
    extra = {"reasoning": {"summary": "detailed"}, "tools": [{"type": "web_search"}], "seed": 7}
    await caller.ask(RESPONSES, asked=request(thinking_level="low"), extra_body=extra)
    [sent] = server.requests
    assert (sent["reasoning"], sent["seed"]) == ({"effort": "low", "summary": "detailed"}, 7)
    assert [tool["type"] for tool in sent["tools"]] == ["function", "web_search"]


async def test_no_secret_reaches_an_error_a_repr_or_a_shell(caller, server, monkeypatch):
    monkeypatch.setenv("GATEWAY_KEY", "Bearer hidden-1")
    settings = {"api_key": "hidden-2", "header_env": {"x-gw": "GATEWAY_KEY"}, "headers": {"x-token": "hidden-3"}}
    echo = {"error": {"status": 401, "body": {"error": "Bad: hidden-1, hidden-2, hidden-3"}}}
    model = server.config(CHAT, **settings)

    assert "hidden" not in f"{await caller.fail(CHAT, echo, **settings)} {model!r} {model}"
    assert "GATEWAY_KEY" in Config.of([Agent(name="default", model=model)]).secret_variables


async def test_a_header_whose_variable_is_not_set_stops_the_call(caller, server):
    failed = await caller.fail(CHAT, header_env={"api-key": "NOT_SET_ANYWHERE"})
    assert (failed.kind, server.count, "Set NOT_SET_ANYWHERE" in failed.message) == ("final", 0, True)


def test_a_file_cannot_hold_a_key(tmp_path):
    (path := tmp_path / "t.toml").write_text('[models.m]\napi = "openai-chat"\nid = "m"\napi_key = "sk-1"\n')
    with pytest.raises(ConfigError, match="Did you mean 'api_key_env'"):
        load_config(path)


@pytest.mark.parametrize(("cache_prices", "cost"), [({"cache_read": 0, "cache_write": 4}, 0.4033), ({}, 0.3333)])
async def test_even_a_failed_answer_has_the_cost_of_its_tokens(cache_prices, cost):
    used, draft = Usage(input=100, output=200, cache_read=10_000, cache_write=100_000), Draft()
    model = ScriptedModel([used, ModelError("transient", "Cut.")], price={"input": 3, "output": 15} | cache_prices)
    with pytest.raises(ModelError):
        await Providers().complete(model, request(), draft)
    assert draft.usage.cost == cost


def test_costs_add_up_and_usage_with_no_price_is_written_as_it_always_was():
    assert (Usage(cost=0.1) + Usage() + Usage(cost=0.2)).cost == 0.3
    assert encode(Usage() + Usage()) == b'{"input":0,"output":0,"cacheRead":0,"cacheWrite":0,"totalTokens":0}'


def test_the_manuals_tables_for_other_providers_load(tmp_path):
    (path := tmp_path / "t.toml").write_text(snippets("docs/models.md", "toml")[1])
    assert {"AZURE_OPENAI_API_KEY", "GEMINI_API_KEY", "GATEWAY_AUTHORIZATION"} <= load_config(path).secret_variables


def test_the_manuals_provider_answers_through_its_wrapper(capfd):
    exec(snippets("docs/providers.md", "python")[0], {"__name__": "__main__"})
    assert capfd.readouterr().out == "Hello 1\n"
