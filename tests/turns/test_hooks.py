"""The six hooks, and slash commands."""

import asyncio

from tests.support.desk import refusal, seen
from turnstream import Block, Capability, Hooks, command
from turnstream.testing import Call

NAMES = ("session_start", "user_prompt_submit", "pre_tool_use", "post_tool_use", "run_end", "session_end")


def echo(text: str) -> str:
    return text


async def test_the_six_hooks_fire_once_each_in_order(desk):
    fired = []
    hooks = Hooks(**{name: lambda ctx, *_, name=name: fired.append((name, ctx.run_id)) for name in NAMES})
    session = await desk.start(Call("echo", text="a"), tools=[echo], hooks=hooks)
    run_id = (await session.run())["runId"]
    await asyncio.gather(session.close(wait=True), session.close(wait=True))

    assert fired == [(name, None if name.startswith("session") else run_id) for name in NAMES]


async def test_the_middle_three_may_change_what_passes(desk):
    hooks = Hooks(
        user_prompt_submit=lambda ctx, message: message.text.upper(),
        pre_tool_use=lambda ctx, call: {"text": call.arguments["text"] + "b"},
        post_tool_use=lambda ctx, call, reply: reply.text + "c",
    )
    session = await desk.start(Call("echo", text="a"), tools=[echo], hooks=hooks)
    await session.steer(message="queued")
    await session.run("prompt")

    assert seen(desk.model.requests[1]) == ["PROMPT", "QUEUED", "", "abc"]


async def test_the_middle_three_may_block(desk):
    hooks = Hooks(
        user_prompt_submit=lambda ctx, message: Block("Rude.") if message.text == "Bah." else None,
        pre_tool_use=lambda ctx, call: Block("Risky.") if call.arguments["text"] == "risky" else None,
        post_tool_use=lambda ctx, call, reply: Block("Private."),
    )
    session = await desk.start([Call("echo", text="risky"), Call("echo", text="secret")], tools=[echo], hooks=hooks)

    blocked = await session.run("Bah.")
    assert (blocked["outcome"], blocked["errorCode"], blocked["errorMessage"]) == ("failed", "blocked", "Rude.")
    await session.run("Go.")
    assert seen(desk.model.requests[1]) == [
        "Go.",
        "",
        "Not run: Risky.",
        "The tool ran, but its result was withheld: Private.",
    ]


async def test_an_advisory_hook_that_fails_is_logged_and_stops_nothing(desk, caplog):
    def fail(*_):
        raise ValueError("boom")

    session = await desk.start(hooks=Hooks(session_start=fail, run_end=fail, session_end=fail))

    assert (await session.run())["outcome"] == "completed"
    await session.close(wait=True)
    assert sum("hook failed" in message for message in caplog.messages) == 3


async def test_an_abort_does_not_wait_for_a_prompts_hook_and_run_end_hears_of_it(desk):
    started, outcomes = asyncio.Event(), asyncio.Queue()

    async def hang(ctx, message):
        started.set()
        await asyncio.Event().wait()

    async def run_end(ctx, outcome):
        await outcomes.put(outcome)

    session = await desk.start(hooks=Hooks(user_prompt_submit=hang, run_end=run_end, timeout_s=600))
    await session.prompt(message="Go.")
    await started.wait()
    await session.abort(wait=True)

    assert (await outcomes.get(), desk.model.requests) == ("aborted", [])


async def test_the_first_capability_to_claim_a_command_runs_it_with_no_model_call_and_no_entry(desk):
    def plan(args, ctx):
        """Show the plan."""
        return {"args": args, "plan": ctx.metadata["plan"]}

    def fail():
        raise ValueError("boom")

    rival = command(lambda: "rival", name="plan")
    await desk.start(capabilities=[Capability(commands=[plan]), Capability(commands=[rival, fail])])
    session = await desk.session(metadata={"plan": "gold"})

    assert (await session.get_commands())["commands"] == [
        {"name": "plan", "description": "Show the plan."},
        {"name": "fail", "description": ""},
    ]
    assert await session.execute_command(name="plan", args="now") == {"output": {"args": "now", "plan": "gold"}}
    assert "boom" in await refusal(session.execute_command(name="fail"))
    assert (await session.head(), desk.model.requests) == (1, [])
