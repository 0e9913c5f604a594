"""Calls that wait, and timers, with real services."""

import asyncio
import json

import pytest

from tests.support.desk import refusal, seen
from tests.support.waiting import until
from turnstream import Agent, Block, Defer, Hooks, RemoteTool, Storage, SyncToolContext, ToolContext, connect, tool
from turnstream.testing import Call, Hold, MovableClock, RecordingContext, ScriptedModel

QUICK_ARCHIVE = Storage(archive_after_s=0.1)


async def ship() -> Defer:
    return Defer(timeout_s=3_600, data={"order": 7})


async def archived(desk, session):
    async def listed():
        return [info for info in (await desk.request("list", {}))["sessions"] if info["sessionId"] == session.id]

    async def without_a_stream():
        return next((info for info in await listed() if info["archived"]), None)

    return await until(without_a_stream, what="the session to be archived")


async def waiting(session, **prompt):
    await session.prompt(message="Go.", **prompt)
    return await session.logged("wait_started")


async def test_a_wait_outlasts_archiving_and_every_service(desk):
    agent = Agent(name="default", model=ScriptedModel(Call("ship"), "Done."), tools=[tool(ship, at_most_once=True)])
    async with desk.replica(agent, storage=QUICK_ARCHIVE):
        session = await desk.session()
        wait = await waiting(session)
        info = await archived(desk, session)
    await desk.serve(agent)

    assert (info["status"], info["waitingFor"], wait["data"]) == ("running", ["result"], {"order": 7})
    assert (await desk.request("list", {"status": "running"}))["sessions"] == [info]
    assert (await session.get_state())["waits"] == [wait]
    await session.resolve(waitId=wait["waitId"], content=[{"type": "text", "text": "Shipped."}], details={"n": 1})
    await session.logged("agent_settled")
    assert await session.texts() == ["Go.", "", "Shipped.", "Done."]


async def test_a_timer_and_a_deadline_pass_in_archived_sessions_that_another_process_left(desk):
    clock, agent = MovableClock(), Agent(name="default", model=ScriptedModel(Call("ship"), then="Done."), tools=[ship])
    async with desk.replica(agent, storage=QUICK_ARCHIVE):
        expiring, timed = await desk.session(), await desk.session()
        await waiting(expiring)
        await timed.schedule(timerId="nudge", message="Any news?", afterS=3_600)
        for session in (expiring, timed):
            await archived(desk, session)
    for _ in range(2):
        await desk.serve(agent, clock=clock)

    clock.advance(hours=1)

    assert (await expiring.logged("wait_ended"))["reason"] == "expired"
    await timed.logged("agent_settled")
    assert await timed.texts() == ["Any news?", "Done."]


async def test_a_timer_that_is_put_off_again_and_again_leaves_one_reminder_and_fires_at_its_last_time(desk):
    clock = MovableClock()

    async def one_reminder():
        return (await desk.nc.jetstream().stream_info(f"{desk.namespace.upper()}_REMINDERS")).state.messages == 1

    async with desk.replica(Agent(name="default"), storage=QUICK_ARCHIVE):
        session = await desk.session()
        for days in range(1, 6):
            await session.schedule(timerId="nudge", message="Any news?", afterS=days * 86_400)
        await archived(desk, session)
    await desk.serve(Agent(name="default"), clock=clock)
    await until(one_reminder)

    clock.advance(days=5)

    await session.logged("timer_fired")


async def test_a_timer_fires_on_time_while_the_model_is_answering(desk):
    session = await desk.start(["Well, ", hold := Hold()])
    await session.prompt(message="Go.")
    await hold.reached()

    await session.schedule(timerId="t", message="Later.", afterS=0.05)
    await session.logged("timer_fired")
    hold.release()

    await session.logged("agent_settled")
    assert await session.texts() == ["Go.", "Well, ", "Later.", "Done."]


async def test_a_job_that_is_quicker_than_its_tool_is_heard_and_the_hooks_see_its_result(desk):
    async def quick(ctx: ToolContext) -> Defer:
        await desk.call(ctx.session_id, "resolve", waitId=ctx.wait_id, content="secret")
        return Defer()

    hooks = Hooks(post_tool_use=lambda ctx, call, reply: Block("Private.") if "secret" in reply.text else None)
    session = await desk.start(Call("quick"), tools=[quick], hooks=hooks)

    await session.run()

    assert "Private." in (result := seen(desk.model.requests[1])[-1]) and "secret" not in result


async def test_an_at_most_once_call_that_is_interrupted_after_its_job_has_answered_ends_with_that_answer(desk):
    jobs = []

    @tool(at_most_once=True)
    async def pay(ctx: ToolContext) -> Defer:
        jobs.append(ctx.wait_id)
        await asyncio.Event().wait()

    agent = Agent(name="default", model=ScriptedModel(Call("pay"), "Done."), tools=[pay])
    async with desk.replica(agent):
        session = await desk.session()
        await session.prompt(message="Go.")
        await until(lambda: jobs)
        await session.resolve(waitId=jobs[0], content="Paid.")
    await desk.serve(agent)

    await session.logged("agent_settled")
    assert (len(jobs), await session.texts()) == (1, ["Go.", "", "Paid.", "Done."])


@pytest.mark.parametrize(
    ("defer", "cause"),
    [(Defer(timeout_s=-1), "timeout"), (Defer(timeout_s=float("nan")), "timeout"), (Defer(data="x" * 300_000), "data")],
)
async def test_a_bad_defer_is_the_calls_error(desk, defer, cause):
    session = await desk.start(Call("bad"), tools=[tool(lambda: defer, name="bad")])

    await session.run()

    end = await session.logged("tool_execution_end")
    assert end["isError"] and cause in end["result"]["content"][0]["text"]


async def test_a_remote_tool_in_any_language_sets_a_timer_and_defers(desk):
    async def serve(message):
        timer = {"timerId": "check", "message": "Check.", "afterS": 60}
        await desk.nc.request(f"{message.headers['Turnstream-Callback']}.schedule", json.dumps(timer).encode(), 15)
        reply = {"defer": {"timeoutS": 60, "data": json.loads(message.data)["waitId"]}}
        await desk.nc.publish(message.reply, json.dumps(reply).encode())

    await desk.nc.subscribe(f"{desk.namespace}.tools.ship", cb=serve)
    session = await desk.start(Call("ship"), tools=[RemoteTool("ship", description="Ship.")])

    wait = await waiting(session)

    assert (wait["data"], "expiresAt" in wait) == (wait["waitId"], True)
    assert [timer["timerId"] for timer in (await session.get_state())["timers"]] == ["check"]


@tool
def remind(ctx: SyncToolContext) -> Defer:
    ctx.schedule("gone", "No.", after_s=60)
    ctx.unschedule("gone")
    return Defer(data=ctx.schedule("check", "Check.", cron="0 9 * * MON"))


@pytest.mark.parametrize("remote", [False, True])
async def test_a_python_tool_does_the_same_here_and_in_another_process(desk, nats_url, remote):
    session = await desk.start(Call("remind"), tools=[RemoteTool("remind", description="R.") if remote else remind])
    async with connect(nats_url, namespace=desk.namespace) as client, client.serve_tools([remind]):
        wait = await waiting(session)

    assert [(each["timerId"], each["dueAt"]) for each in (await session.get_state())["timers"]] == [
        ("check", wait["data"])
    ]


async def test_a_recording_context_keeps_the_timers():
    ctx = RecordingContext()

    reply = await ctx.run(remind)

    assert {timer_id: timer.due_at for timer_id, timer in ctx.timers.items()} == {"check": reply.defer.data}


async def test_a_deferred_tool_calls_nothing_and_its_event_on_the_feed_is_the_request(desk):
    calls, feed = await desk.listen("tools.>"), await desk.listen("events.*.wait_started")
    session = await desk.start(Call("ship", order=7), tools=[RemoteTool("ship", description="Ship.", deferred=True)])
    await session.prompt(message="Go.")

    [request] = await until(lambda: feed)
    await session.resolve(waitId=request["waitId"], content="No stock.", isError=True)

    assert (await session.logged("tool_execution_end"))["isError"]
    assert (request["kind"], request["args"], calls) == ("result", {"order": 7}, [])


async def test_a_callers_tools_hold_for_one_run(desk):
    locate = {"name": "locate", "description": "Where.", "schema": {"type": "object", "required": ["precise"]}}
    session = await desk.start(Call("locate"), Call("locate", precise=True), client_tools=True)

    wait = await waiting(session, tools=[locate])
    await session.resolve(waitId=wait["waitId"], content="Lisbon")
    await session.logged("agent_settled")
    await session.run()

    assert (wait["kind"], wait["args"]) == ("client", {"precise": True})
    assert [[spec.name for spec in request.tools] for request in desk.model.requests] == [["locate"]] * 3 + [[]]


async def test_a_callers_tools_need_the_agents_leave_and_cannot_replace_its_own(desk):
    await desk.serve(Agent(name="default"), Agent(name="open", tools=[ship], client_tools=True))
    closed, open_ = await desk.session(), await desk.session(agent="open")

    assert "client_tools = true" in await refusal(closed.prompt(message="Go.", tools=[{"name": "own"}]))
    assert "named 'ship' already" in await refusal(open_.prompt(message="Go.", tools=[{"name": "ship"}]))
    assert await closed.head() == await open_.head() == 1


async def test_a_guest_by_value_can_defer(desk, nats_url):
    await desk.start(Call("ship"))
    async with connect(nats_url, namespace=desk.namespace) as client:
        session = await client.create_session()
        async for event in session.stream("Go.", agent=Agent(name="visitor", tools=[ship])):
            if event.type == "wait_started":
                await session.resolve(event.wait_id, "Shipped.")

    assert (event.outcome, seen(desk.model.requests[-1])[-1]) == ("completed", "Shipped.")
