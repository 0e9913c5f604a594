"""An agent's version as a function of the session."""

from collections import Counter

import pytest

from turnstream import ConfigError, SessionContext, split
from turnstream.agents import load_config
from turnstream.testing import ScriptedModel


def sides(weights):
    version = split(weights)
    return [version(SessionContext(f"session-{number}", None, "default", {})) for number in range(4_000)]


def test_a_split_follows_its_weights_and_a_larger_share_takes_no_session_back():
    small, large = sides({"v1": 9, "v2": 1, "v3": 0}), sides({"v2": 1, "v1": 1})

    assert Counter(small) == pytest.approx({"v1": 3_600, "v2": 400}, abs=70)
    assert Counter(large) == pytest.approx({"v1": 2_000, "v2": 2_000}, abs=110)
    assert ("v2", "v1") not in set(zip(small, large, strict=True))


@pytest.mark.parametrize("weights", [{}, {"a": 0}, {"a": -1, "b": 2}, {"a": "9"}, {"": 1}, {"a": float("nan")}])
def test_a_split_that_cannot_work_is_refused(weights):
    with pytest.raises(ConfigError):
        split(weights)


async def test_the_version_chooses_the_instructions_and_the_model_and_is_logged(desk):
    models = {"v1": ScriptedModel(then="Old."), "v2": ScriptedModel(then="New.")}
    session = await desk.start(
        version=lambda ctx: ctx.metadata.get("side", "v1"),
        model=lambda ctx: models[ctx.version],
        instructions=lambda ctx: f"Be {ctx.version}.",
    )

    assert (await session.run())["text"] == "Old."
    await session.set_metadata(metadata={"side": "v2"})
    assert (await session.run())["text"] == "New."

    assert [model.requests[0].system for model in models.values()] == ["Be v1.", "Be v2."]
    answers = [one["message"] for one in await session.events("message_end") if one["message"]["role"] == "assistant"]
    assert [answer["agentVersion"] for answer in answers] == ["v1", "v2"]


async def test_a_version_function_that_gives_no_version_fails_only_that_run(desk):
    session = await desk.start(version=lambda ctx: ctx.metadata.get("side"))

    assert "The version function" in (await session.run())["errorMessage"]
    await session.set_metadata(metadata={"side": "v2"})
    assert (await session.run())["text"] == "Done."


by_side = split({"v2": 1})


async def test_a_file_names_the_version_function(desk, tmp_path):
    (tmp_path / "t.toml").write_text('[agents.default]\nversion = {function = "tests.turns.test_versions:by_side"}')
    session = await desk.start(version=load_config(tmp_path / "t.toml").agents["default"].version)

    await session.run()

    assert (await session.logged("input_finished"))["agentVersion"] == "v2"
