"""The client against the real services."""

import asyncio
import base64
import json
from contextlib import aclosing

import pytest

import turnstream
from tests.support.nats import NatsServer
from tests.support.waiting import until
from turnstream import (
    Agent,
    CancellationToken,
    Capability,
    CommandError,
    Compaction,
    ImageContent,
    Input,
    RunCancelled,
    RunControls,
    RunFailed,
    command,
    events,
    tool,
)
from turnstream.testing import Call, Hold, ModelError, ScriptedModel


@tool
async def repeat(text: str, times: int) -> str:
    """Repeat a text."""
    return text * times


@command
async def shout(args: str) -> str:
    """Say it louder."""
    return args.upper()


@pytest.fixture
def model():
    return ScriptedModel(context_window=100_000_000)


@pytest.fixture
def other_model():
    return ScriptedModel(then="From the other model.", reasoning=True)


@pytest.fixture
async def client(nats_url, namespace, model, other_model):
    host = Agent(
        name="default",
        model=model,
        tools=[repeat],
        capabilities=[Capability(commands=[shout])],
        shell=True,
        compaction=Compaction(keep_recent_tokens=1),
    )
    agents = [host, Agent(name="expert", model="other")]
    async with turnstream.serve(agents, models={"other": other_model}, nats=nats_url, namespace=namespace) as client:
        yield client


@pytest.fixture
async def session(client):
    return await client.create_session()


async def texts(session):
    return [message.text for message in await session.messages()]


async def held(model, run, *before):
    """Start a run, and give its task once the model has stopped in the middle of its answer."""
    hold = Hold()
    model.add([*before, hold, "Done."])
    task = asyncio.create_task(run)
    await hold.reached()
    return task, hold


async def test_a_key_finds_its_session_and_an_unknown_id_finds_none(client):
    first = await client.create_session(key="T-1", name="Printer", metadata={"tier": 2})
    await client.create_session("expert")

    found, opened = await client.create_session(key="T-1"), await client.open_session(first.id)
    assert found.id == opened.id
    assert (first.created, found.created, opened.created) == (True, False, False)
    assert [(info.name, info.metadata) async for info in client.sessions(agent="default")] == [("Printer", {"tier": 2})]
    assert {agent.name for agent in await client.agents()} == {"default", "expert"}
    for unknown in ("nobody", None):
        with pytest.raises(CommandError) as refusal:
            await client.open_session(unknown)
        assert refusal.value.code == "not_found"


async def test_a_run_returns_only_when_its_follow_ups_are_answered_too(session, model):
    run, hold = await held(model, session.run("first"))
    model.add("Steered.", "Followed up.", "Next.")
    await session.input().follow_up("later")
    await session.input().push("meanwhile")
    hold.release()

    result = await run

    assert (result.text, result.point) == ("Steered.", await session.point())
    assert await texts(session) == ["first", "Done.", "meanwhile", "Steered.", "later", "Followed up."]
    assert (await session.run("next")).text == "Next."


async def test_a_failed_run_raises_and_the_session_goes_on(session, model):
    model.add(ModelError("final", "The key is revoked."), "Better.")

    with pytest.raises(RunFailed, match="revoked") as failure:
        await session.run("hi")

    assert failure.value.code == "model_error"
    assert (await session.run("again")).text == "Better."


async def test_a_token_stops_an_answer_midway(session, model):
    token = CancellationToken()
    run, _ = await held(model, session.run("hi", cancel=token), "Half")

    token.cancel()

    with pytest.raises(RunCancelled):
        await run
    assert [(message.text, message.stop_reason) for message in (await session.messages())[1:]] == [("Half", "aborted")]


async def test_a_token_cancelled_afterwards_leaves_the_next_run_alone(session, model):
    token = CancellationToken()
    model.add("One.")
    await session.run("one", cancel=token)
    run, hold = await held(model, session.run("two"))

    token.cancel()
    assert (await session.get_state()).status == "running"
    hold.release()

    assert (await run).text == "Done."


async def test_an_abort_from_elsewhere_cancels_the_run(client, session, model):
    run, _ = await held(model, session.run("hi"))

    await (await client.open_session(session.id)).abort()

    with pytest.raises(RunCancelled):
        await run


async def test_a_run_outlives_its_caller_and_resume_pending_joins_it(client, session, model):
    assert await session.resume_pending() is None
    caller, hold = await held(model, session.run("hi"))
    caller.cancel()
    subject = f"{client.namespace}.api.{session.id}.resume_pending"
    asked = await client.nc.subscribe(subject)

    joined = asyncio.create_task(session.resume_pending())
    request = json.loads((await asked.next_msg(10)).data)
    assert (await client.request("resume_pending", request, session.id))["pending"]  # So it is in the log.
    hold.release()

    assert (await joined).text == "Done."


@pytest.mark.parametrize("agent", [None, Agent(name="visitor")])
async def test_a_run_repeated_under_its_request_id_gives_the_first_result_at_once(session, model, agent, monkeypatch):
    monkeypatch.setattr("turnstream.client.following.live.SILENCE_S", 3_600)
    model.add("Once.")
    job = {"input": "hi", "agent": agent, "request_id": "job-1"}

    async with asyncio.timeout(30):
        assert await session.run(**job) == await session.run(**job)
        assert [event async for event in session.stream(**job)] == await session.events(after=1)


async def test_a_stream_is_the_runs_log_with_its_deltas_in_place(session, model):
    model.add(Call("repeat", text="ab", times=2), ["Hel", "lo"])

    streamed = [event async for event in session.stream("hi")]

    assert [event for event in streamed if isinstance(event, events.LoggedEvent)] == await session.events(after=1)
    last_start = max(at for at, event in enumerate(streamed) if isinstance(event, events.MessageStart))
    assert [event.message.text for event in streamed[last_start:][:6]] == ["", "", "Hel", "Hello", "Hello", "Hello"]


async def test_a_watcher_that_joins_mid_answer_gets_the_text_before_it(session, model):
    joining, ending = Hold(), Hold()
    model.add(["So ", "far, ", joining, "so good.", ending])
    await session.prompt("hi")
    await joining.reached()

    async with aclosing(session.watch(after=(await session.point()).seq - 1)) as watched:
        await anext(watched)
        joining.release()
        updates = [await anext(watched)]
        while updates[-1].message.text != "So far, so good.":
            updates.append(await anext(watched))
        ending.release()

    assert "".join(update.assistant_message_event.delta or "" for update in updates) == "So far, so good."


async def test_guests_and_controls_hold_for_one_run(session, model, other_model):
    @tool
    async def secret() -> str:
        """Tell the secret."""
        return "42"

    model.add(Call("secret"), "From the guest.", "From the host.")

    await session.run("1", agent="expert")
    await session.run("2", controls=RunControls(model="other", thinking_level="high"))
    await session.run("3", agent=Agent(name="visitor", instructions="Be brief.", tools=[secret]))
    await session.run("4")

    messages = await session.messages()
    speakers = [message.agent for message in messages if message.role == "assistant" and message.text]
    assert speakers == ["expert", "default", "visitor", "default"]
    assert [request.thinking_level for request in other_model.requests] == ["off", "high"]
    assert [message.text for message in messages if message.role == "toolResult"] == ["42"]


async def test_a_point_can_be_inspected_forked_and_rewound_to(session, model):
    model.add("One.", "Two.", "Other.")
    point = (await session.run("one")).point
    await session.run("two")

    view, fork = await session.inspect(point), await session.fork(point)
    await fork.run("other")
    await session.rewind(point.seq)

    assert view == await session.inspect(point.seq)
    assert (view.events[-1].seq, view.state.boundary) == (point.seq, True)
    assert [message.text for message in view.messages] == await texts(session) == ["one", "One."]
    assert await texts(fork) == ["one", "One.", "other", "Other."]
    for misuse in (fork.inspect, fork.fork, fork.rewind):
        with pytest.raises(CommandError, match=f"belongs to session {session.id}"):
            await misuse(point)


async def test_messages_far_above_max_payload_travel_unseen(client, session, model):
    image = ImageContent(data=base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(1_500_000)).decode(), mime_type="image/png")
    model.add(Call("repeat", text="x", times=1_500_000), "Seen.")

    streamed = [event async for event in session.stream(Input("Look.", images=[image], actor="ann"))]

    asked, _, result, _ = await session.messages()
    assert (asked.content[1], asked.actor, len(result.text)) == (image, "ann", 1_500_000)
    [ended] = [event for event in streamed if isinstance(event, events.AgentEnd)]
    assert ended.messages[2].text == result.text
    async with client.feed(types=[events.AgentEnd]) as feed:
        assert await anext(aiter(feed)) == ended


async def test_each_other_command_is_a_method(session, model):
    model.add("One.", "Two.")
    await session.run("one")
    assert (await session.prompt("two", wait=True)).text == "Two."
    model.add(*["A summary."] * 2)
    assert "A summary." in (await session.compact("Be short.")).summary
    assert [info.name for info in await session.commands()] == ["shout"]
    assert await session.execute_command("shout", "hi") == "HI"
    assert (await session.bash("echo hi")).output == "hi\n"
    await session.abort_bash()
    await session.abort_retry()
    await session.steer("never mind")
    assert (await session.input().clear()).steering == ["never mind"]
    await session.set_session_name("Named")
    await session.set_model("other")
    await session.set_thinking_level("low")
    seq = await session.append_entry("note", {"a": 1})
    with pytest.raises(CommandError) as stale:
        await session.append_entry("note", expected_seq=seq - 1)

    state = await session.get_state()
    assert (state.name, state.model, state.thinking_level, state.seq) == ("Named", "other", "low", seq)
    assert stale.value.code == "conflict"


async def test_a_closed_session_is_readable_and_a_deleted_one_ends_its_watchers(session):
    await session.close()
    await session.close()
    with pytest.raises(CommandError) as refusal:
        await session.run("hi")
    assert (refusal.value.code, await session.is_closed()) == ("closed", True)
    watched = session.watch()
    assert [(await anext(watched)).type for _ in range(2)] == ["session_created", "session_closed"]

    await session.delete()

    assert [event.type async for event in watched] == ["session_deleted"]


async def test_runs_go_on_when_the_client_that_serve_gave_is_closed(client, session, model, nats_url):
    hold = Hold()
    model.add([hold, "Done."])
    await session.prompt("hi", request_id="job-1")

    await client.close()
    hold.release()

    async with turnstream.connect(nats_url, namespace=client.namespace) as other:
        assert (await (await other.open_session(session.id)).run("hi", request_id="job-1")).text == "Done."


async def test_a_stream_has_no_gap_or_repeat_across_a_restart_of_nats(tmp_path):
    hold = Hold()
    agent = Agent(name="default", model=ScriptedModel(["Before. ", hold, "After."], then="Before. After."))
    with NatsServer(tmp_path) as server:
        async with turnstream.serve([agent], nats=server.url) as client:
            session = await client.create_session()
            streamed = []

            async def read():
                async for event in session.stream("hi"):
                    streamed.append(event)

            reading = asyncio.create_task(read())
            await until(lambda: any(isinstance(event, events.MessageUpdate) for event in streamed))
            server.kill()
            hold.release()
            await asyncio.to_thread(server.start)
            await reading

            assert [event for event in streamed if isinstance(event, events.LoggedEvent)] == await session.events(1)
            assert (await texts(session))[-1] == "Before. After."
