"""Creating, listing, reading, settings, and the options of every write."""

from tests.support.desk import refusal, seen
from tests.support.waiting import until
from turnstream import Agent
from turnstream.protocol.messages import Usage
from turnstream.testing import Hold, ScriptedModel


async def test_a_key_names_one_session_and_comes_back_with_each_answer(desk):
    await desk.start()
    session = await desk.session(key="ticket 7 > *", name="Refund", metadata={"plan": "gold"})

    assert await desk.request("create", {"key": "ticket 7 > *"}) == {"sessionId": session.id, "created": False}
    reply, finished = await session.run(), await session.logged("input_finished")
    assert (finished["key"], finished["metadata"], finished["text"]) == ("ticket 7 > *", {"plan": "gold"}, "Done.")
    assert reply.items() >= {name: finished[name] for name in finished.keys() - {"type", "sessionId", "time"}}.items()


async def test_a_request_id_gets_its_first_reply_or_with_wait_its_outcome(desk):
    session = await desk.start()
    first = await session.prompt(message="Go.", requestId="r")
    await session.logged("agent_settled")

    assert await session.prompt(message="Go.", requestId="r") == first
    assert (await session.run("Go.", requestId="r"))["text"] == "Done."
    assert "conflict" in await refusal(session.prompt(message="Stop.", requestId="r"))
    assert "conflict" in await refusal(session.steer(message="Go.", requestId="r"))
    assert len(desk.model.requests) == 1


async def test_create_and_fork_remember_their_request_ids(desk):
    session = await desk.start()
    created, forked = await desk.request("create", {"requestId": "r"}), await session.fork(requestId="r")
    await session.run()

    assert await desk.request("create", {"requestId": "r"}) == created
    assert await session.fork(requestId="r") == forked
    assert "conflict" in await refusal(desk.create(requestId="r", name="Other"))
    assert "conflict" in await refusal(session.fork(requestId="r", seq=1))


async def test_a_refusal_is_not_remembered_and_a_repeat_is_not_held_to_its_old_head(desk):
    session = await desk.start()
    body = {"customType": "note", "requestId": "r", "expectedSeq": 2}

    assert "conflict" in await refusal(session.append_entry(**body))
    await session.set_session_name(name="Named")
    assert await session.append_entry(**body) == await session.append_entry(**body) == {"seq": 3}


async def test_list_pages_newest_first_and_filters(desk):
    hold = Hold()
    await desk.serve(Agent(name="default", model=ScriptedModel(hold)), Agent(name="other"))
    running, closed, other = await desk.session(), await desk.session(key="k"), await desk.session(agent="other")
    fork = await desk.fork(closed)
    await closed.close(wait=True)
    await running.prompt(message="Go.")
    await hold.reached()

    async def listed(**filters):
        page = await desk.request("list", {"limit": 1} | filters)
        assert len(page["sessions"]) <= 1
        rest = await listed(**filters | {"cursor": page["cursor"]}) if "cursor" in page else []
        return [one["sessionId"] for one in page["sessions"]] + rest

    assert await listed() == [fork.id, other.id, closed.id, running.id]
    assert await listed(agent="other") == [other.id]
    assert await listed(key="k") == await listed(closed=True) == [closed.id]
    assert await listed(parent=closed.id) == [fork.id]
    assert await listed(status="running") == [running.id]
    assert await listed(status="idle", agent="default", closed=False) == [fork.id]
    assert await listed(archived=True) == await listed(key="none") == []
    assert (await desk.request("list", {"key": "k"}))["sessions"][0]["head"] == await closed.head()


async def test_a_prompt_for_an_agent_with_no_worker_is_answered_when_one_comes(desk):
    agent = Agent(name="default", model=ScriptedModel("Late."), shell=True)
    await desk.serve(agent, only=["api"])
    session = await desk.session()
    await session.prompt(message="Go.")
    [info] = (await desk.request("agents", {}))["agents"]
    assert (info["name"], info["shell"], info["online"]) == ("default", True, False)

    await desk.serve(agent, only=["turns"])
    assert (await session.logged("input_finished"))["text"] == "Late."
    await desk.ready()


async def test_the_state_shows_the_partial_answer_the_queues_and_the_usage(desk):
    hold = Hold()
    session = await desk.start(["One.", Usage(input=3, output=4, total_tokens=7)], ["So far", hold])
    await session.run()
    accepted = await session.prompt(message="Go.")
    await hold.reached()
    steer = await session.steer(message="Faster.")

    state = await session.get_state()
    assert (state["status"], state["runId"], state["boundary"]) == ("running", accepted["runId"], False)
    assert state["partial"]["content"] == [{"type": "text", "text": "So far"}]
    assert (state["steering"], state["inputIds"], state["usage"]["totalTokens"]) == (["Faster."], [steer["inputId"]], 7)


async def test_events_and_messages_come_in_pages_and_at_any_point(desk):
    session = await desk.start("A.", "B.")
    await session.run("One.")
    middle = await session.head()
    await session.run("Two.")

    page = await session.get_events(after=2, limit=3)
    assert ([event["seq"] for event in page["events"]], page["head"]) == ([3, 4, 5], await session.head())
    assert (await session.get_events(after=999))["events"] == []
    first = await session.get_messages(limit=3)
    assert await session.texts(seq=first["seq"], after=first["next"]) == ["B."]
    assert await session.texts(seq=middle) == ["One.", "A."]
    assert await session.texts(seq=0) == []
    assert (await session.get_state(seq=middle - 1))["status"] == "running"


async def test_live_subjects_and_the_feed_carry_what_the_log_holds(desk):
    live, feed = await desk.listen("live.>"), await desk.listen("events.>")
    session = await desk.start("Hello there.")
    await session.run()
    events = await session.events()

    await until(lambda: len(feed) == len(events))
    assert [event for event in live if "seq" in event] == feed == events
    updates = [event for event in live if event["type"] == "message_update"]
    assert [event["index"] for event in updates] == list(range(len(updates)))
    assert "".join(event["assistantMessageEvent"].get("delta", "") for event in updates) == "Hello there."


async def test_a_runs_controls_hold_for_it_alone_and_the_sessions_until_changed(desk):
    main, second = ScriptedModel(then="Main."), ScriptedModel(then="Second.")
    await desk.serve(Agent(name="default", model="main"), models={"main": main, "second": second})
    session = await desk.session()

    await session.run("1", model="second", thinkingLevel="high")
    await session.run("2")
    await session.set_model(model="second")
    await session.set_thinking_level(level="low")
    await session.run("3")
    await session.set_model(model="")
    await session.run("4")

    assert [(seen(one)[-1], one.thinking_level) for one in second.requests] == [("1", "high"), ("3", "low")]
    assert [(seen(one)[-1], one.thinking_level) for one in main.requests] == [("2", "off"), ("4", "low")]


async def test_an_empty_name_clears_it_and_an_entry_never_reaches_the_model(desk):
    session = await desk.start()
    await session.set_session_name(name="Refund")
    assert (await session.get_state())["name"] == "Refund"

    await session.set_session_name(name="")
    await session.append_entry(customType="note", data={"text": "Private."})
    await session.run("Go.")
    assert "name" not in await session.get_state()
    assert seen(desk.model.requests[0]) == ["Go."]


async def test_close_aborts_clears_and_leaves_a_session_that_can_only_be_read_and_forked(desk):
    hold = Hold()
    session = await desk.start(hold)
    await session.prompt(message="Go.")
    await hold.reached()
    await session.follow_up(message="Later.")

    assert await session.close(wait=True) == await session.close(wait=True)
    assert [event["outcome"] for event in await session.events("input_finished")] == ["aborted", "cleared"]
    assert (await session.events())[-1]["type"] == "session_closed"
    for request in (session.run(), session.steer(message="Hi."), session.compact(), session.rewind(seq=1)):
        assert (await refusal(request)).startswith("closed")
    assert (await session.texts())[0] == "Go."
    assert (await (await desk.fork(session)).run())["outcome"] == "completed"
