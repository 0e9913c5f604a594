"""An outage, and a fallback whose window is smaller than the conversation."""

import pytest

from turnstream import Agent
from turnstream.testing import ModelError, ScriptedModel

DOWN, TOO_LONG = ModelError("transient", "Down."), ModelError("overflow", "Too long.")


async def long_session(desk, main, *fallback, **settings):
    """A session of 6,000 tokens, after which `main` gives the rest of its script."""
    retry = {"base_delay_ms": 1, "max_retries": 1}
    await desk.serve(Agent(name="default", model=main, fallback=list(fallback), retry=retry, **settings))
    session = await desk.session()
    for _ in range(3):
        await session.run("word " * 1_600)
    return session


def main_model(*later, then=DOWN):
    return ScriptedModel(*["Noted."] * 3, *later, then=then, id="main")


@pytest.mark.parametrize("window", [2_000, 7_000], ids=["plainly too small", "found too small"])
async def test_a_larger_fallback_reads_the_whole_conversation(desk, window):
    small = ScriptedModel(then=TOO_LONG, id="small", context_window=window)
    large = ScriptedModel(then="Large.", id="large")
    session = await long_session(desk, main_model(), small, large)

    assert (await session.run())["text"] == "Large."
    assert (len(small.requests), len(large.requests[0].messages)) == (int(window > 6_000), 7)
    assert not await session.events("compaction_start")


async def test_an_answer_that_nearly_fills_the_fallback_starts_no_compaction(desk):
    small = ScriptedModel(then="Small.", id="small", context_window=7_000)
    session = await long_session(desk, main_model(), small)

    assert (await session.run())["text"] == "Small."
    assert not await session.events("compaction_start")


async def test_the_main_model_is_retried_before_anything_is_compacted(desk):
    small = ScriptedModel(then=TOO_LONG, id="small", context_window=4_000)
    session = await long_session(desk, main_model(DOWN, "Back."), small)

    assert (await session.run())["text"] == "Back."
    assert not await session.events("compaction_start")


async def test_if_no_larger_model_comes_back_the_session_is_compacted_to_fit(desk):
    def within_its_window(request):
        return TOO_LONG if sum(len(message.text) for message in request.messages) > 16_000 else "Small."

    small = ScriptedModel(then=within_its_window, id="small", context_window=4_000)
    session = await long_session(desk, main_model(), small)

    assert (await session.run())["text"] == "Small."
    assert [event["reason"] for event in await session.events("compaction_start")] == ["overflow"]
