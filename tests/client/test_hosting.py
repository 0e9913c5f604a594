import asyncio
import json
from urllib.parse import urlsplit

import nats
import pytest

from tests.support.nats import NatsServer
from tests.support.waiting import until
from turnstream.agents import Agent, Capability, GuestGone, Hooks, RemoteTool, fetch_guest, host, tool
from turnstream.agents.tools import remote
from turnstream.client.serving.hosting import serve_guest, serve_tools
from turnstream.protocol.errors import ConfigError
from turnstream.protocol.subjects import Subjects
from turnstream.protocol.tools import ToolContext
from turnstream.testing import RecordingContext, ScriptedModel


@pytest.fixture
def subjects(namespace):
    return Subjects(namespace)


@pytest.fixture
async def worker(nats_url):
    async with await nats.connect(nats_url) as connection:
        yield connection


@pytest.fixture
async def service(nats_url):
    async with await nats.connect(nats_url) as connection:
        yield connection


@pytest.fixture
async def call(worker, subjects):
    """Start a call of the remote tool `work`, as a worker would."""
    async with host(Agent(name="a", tools=[RemoteTool("work", description="")]), worker, subjects) as hosted:
        work = (await hosted.tools())["work"]
        yield lambda ctx=None, **args: asyncio.create_task((ctx or RecordingContext()).run(work, **args))


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(remote, "GUEST_SILENCE_S", 0.4)


class Gate:
    """A tool that waits to be let through."""

    def __init__(self):
        self.open, self.started, self.cancelled = asyncio.Event(), 0, 0
        self.tool = tool(self.work)

    async def work(self):
        self.started += 1
        try:
            await self.open.wait()
        except asyncio.CancelledError:
            self.cancelled += 1
            raise
        return "through"


@tool
def repeat(text: str, times: int):
    return text * times


@tool
async def work(times: int, ctx: ToolContext):
    await ctx.progress("\0" * times)
    await ctx.append_entry("note", ctx.metadata)
    return await ctx.call("repeat", text="é", times=times)


@pytest.mark.parametrize("times", [3, 2_500_000])
async def test_a_served_tool_has_its_whole_context_at_any_size(service, worker, subjects, call, times):
    ctx = RecordingContext(tools=[repeat], metadata={"user": 7})
    async with serve_tools(service, subjects, [work]):
        reply = await call(ctx, times=times)
    assert (reply.text == "é" * times, reply.is_error) == (True, False)
    assert ctx.entries == [("note", {"user": 7})]
    [update] = ctx.updates
    assert update.text == "\0" * times if times == 3 else "left out" in update.text
    assert service.stats["reconnects"] == worker.stats["reconnects"] == 0


async def test_an_entry_too_large_for_the_bus_is_refused_in_the_tool(service, subjects, call):
    @tool
    async def work(ctx: ToolContext):
        await ctx.append_entry("note", "x" * service.max_payload)

    async with serve_tools(service, subjects, [work]):
        assert "Send less" in (await call()).text


async def test_a_plain_request_with_no_headers_is_answered(service, worker, subjects):
    async def ask(body):
        return json.loads((await worker.request(subjects.tool("repeat"), json.dumps(body).encode(), 10)).data)

    request = {"sessionId": "s", "runId": "r", "toolCallId": "c", "idempotencyKey": "k", "metadata": {}}
    async with serve_tools(service, subjects, [repeat]):
        assert await ask(request | {"args": {"text": "a", "times": 2}}) == {"content": [{"type": "text", "text": "aa"}]}
        assert "too large" in (await ask(request | {"args": {"text": "a", "times": 2_000_000}}))["content"]
        assert "`args`" in (await ask(request))["content"]


async def test_replicas_share_the_calls(service, subjects, call):
    gate = Gate()
    gate.open.set()
    async with serve_tools(service, subjects, [gate.tool]), serve_tools(service, subjects, [gate.tool]):
        await call()
    assert gate.started == 1


async def test_calls_run_together_up_to_the_limit_and_the_next_is_refused(service, subjects, call):
    gate = Gate()
    async with serve_tools(service, subjects, [gate.tool], max_calls=2):
        calls = [call(RecordingContext(idempotency_key=key)) for key in "ab"]
        await until(lambda: gate.started == 2)
        assert "busy" in (await call()).text
        gate.open.set()
        assert [(await running).text for running in calls] == ["through"] * 2


async def test_cancellation_crosses_the_bus(service, subjects, call):
    gate = Gate()
    async with serve_tools(service, subjects, [gate.tool]):
        running = call()
        await until(lambda: gate.started)
        running.cancel()
        await until(lambda: gate.cancelled)


async def test_a_worker_that_takes_over_joins_the_running_call_and_sees_its_steps_again(service, subjects, call):
    gate = Gate()

    @tool
    async def work(ctx: ToolContext):
        await ctx.append_entry("first", 1)
        await gate.work()
        return await ctx.call("repeat", text="a", times=2)

    old, new = RecordingContext(), RecordingContext(tools=[repeat])
    async with serve_tools(service, subjects, [work]):
        superseded = call(old)
        await until(lambda: gate.started)
        current = call(new)
        await until(lambda: new.entries == [("first", 1)])
        received = service.stats["in_msgs"]
        superseded.cancel()
        await asyncio.wait([superseded])
        await until(lambda: service.stats["in_msgs"] > received)
        gate.open.set()
        assert (await current).text == "aa"
    assert (gate.started, gate.cancelled, old.calls) == (1, 0, [])


@pytest.mark.parametrize(("drain_s", "words"), [(30, "through"), (0, "outcome is unknown")])
async def test_leaving_lets_calls_finish_for_a_while_and_answers_the_rest(
    service, worker, subjects, call, drain_s, words
):
    gate = Gate()

    async def has_no_responder():
        try:
            await worker.request(subjects.tool("work"), timeout=10)
        except nats.errors.NoRespondersError:
            return True

    async def open_once_stopping():
        await until(has_no_responder)
        if drain_s:
            gate.open.set()

    async with serve_tools(service, subjects, [gate.tool], drain_s=drain_s):
        running = call()
        await until(lambda: gate.started)
        opener = asyncio.create_task(open_once_stopping())
    await opener
    assert words in (await running).text


async def test_a_request_routed_just_before_a_replica_unsubscribes_is_answered(nats_url, worker, subjects):
    answers = await worker.subscribe(worker.new_inbox())
    server, raced = urlsplit(nats_url), []

    async def copy(reader, writer):
        while line := await reader.readline():
            if line.startswith(b"UNSUB") and not raced:
                raced.append(line)
                await worker.flush()  # Time for the answer to an earlier ping to reach the replica.
                await worker.publish(subjects.tool("repeat"), reply=answers.subject)
                await worker.flush()
                await worker.flush()
            writer.write(line)
        writer.close()

    async def relay(reader, writer):
        upstream_reader, upstream_writer = await asyncio.open_connection(server.hostname, server.port)
        await asyncio.gather(copy(reader, upstream_writer), copy(upstream_reader, writer))

    async with (
        await asyncio.start_server(relay, "127.0.0.1", 0) as proxy,
        await nats.connect(f"nats://127.0.0.1:{proxy.sockets[0].getsockname()[1]}") as replica,
    ):
        async with serve_tools(replica, subjects, [repeat]):
            pass
        assert b"malformed" in (await answers.next_msg(10)).data


async def test_only_tools_with_distinct_names_are_served(service, subjects):
    for tools, words in [([len], "Decorate"), ([work, Gate().tool], "Two tools")]:
        with pytest.raises(ConfigError, match=words):
            await serve_tools(service, subjects, tools).__aenter__()


async def test_a_client_confined_to_one_sessions_guest_subjects_can_serve_a_guest(tmp_path, subjects):
    own = f"{subjects.namespace}.guest.s1.>"
    accounts = f"""authorization {{ users = [
        {{ user: worker, password: worker }}
        {{ user: caller, password: caller, permissions: {{ publish: ["{own}"], subscribe: ["{own}", "_INBOX.>"] }} }}
    ] }}"""
    agent = Agent(name="g", model="main", instructions="A.", capabilities=[Capability(instructions="B.", tools=[work])])
    with NatsServer(tmp_path, accounts) as server:
        async with (
            await nats.connect(server.url, user="worker", password="worker") as worker,
            await nats.connect(server.url, user="caller", password="caller") as caller,
            serve_guest(caller, subjects, "s1", agent) as ref,
        ):
            definition, tools = await fetch_guest(worker, subjects, "s1", ref.token)
            ctx = RecordingContext(tools=[repeat])
            assert (await ctx.run(tools["work"], times=100_000)).text == "é" * 100_000
            assert "- times: " in (await ctx.run(tools["work"])).text
    assert (ref.name, definition.instructions, definition.model) == ("g", "A.\n\nB.", "main")
    assert (definition.thinking_level, definition.tools, len(ctx.updates)) == (None, [work.spec], 1)


async def test_a_slow_guest_is_waited_for_and_one_that_leaves_is_gone(service, worker, subjects, impatient):
    gate = Gate()
    async with serve_guest(service, subjects, "s1", Agent(name="g", tools=[gate.tool])) as ref:
        _, tools = await fetch_guest(worker, subjects, "s1", ref.token)
        running = asyncio.create_task(RecordingContext().run(tools["work"]))
        await until(lambda: service.stats["in_msgs"] > 12, what="more checks than a silence lasts")
        assert not running.done()
    with pytest.raises(GuestGone):
        await running
    with pytest.raises(GuestGone):
        await fetch_guest(worker, subjects, "s1", ref.token)
    assert gate.cancelled == 1


async def test_a_guest_whose_connection_closes_mid_call_is_gone(service, worker, subjects, impatient):
    gate = Gate()
    async with serve_guest(service, subjects, "s1", Agent(name="g", tools=[gate.tool])) as ref:
        _, tools = await fetch_guest(worker, subjects, "s1", ref.token)
        running = asyncio.create_task(RecordingContext().run(tools["work"]))
        await until(lambda: gate.started)
        await service.close()
        with pytest.raises(GuestGone):
            await running


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"model": ScriptedModel()}, "cannot bring a Model"),
        ({"hooks": Hooks()}, "has hooks"),
        ({"instructions": "x" * 2_000_000}, "Shorten them"),
    ],
)
async def test_a_guest_that_cannot_travel_is_refused(service, subjects, fields, words):
    with pytest.raises(ConfigError, match=words):
        await serve_guest(service, subjects, "s1", Agent(name="g", **fields)).__aenter__()
