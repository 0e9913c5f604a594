"""An agent's fallback models."""

import pytest

from tests.support.desk import seen
from tests.support.model_server import ModelServer
from turnstream import Agent, Compaction, ConfigError, Retry
from turnstream.agents import Config
from turnstream.testing import Call, ModelError, ScriptedModel

DOWN = ModelError("transient", "Overloaded.")


async def answerers(session):
    return [event["message"]["model"] for event in await session.events("turn_end")]


@pytest.mark.parametrize("failure", [DOWN, ModelError("final", "No credit.")])
async def test_the_next_model_is_asked_at_once_and_the_failing_one_rests(desk, failure):
    first, second = ScriptedModel(id="first", then=failure), ScriptedModel(Call("missing"), id="second", then="Done.")
    session = await desk.start(model=first, fallback=[second], retry=Retry(max_retries=0))

    assert [(await session.run())["text"] for _ in range(2)] == ["Done."] * 2
    assert await answerers(session) == ["second"] * 3
    assert len(first.requests) == 1


async def test_an_answer_that_breaks_off_is_given_again_by_the_next_model(desk):
    async with ModelServer() as server:
        server.script({"text": "Cut off here.", "cut": 1})
        second = ScriptedModel(id="second", then="Whole.")
        session = await desk.start(model=server.config(), fallback=[second], retry=Retry(max_retries=0))

        assert (await session.run())["text"] == "Whole."
    assert await answerers(session) == ["scripted", "second"]
    assert (await session.logged("auto_retry_start"))["delayMs"] == 0


@pytest.mark.slow
async def test_a_fallback_with_a_smaller_window_has_the_history_compacted_for_it(desk):
    def small(request):
        return ModelError("overflow", "Too long.") if len("".join(seen(request))) > 8_000 else "Short."

    first = ScriptedModel("word " * 1_000, "word " * 1_000, id="first", then=DOWN)
    session = await desk.start(model=first, fallback=[ScriptedModel(id="small", context_window=2_000, then=small)])
    for _ in range(2):
        await session.run()

    assert (await session.run())["text"] == "Short."
    assert (await session.logged("compaction_end"))["result"]["summary"] == "Short."


async def test_a_summary_model_falls_back_too(desk):
    compaction = Compaction(model=ScriptedModel(id="writer", then=DOWN), keep_recent_tokens=1)
    session = await desk.start(compaction=compaction, fallback=[ScriptedModel(id="second", then="Notes.")])
    await session.run()

    assert (await session.compact(wait=True))["summary"] == "Notes."


def test_an_unknown_fallback_is_refused_at_start():
    with pytest.raises(ConfigError, match=r"agents\.default\.fallback: No such model"):
        Config.of([Agent(name="default", fallback=["nowhere"])])
