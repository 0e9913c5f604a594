import pytest

from tests.providers.helpers import Watched, answer, call, request, result, user
from turnstream.protocol.errors import ConfigError
from turnstream.protocol.messages import text_of
from turnstream.providers import LocalModel, Model, ModelError, Providers, is_named_model, named_model


def test_names_give_each_vendor_its_dialect():
    found = [named_model(name) for name in ("anthropic/claude-opus-5", "openai/gpt-5.4", "ollama/library/qwen3:8b")]
    assert [(model.api, model.id, model.api_key_env) for model in found] == [
        ("anthropic-messages", "claude-opus-5", "ANTHROPIC_API_KEY"),
        ("openai-responses", "gpt-5.4", "OPENAI_API_KEY"),
        ("openai-chat", "library/qwen3:8b", None),
    ]
    assert not named_model("openai/gpt-4o").reasoning
    assert not any(map(is_named_model, ["main", "openai/", "other/x", "demo/x", ""]))


def test_the_vendors_key_is_not_used_for_another_server():
    assert Model(api="openai-chat", id="m", base_url="http://127.0.0.1:1/v1").api_key_env is None


@pytest.mark.parametrize(
    "fault",
    [
        {"api": "local"},
        {"base_url": "host:80"},
        {"max_tokens": 0},
        {"key": "sk-1"},
        {"api_key": "sk-1\nmore"},
        {"api_key_env": "sk-1"},
        {"header_env": {"api-key": "sk-1"}},
        {"headers": {"api-key": "sk-1\r\nhost: other"}},
        {"extra_body": {"stream": False}},
        {"top_p": 2},
    ],
)
def test_a_bad_table_is_refused_by_field_and_without_quoting_a_key(fault):
    with pytest.raises(ConfigError, match=next(iter(fault))) as caught:
        Model(**{"api": "openai-chat", "id": "m"} | fault)
    assert "sk-1" not in str(caught.value)


async def demo(*messages, **fields):
    draft = Watched()
    await Providers().complete(named_model("demo"), request(*messages, **fields), draft)
    return draft


async def test_the_demo_model_says_what_it_is_word_by_word():
    draft = await demo(user("hello"))
    assert "not a language model" in text_of(draft.content())
    assert len(draft.batches) > 10
    assert (draft.stop_reason, draft.updates[-1].type) == ("stop", "text_end")


@pytest.mark.parametrize("prompt", ["What is 2 + 3?", "add 2 and 3", 'call add {"a": 2, "b": 3}'])
async def test_the_demo_model_calls_a_tool(prompt):
    draft = await demo(user(prompt))
    [made] = draft.content()
    assert (made.name, made.arguments, draft.stop_reason) == ("add", {"a": 2, "b": 3}, "toolUse")


async def test_the_demo_model_reports_a_result_and_admits_that_it_cannot_summarise():
    assert text_of((await demo(user("2 + 3"), answer(call("c")), result("c", "5"))).content()).endswith("returned: 5")
    assert "cannot summarise" in text_of((await demo(user("Summarise: 2 + 3"), tools=[])).content())


async def test_whatever_a_local_model_raises_is_a_final_model_error():
    class Broken(LocalModel):
        async def answer(self, request, draft):
            raise KeyError("oops")

    with pytest.raises(ModelError, match="oops") as caught:
        await Providers().complete(Broken(id="broken"), request(), Watched())
    assert caught.value.kind == "final"
