"""Two replicas of every service, and callers who race."""

import asyncio

import pytest

from tests.support.desk import seen
from tests.support.stack import Refused
from turnstream import Agent, CommandError
from turnstream.testing import Hold, ScriptedModel

RACERS = 12


@pytest.fixture
async def model(desk):
    model = ScriptedModel(then=lambda request: f"Re: {seen(request)[-1]}")
    for _ in range(2):
        await desk.serve(Agent(name="default", model=model))
    return model


def race(request):
    return asyncio.gather(*map(request, range(RACERS)), return_exceptions=True)


async def test_racing_prompts_start_one_run(desk, model):
    session, hold = await desk.session(), Hold()
    model.add([hold, "Done."])
    replies = await race(lambda number: session.prompt(message=str(number)))
    hold.release()
    await session.logged("agent_settled")

    assert [reply.code for reply in replies if isinstance(reply, Refused)] == ["busy"] * (RACERS - 1)
    assert len(model.requests) == 1


async def test_a_request_id_sent_many_times_at_once_takes_effect_once(desk, model):
    session = await desk.session()

    for request in (
        lambda _: session.run("Go.", requestId="prompt"),
        lambda _: session.append_entry(customType="note", requestId="entry"),
        lambda _: session.fork(requestId="fork"),
        lambda _: desk.request("create", {"requestId": "create"}),
    ):
        replies = await race(request)
        assert replies == [replies[0]] * RACERS
    assert (len(model.requests), len(await session.events("entry_appended"))) == (1, 1)
    assert len((await desk.request("list", {}))["sessions"]) == 3


async def test_one_of_many_writers_that_expect_the_same_head_wins(desk, model):
    session = await desk.session()
    replies = await race(lambda number: session.append_entry(customType="note", data=number, expectedSeq=1))

    assert [reply for reply in replies if not isinstance(reply, Refused)] == [{"seq": 2}]


async def test_racing_creates_with_one_key_give_one_session(desk, model):
    replies = await race(lambda _: desk.request("create", {"key": "ticket"}))

    assert len({reply["sessionId"] for reply in replies}) == sum(reply["created"] for reply in replies) == 1
    assert len((await desk.request("list", {}))["sessions"]) == 1


async def test_follow_up_prompts_each_get_their_own_answer_in_the_order_accepted(desk, model):
    session = await desk.session()
    replies = await race(lambda number: session.run(str(number), streamingBehavior="followUp"))

    assert [reply["text"] for reply in replies] == [f"Re: {number}" for number in range(RACERS)]
    accepted = [[event["message"]["inputId"]] for event in await session.events("input_accepted")]
    assert [event["inputIds"] for event in await session.events("input_finished")] == accepted


async def test_whichever_replica_is_asked_sees_the_partial_answer_and_can_abort(desk, model):
    session = await desk.session()
    for _ in range(6):
        model.add(["Half", hold := Hold()])
        await session.prompt(message="Go.")
        await hold.reached()

        assert (await session.get_state())["partial"]["content"][0]["text"] == "Half"
        await session.abort(wait=True)
        assert (await session.get_state())["status"] == "idle"


async def test_a_replica_whose_connection_is_closed_for_good_says_so_and_stops(desk):
    with pytest.raises(CommandError, match="closed the connection for good"):
        async with desk.replica(Agent(name="default")) as services:
            await services.store.bus.nc.close()
            await services.until_disconnected()
