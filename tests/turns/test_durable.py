"""Tools whose own calls may wait, with real services."""

import asyncio
import json
from collections import Counter

import pytest
from pydantic import BaseModel

from tests.support.desk import refusal
from tests.support.stack import replica
from tests.support.waiting import until
from turnstream import Agent, Block, Budget, ConfigError, Defer, Hooks, ToolContext, Workers, tool
from turnstream.engine.run import nested
from turnstream.protocol.messages import Usage
from turnstream.testing import Call, ScriptedModel
from turnstream.turns import replay


class Bank:
    def __init__(self):
        self.effects, self.executions, self.stops = [], 0, 0

    def agent(self, body, *more, **settings):
        @tool(durable=True, timeout_s=settings.pop("timeout_s", 300))
        async def work(ctx: ToolContext):
            self.executions += 1
            try:
                return await body(ctx)
            except asyncio.CancelledError:
                self.stops += 1
                raise

        async def note(n: int, after_s: float = 0):
            await asyncio.sleep(after_s)
            self.effects.append(f"note {n}")
            return n

        @tool(approval=True)
        async def pay(n: int):
            self.effects.append(f"pay {n}")
            return f"Paid {n}."

        model = ScriptedModel(then=lambda request: Call("work") if request.messages[-1].text == "Go." else "Done.")
        return Agent(name="default", model=model, tools=[work, note, pay, *more], **settings)

    async def begin(self, desk):
        session = await desk.session()
        await session.prompt(message="Go.")
        return session

    async def parked(self, times=1):
        await until(lambda: self.stops >= times, what="the tool to be stopped")


@pytest.fixture
def bank():
    return Bank()


async def approve(session, number=1, allow=True, **more):
    asked = await session.logged("approval_requested", number)
    await session.approve(approvalId=asked["approvalId"], allow=allow, **more)


async def result(session):
    await session.logged("agent_settled")
    return (await session.texts())[2]


async def note_and_pay(ctx):
    await ctx.call("note", n=1)
    return (await ctx.call("pay", n=2)).text


async def test_a_wait_outlives_the_process_and_no_finished_call_runs_again(desk, bank):
    async with desk.replica(bank.agent(note_and_pay)):
        session = await bank.begin(desk)
        await bank.parked()
        assert (await session.get_state())["status"] == "awaiting_approval"
    await desk.serve(bank.agent(note_and_pay))
    await approve(session, args={"n": 3})

    assert await result(session) == "Paid 3."
    assert (bank.effects, bank.executions) == (["note 1", "pay 3"], 2)
    work, *within = await session.events("tool_execution_start")
    assert [event["parentToolCallId"] for event in within] == [work["toolCallId"]] * 2


async def test_parallel_calls_end_in_the_same_order_on_every_replay(desk, bank):
    orders = []

    async def body(ctx):
        order, two = [], asyncio.Semaphore(2)

        async def one(n):
            async with two:
                call = ctx.call("note", n=n, after_s=0.1 if n == 0 else 0)
                await (asyncio.gather(asyncio.gather(call)) if n % 2 else call)
                order.append(n)

        await asyncio.gather(*map(one, range(6)))
        orders.append(order)
        return (await ctx.call("pay", n=int("".join(map(str, order))))).text

    await desk.serve(bank.agent(body))
    session = await bank.begin(desk)
    await bank.parked()
    await approve(session)

    assert (await result(session)).startswith("Paid")
    assert orders[0] == orders[1] != sorted(orders[0])
    assert set(Counter(bank.effects).values()) == {1}


async def test_a_branch_that_is_busy_by_itself_goes_on_while_another_waits(desk, bank):
    async def body(ctx):
        async def later():
            await asyncio.sleep(0.3)
            await ctx.call("pay", n=2)

        async with asyncio.TaskGroup() as group:
            group.create_task(ctx.call("pay", n=1))
            group.create_task(later())

    await desk.serve(bank.agent(body))
    session = await bank.begin(desk)
    await bank.parked()
    assert len(await session.events("approval_requested")) == 2
    await approve(session, 2)
    await bank.parked(2)
    await approve(session, 1, allow=False)

    await result(session)
    assert bank.effects == ["pay 2"]


async def other_arguments(ctx):
    await ctx.call("note", n=7)


async def fewer_calls(ctx):
    await ctx.call("note", n=1)


async def one_more_first(ctx):
    await ctx.call("note", n=0)
    await note_and_pay(ctx)


@pytest.mark.parametrize(
    ("deployed", "difference"),
    [
        (other_arguments, 'was note {"n":1}, but now it asked for note {"n":7}'),
        (fewer_calls, 'was pay {"n":2}, but now it did not ask for that'),
        (one_more_first, 'was note {"n":1}, but now it asked for note {"n":0}'),
    ],
)
async def test_a_replay_that_differs_fails_and_runs_nothing(desk, bank, monkeypatch, deployed, difference):
    monkeypatch.setattr(replay, "DIFFERS_AFTER_S", 0.05)
    async with desk.replica(bank.agent(note_and_pay)):
        session = await bank.begin(desk)
        await bank.parked()
    await desk.serve(bank.agent(deployed))
    await approve(session)

    text = await result(session)
    assert difference in text
    assert "1 of its calls had succeeded" in text
    assert bank.effects == ["note 1"]


async def test_a_call_made_while_the_function_is_being_stopped_does_not_run(desk, bank):
    async def body(ctx):
        try:
            await ctx.call("pay", n=1)
        finally:
            await ctx.call("note", n=2)

    await desk.serve(bank.agent(body))
    session = await bank.begin(desk)
    await bank.parked()
    await approve(session)

    await result(session)
    assert bank.effects == ["pay 1", "note 2"]


async def test_cancelling_a_call_or_ending_first_withdraws_its_approval(desk, bank):
    async def body(ctx):
        first, _second = (asyncio.create_task(ctx.call("pay", n=n)) for n in (1, 2))
        await ctx.call("note", n=1, after_s=0.05)
        first.cancel()
        await ctx.call("note", n=2)

    await desk.serve(bank.agent(body))
    await result(session := await bank.begin(desk))

    assert [event["decision"] for event in await session.events("approval_resolved")] == ["aborted"] * 2
    assert bank.effects == ["note 1", "note 2"]


async def test_jobs_and_questions_wait_and_a_message_is_the_answer(desk, bank):
    async def job():
        return Defer()

    async def body(ctx):
        replies = [await ctx.call("job"), *[await ctx.call("ask_user", question=f"{n}?") for n in range(2)]]
        return [reply.text for reply in replies]

    def mask(ctx, message):
        return message.text.replace("4111", "****")

    await desk.serve(bank.agent(body, job, ask_user=True, hooks=Hooks(user_prompt_submit=mask)))
    session = await bank.begin(desk)
    await session.resolve(waitId=(await session.logged("wait_started"))["waitId"], content="Built.")
    for number, answer in enumerate(["Card 4111", "Blue"], 2):
        await session.logged("wait_started", number)
        await session.prompt(message=answer)

    assert json.loads(await result(session)) == ["Built.", "Card ****", "Blue"]


async def test_hooks_see_each_call_once_however_often_the_tool_runs(desk, bank):
    seen = []

    def before(ctx, call):
        seen.append(call.name)
        return Block("No notes.") if call.name == "note" else None

    await desk.serve(bank.agent(note_and_pay, hooks=Hooks(pre_tool_use=before)))
    session = await bank.begin(desk)
    await bank.parked()
    await approve(session)

    assert await result(session) == "Paid 2."
    assert (seen, bank.effects) == (["work", "note", "pay"], ["pay 2"])


async def test_a_replay_finds_the_calls_whose_arguments_were_masked_for_the_log(desk, bank):
    async def echo(text: str):
        bank.effects.append(text)

    async def body(ctx):
        await ctx.call("echo", text="Card 4111")
        return (await ctx.call("pay", n=1)).text

    await desk.serve(bank.agent(body, echo, hooks=Hooks(before_log=lambda ctx, text: text.replace("4111", "****"))))
    session = await bank.begin(desk)
    await bank.parked()
    await approve(session)

    assert (await result(session), bank.effects) == ("Paid 1.", ["Card ****", "pay 1"])


async def test_durable_tools_nest_but_nothing_waits_beneath_a_plain_one(desk, bank):
    async def plain(ctx: ToolContext):
        return (await ctx.call("inner")).text

    @tool(durable=True)
    async def inner(ctx: ToolContext):
        return (await ctx.call("pay", n=1)).text

    async def body(ctx):
        return [(await ctx.call(name)).text for name in ("plain", "inner")]

    await desk.serve(bank.agent(body, plain, inner))
    session = await bank.begin(desk)
    await bank.parked()
    await approve(session)

    refused, paid = json.loads(await result(session))
    assert ("durable=True" in refused, paid, bank.effects) == (True, "Paid 1.", ["pay 1"])


@pytest.mark.parametrize("command", ["abort", "close"])
async def test_abort_and_close_end_the_tool_and_its_waits(desk, bank, command):
    await desk.serve(bank.agent(note_and_pay))
    session = await bank.begin(desk)
    await bank.parked()
    await getattr(session, command)()

    assert "did not finish" in await result(session)
    assert (await session.logged("approval_resolved"))["decision"] == "aborted"
    assert (bank.effects, bank.executions) == (["note 1"], 1)


async def test_a_steer_waits_for_the_tool_and_neither_a_fork_nor_a_rewind_can_begin_within_it(desk, bank):
    await desk.serve(bank.agent(note_and_pay))
    session = await bank.begin(desk)
    await bank.parked()
    await session.steer(message="Hurry.")
    assert (await refusal(session.fork())).startswith("not_a_boundary")
    assert (await refusal(session.rewind(seq=1))).startswith("busy")
    fork = await desk.fork(session, seq=1)
    await approve(session)

    await result(session)
    assert (await session.texts())[2:] == ["Paid 2.", "Hurry.", "Done."]
    assert (await fork.get_state())["status"] == "idle"


async def test_the_timeout_bounds_the_tools_own_work_and_not_its_calls(desk, bank):
    async def body(ctx):
        await ctx.call("note", n=1, after_s=0.5)
        await asyncio.Event().wait()

    await desk.serve(bank.agent(body, timeout_s=0.3))

    assert (await result(await bank.begin(desk))).startswith("Timed out after 0.3 s.")
    assert bank.effects == ["note 1"]


async def test_calls_beyond_those_that_may_be_open_take_their_turn(desk, bank, monkeypatch):
    monkeypatch.setattr(nested, "MAX_OPEN", 2)

    async def body(ctx):
        return len(await asyncio.gather(*(ctx.call("pay", n=n) for n in range(3))))

    await desk.serve(bank.agent(body))
    session = await bank.begin(desk)
    await bank.parked()
    assert len(await session.events("approval_requested")) == 2
    for number in (1, 2, 3):
        await approve(session, number)

    assert await result(session) == "3"


async def test_a_replay_reads_the_files_that_the_first_execution_read(desk, bank):
    async def double(ctx: ToolContext):
        await ctx.files.write("/n", (await ctx.files.read("/n")) * 2)

    async def body(ctx):
        await ctx.files.write("/n", await ctx.files.read("/start"))
        await ctx.call("double")
        reply = await ctx.call("pay", n=int(await ctx.files.read("/n")))
        await ctx.files.write("/n", (await ctx.files.read("/n")) + b"!")
        return reply.text

    await desk.serve(bank.agent(body, double, workspace=True))
    session = await desk.session()
    await session.write_file(path="/start", data="MQ==")
    await session.prompt(message="Go.")
    await bank.parked()
    await session.write_file(path="/start", data="Mg==")
    await approve(session)

    assert await result(session) == "Paid 11."
    assert (await session.read_file(path="/n"))["data"] == "MTEh"


class Closed(BaseModel):
    account: int


def fan_out(count):
    async def body(ctx):
        ten = asyncio.Semaphore(10)

        async def close(n):
            async with ten:
                return await ctx.call("closer", task=str(n))

        replies = await asyncio.gather(*map(close, range(count)))
        return [Closed.model_validate_json(reply.text).account for reply in replies if not reply.is_error]

    return body


def closer(*more):
    model = ScriptedModel(then=lambda request: [Call("final_result", account=int(request.messages[0].text)), *more])
    return Agent(name="closer", model=model, output_type=Closed)


@pytest.mark.slow
async def test_a_tool_fans_out_to_200_sub_agents_and_merges_their_typed_results(desk, bank):
    await desk.serve(bank.agent(fan_out(200), subagents=["closer"], budget=Budget(run_tokens=10**8)), closer())
    session = await bank.begin(desk)
    await until(lambda: session.events("agent_settled"), timeout_s=120)

    assert json.loads(await result(session)) == list(range(200))


@pytest.mark.parametrize(("max_runs", "is_replayed"), [(100, False), (1, True)])
async def test_a_tool_stays_for_its_sub_agents_only_on_a_worker_with_slots_to_spare(
    desk, nats_url, bank, monkeypatch, max_runs, is_replayed
):
    monkeypatch.setattr(replay, "CHILD_LINGER_S", 600)
    agents = bank.agent(fan_out(2), subagents=["closer"]), closer()

    async with replica(nats_url, desk.namespace, *agents, workers=Workers(max_runs=max_runs, drain_s=0)):
        assert json.loads(await result(await bank.begin(desk))) == [0, 1]
    assert (bank.executions > 1) == is_replayed


async def test_the_sub_agents_of_a_tool_share_the_runs_budget(desk, bank):
    costly = closer(Usage(input=1_000, total_tokens=1_000))
    await desk.serve(bank.agent(fan_out(30), subagents=["closer"], budget=Budget(run_tokens=15_000)), costly)

    assert 0 < len(json.loads(await result(await bank.begin(desk)))) <= 15


def test_a_tool_that_cannot_run_again_cannot_be_durable():
    def in_a_thread(): ...
    async def once(): ...

    with pytest.raises(ConfigError, match="async def"):
        tool(in_a_thread, durable=True)
    with pytest.raises(ConfigError, match="Put at_most_once on the tools that it calls"):
        tool(once, durable=True, at_most_once=True)
