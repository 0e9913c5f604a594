"""Instructions, model and deps as functions of the session, and what callers in any language can set."""

import asyncio

import pytest

from tests.support.desk import refusal, seen
from tests.support.waiting import until
from turnstream import Agent, Compaction, ConfigError, Hooks, SyncToolContext, ToolContext
from turnstream.agents import load_config
from turnstream.testing import Call, Hold, ModelError, ScriptedModel


async def test_one_agent_serves_each_tenant_in_its_own_way_and_the_log_keeps_none_of_it(desk):
    models = {"acme": ScriptedModel(Call("query"), Call("count"), "A.", id="a"), "other": ScriptedModel("B.", id="b")}
    hooked = []

    async def query(ctx: ToolContext[dict]):
        ctx.deps["queries"] += 1
        return len(ctx.deps["pool"])

    def count(ctx: SyncToolContext[dict]):
        return ctx.deps["queries"]

    def note(ctx, *_):
        hooked.append(ctx.deps["pool"])

    async def instructions(ctx):
        return f"Secret for {ctx.deps['pool']}, {ctx.metadata['tier']}, after {ctx.deps['queries']}."

    await desk.serve(
        Agent(
            name="default",
            deps=lambda ctx: {"pool": f"pool of {ctx.tenant}", "queries": 0},
            instructions=instructions,
            model=lambda ctx: models[ctx.tenant],
            tools=[query, count],
            hooks=Hooks(session_start=note, user_prompt_submit=note, pre_tool_use=note, run_end=note),
        )
    )
    acme = await desk.session(tenant="acme", metadata={"tier": "gold"})
    assert (await acme.run())["text"] == "A."
    await until(lambda: hooked == ["pool of acme"] * 5)
    assert (await (await desk.session(tenant="other", metadata={"tier": "free"})).run())["text"] == "B."

    assert [request.system for request in models["acme"].requests] == [
        f"Secret for pool of acme, gold, after {queries}." for queries in (0, 1, 1)
    ]
    assert seen(models["acme"].requests[-1])[-1] == "1"
    stored = "".join((await acme.get_commits())["commits"])
    assert "Secret" not in stored and "pool" not in stored


@pytest.mark.parametrize("key", ["deps", "instructions", "model"])
@pytest.mark.parametrize("fault", ["raises", "hangs"])
async def test_a_function_that_fails_fails_its_own_run_and_retry_goes_on(desk, key, fault):
    model = ScriptedModel(then="Done.")

    async def function(ctx):
        if ctx.metadata.get("broken") and fault == "raises":
            raise ConnectionError("The database is away.")
        if ctx.metadata.get("broken"):
            await asyncio.Event().wait()
        return model if key == "model" else "Text."

    await desk.serve(Agent(**{"name": "default", "model": model, "function_timeout_s": 0.2, key: function}))
    broken, sound = await desk.session(metadata={"broken": True}), await desk.session()
    await broken.follow_up(message="Queued.")
    failed, done = await asyncio.gather(broken.run(instructions="For this run."), sound.run())

    cause = "The database is away." if fault == "raises" else "Timed out after 0.2 s."
    assert (failed["errorMessage"], done["text"]) == (
        f"The {key} function of the agent default failed: {cause}",
        "Done.",
    )
    assert (await broken.logged("input_finished", 2))["outcome"] == "failed"
    await broken.logged("agent_settled", 2)

    await broken.run(instructions="For this run.")
    await broken.set_metadata(metadata={"broken": None})
    assert (await broken.retry(wait=True))["text"] == "Done."
    assert model.requests[-1].system.endswith("For this run.")


async def test_an_abort_does_not_wait_for_deps_that_hang(desk):
    entered, cancelled = asyncio.Event(), asyncio.Event()

    async def deps(ctx):
        entered.set()
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    session = await desk.start(deps=deps)
    await session.prompt(message="Go.")
    await entered.wait()
    await session.abort(wait=True)

    await until(cancelled.is_set)
    assert (await session.logged("input_finished"))["outcome"] == "aborted"


async def test_another_worker_works_them_out_again(desk):
    hold, second = Hold(), ScriptedModel("Done.")
    first = ScriptedModel(hold)
    async with desk.replica(Agent(name="default", model=lambda ctx: first, instructions=lambda ctx: "First.")):
        session = await desk.session()
        await session.prompt(message="Go.")
        await hold.reached()
    await desk.serve(
        Agent(name="default", model=lambda ctx: second, deps=lambda ctx: "Next.", instructions=lambda ctx: ctx.deps)
    )

    assert (await session.logged("input_finished"))["text"] == "Done."
    assert second.requests[0].system == "Next."


async def test_a_model_function_names_a_model_yields_to_set_model_and_writes_summaries(desk):
    small, large = ScriptedModel(then="Small."), ScriptedModel(then="Large.")
    agent = Agent(name="default", model=lambda ctx: ctx.metadata["model"], compaction=Compaction(keep_recent_tokens=1))
    await desk.serve(agent, models={"small": small, "large": large})
    session = await desk.session(metadata={"model": "small"})

    assert [(await session.run("word " * 50))["text"] for _ in range(2)] == ["Small."] * 2
    assert (await session.compact(wait=True))["summary"] == "Small."
    await session.set_metadata(metadata={"model": "missing"})
    assert "'missing' is not configured" in (await session.run())["errorMessage"]
    await session.set_model(model="large")
    assert (await session.run())["text"] == "Large."


async def test_logged_instructions_follow_the_agents_own(desk):
    await desk.start(instructions="Own.")
    session = await desk.session(instructions="Session.")
    await session.run(instructions="Run.")
    await session.set_instructions(instructions="Changed.")
    fork = await desk.fork(session)
    await session.set_instructions(instructions="")
    await fork.run()
    await session.run()

    assert [one.system for one in desk.model.requests] == ["Own.\n\nSession.\n\nRun.", "Own.\n\nChanged.", "Own."]
    assert (await fork.get_state())["instructions"] == "Changed."


async def test_metadata_is_merged_within_its_limit(desk):
    await desk.start()
    session = await desk.session(metadata={"kept": 1, "gone": 2, "large": "x" * 9_000})
    await session.set_metadata(metadata={"gone": None, "new": {"a": None}})
    head = await session.head()

    assert (await session.set_metadata(metadata={"kept": 1}))["seq"] == head
    assert "too_large" in await refusal(session.set_metadata(metadata={"more": "x" * 9_000}))
    assert (await session.run())["metadata"] == {"kept": 1, "large": "x" * 9_000, "new": {"a": None}}


async def test_an_idle_session_moves_to_another_agent_with_its_failed_run(desk):
    hold, expert = Hold(), ScriptedModel(then="Expert.")
    await desk.serve(
        Agent(name="default", model=ScriptedModel([hold, ModelError("final", "No.")])),
        Agent(name="expert", model=expert),
    )
    session = await desk.session()
    await session.prompt(message="Go.")
    await hold.reached()
    assert "busy" in await refusal(session.set_agent(agent="expert"))
    hold.release()
    await session.logged("agent_settled")

    assert "unknown_agent" in await refusal(session.set_agent(agent="nobody"))
    await session.set_agent(agent="expert")
    assert (await session.retry(wait=True))["text"] == "Expert."
    listed = [
        len((await desk.request("list", query))["sessions"])
        for query in ({"agent": "expert"}, {"agent": "default"}, {})
    ]
    assert listed == [1, 0, 1]


def test_a_file_names_functions_by_import_path(tmp_path):
    (tmp_path / "context_functions.py").write_text("def own(ctx): ...\nShape = list[int]")
    function = '{ function = "context_functions:own" }'
    (tmp_path / "a.toml").write_text(
        f'[agents.a]\ninstructions = {function}\nmodel = {function}\ndeps = "context_functions:own"\n'
        'output_type = "context_functions:Shape"'
    )
    agent = load_config(tmp_path / "a.toml").agents["a"]

    assert agent.instructions is agent.model is agent.deps and agent.output_type == list[int]
    with pytest.raises(ConfigError, match=r"deps: Give a function that takes \(ctx\)"):
        Agent(name="a", deps=object())
