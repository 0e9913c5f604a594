"""The simulated agent: a model that improvises from the seed, and tools that note each time they take effect."""

import asyncio
import re
from typing import NamedTuple

from tests.simulation.durable import errand
from tests.simulation.loop import PROCESS
from turnstream.agents import Agent, Budget, Compaction, Hooks, Retry, tool
from turnstream.protocol.errors import CommandError
from turnstream.protocol.messages import Usage
from turnstream.protocol.tools import Defer, ToolContext, ToolReply
from turnstream.providers import LocalModel, ModelError

CALLS = ("look", "look", "pay", "nest", "slow", "ask", "ask_briefly")
LASTING_CALLS = ("job", "job_briefly", "ask_user", "browse", "remind", "helper", "helper", "junior", "background")
SPECIAL_CALLS = ("save", "save_and_fail", "errand")
"""An agent that has any of these calls nothing else."""
ORDERS = re.compile(r"(?:label|task)-\w+: (.*)")
AT_MOST_ONCE = ("pay", "ask")
NEED_APPROVAL = ("ask", "ask_briefly")


class Effect(NamedTuple):
    name: str
    session_id: str
    call_id: str
    key: str
    process: object
    at: float


def _world():
    return PROCESS.get().world


async def _take_effect(name, ctx, longest_s=0.2):
    world = _world()
    effect = Effect(name, ctx.session_id, ctx.tool_call_id, ctx.idempotency_key, PROCESS.get(), world.loop.now)
    world.effects.append(effect)
    await asyncio.sleep(world.rng.random() * longest_s)
    return f"{name} is done. " * world.rng.choice((1, 1, 1, 20, 400))


@tool
async def look(ctx: ToolContext):
    return await _take_effect("look", ctx)


@tool
async def slow(ctx: ToolContext):
    return await _take_effect("slow", ctx, longest_s=9)


@tool(at_most_once=True)
async def pay(ctx: ToolContext):
    return await _take_effect("pay", ctx)


@tool(approval=True, at_most_once=True)
async def ask(ctx: ToolContext):
    return await _take_effect("ask", ctx)


@tool(approval=True, approval_timeout_s=6)
async def ask_briefly(ctx: ToolContext):
    return await _take_effect("ask_briefly", ctx)


@tool
async def nest(ctx: ToolContext):
    await _take_effect("nest", ctx)
    await ctx.append_entry("nest", ctx.tool_call_id)
    await asyncio.gather(ctx.call("pay"), ctx.call("look"))
    return await ctx.call("look")


@tool
async def job(ctx: ToolContext):
    """Some jobs are done at once, so that their result races the beginning of their wait."""
    await _take_effect("job", ctx, longest_s=0)
    if not (world := _world()).scripted and world.rng.random() < 0.3:
        world.send_from_outside(ctx.session_id, "resolve", waitId=ctx.wait_id, content=f"Early {ctx.wait_id}.")
        await asyncio.sleep(world.rng.random() * 0.05)
    return Defer()


@tool
async def job_briefly(ctx: ToolContext):
    await _take_effect("job_briefly", ctx)
    return Defer(timeout_s=5)


@tool
async def remind(ctx: ToolContext):
    await _take_effect("remind", ctx, longest_s=0)
    await ctx.schedule(ctx.tool_call_id, f"timer-{ctx.tool_call_id}", after_s=2)
    return await asyncio.sleep(0.1, "It is set.")


@tool
async def save(ctx: ToolContext):
    await ctx.files.write(ctx.tool_call_id, f"saved by {ctx.tool_call_id}. " * 200 + "It is done.")


@tool
async def save_and_fail(ctx: ToolContext):
    await save(ctx)
    return ToolReply(content="It failed.", is_error=True)


@tool
async def remember(ctx: ToolContext):
    """It adds a line to a file of the memory, and begins again if another session was quicker."""
    while True:
        old = await ctx.files.list("/memory/lines")
        text = (await ctx.files.read("/memory/lines")).decode() if old else ""
        await asyncio.sleep(1)
        try:
            await ctx.files.write("/memory/lines", f"{text}{ctx.tool_call_id}\n", if_hash=old[0].hash if old else "")
            return
        except CommandError as error:
            if error.code != "conflict":
                raise


class Improviser(LocalModel):
    """A prompt that is the names of tools, after a colon, has them called. Any other is answered by chance.

    `helper+job` hands the order `job` to that sub-agent, and `background+job` does so without waiting. `fail` is a
    failure of the model, the first time.
    """

    async def answer(self, request, draft):
        world, last = _world(), request.messages[-1]
        rng, orders = world.rng, ORDERS.match(last.content[-1].text) if request.tools and last.role == "user" else None
        ordered, offered = orders[1].split() if orders else [], [spec.name for spec in request.tools]
        _check_calls_are_answered(world, request.messages)
        await asyncio.sleep(rng.random() * 0.1)
        draft.usage = Usage(output=7)  # With no total, which would be taken for the size of the context.
        if not world.scripted and (kind := rng.choices((None, "transient", "overflow", "final"), (40, 5, 1, 1))[0]):
            raise ModelError(kind, f"A {kind} failure.")
        if ordered == ["fail"] and not world.faults.counts["failures ordered"]:
            world.faults.counts["failures ordered"] += 1
            raise ModelError("final", "As ordered.")
        await draft.say(f"Well, {rng.getrandbits(32):x}, ")
        await asyncio.sleep(rng.random() * 0.3)
        await draft.say("so it is. " * rng.randint(1, 30))
        if request.tools and not world.scripted and rng.random() < (0.6 if last.role == "user" else 0.2):
            ordered = rng.choices([one for one in SPECIAL_CALLS if one in offered] or world.calls, k=rng.randint(1, 3))
        for order in ordered:
            name, arguments = _call_for(order, call_id := f"call_{rng.getrandbits(48):x}")
            if name in offered:
                await draft.call(name, arguments, id=call_id)


def _call_for(order, call_id):
    name, _, handed_on = order.partition("+")
    task = {"task": f"task-{call_id}: {handed_on}"}
    if name == "background":
        return "helper", task | {"background": True}
    return name, {"helper": task, "junior": task, "ask_user": {"question": "Which?"}}.get(name, {})


def _check_calls_are_answered(world, messages):
    unanswered = []
    for message in messages:
        if message.role == "toolResult" and message.tool_call_id in unanswered:
            unanswered.remove(message.tool_call_id)
        elif unanswered or message.role == "toolResult":
            break
        elif message.role == "assistant":
            unanswered = [call.id for call in message.tool_calls]
    else:
        if not unanswered:
            return
    world.violations.append("A model was sent calls and results that do not pair up.")


async def _session_start(ctx):
    _world().hooks_fired["session_start", ctx.session_id] += 1


async def _session_end(ctx):
    _world().hooks_fired["session_end", ctx.session_id] += 1


async def _pre_tool_use(ctx, call):
    """Some take so long that the claim has to be confirmed afterwards."""
    await asyncio.sleep(_world().rng.choice((0, 0, 0.3, 1.5)))


async def _post_tool_use(ctx, call, result):
    """With this hook, the result of a wait needs a worker."""


def _agent(name, **settings):
    return Agent(
        name=name,
        model=Improviser(id=f"{name}-model", context_window=2_300, max_tokens=200),
        tools=[look, slow, pay, ask, ask_briefly, nest, job, job_briefly, remind],
        ask_user=True,
        client_tools=True,
        retry=Retry(base_delay_ms=400),
        compaction=Compaction(reserve_tokens=500, keep_recent_tokens=50),
        **settings,
    )


_HOOKS = Hooks(
    session_start=_session_start, session_end=_session_end, pre_tool_use=_pre_tool_use, post_tool_use=_post_tool_use
)
_BUDGET = Budget(run_tokens=1_000)
"""The model reports no total, so this is never spent. But it is small enough that calls wait for their permits."""
FILING = Agent(name="filing", model=Improviser(id="filing-model"), tools=[save, save_and_fail], workspace=True)
REMEMBERING = Agent(name="remembering", model=Improviser(id="remembering-model"), tools=[remember], memory="user")
DURABLE = Agent(
    name="durable",
    model=Improviser(id="durable-model"),
    tools=[errand, look, ask, pay, job],
    hooks=Hooks(pre_tool_use=_pre_tool_use),
)
DEFAULT = _agent("default", subagents=["helper"])
HOOKED = _agent("hooked", subagents=["helper"], hooks=_HOOKS, budget=_BUDGET)
HELPERS = [_agent("helper", subagents=["junior"], budget=_BUDGET), _agent("junior")]
