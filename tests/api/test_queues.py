"""Input and aborts while a run is in progress."""

import asyncio
from itertools import pairwise

import pytest

from tests.support.desk import refusal, seen
from turnstream.testing import Hold


async def held(desk, **agent):
    """A session in the middle of an answer to "Go."."""
    hold = Hold()
    session = await desk.start(["Half", hold], **agent)
    await session.prompt(message="Go.")
    await hold.reached()
    return session, hold


async def test_during_a_run_a_prompt_a_compaction_and_a_rewind_are_busy(desk):
    session, _ = await held(desk)

    for request in (session.prompt(message="Hi."), session.compact(), session.rewind(seq=1)):
        assert (await refusal(request)).startswith("busy")
    assert (await refusal(session.fork())).startswith("not_a_boundary")


async def test_streaming_behavior_queues_when_busy_and_starts_when_idle(desk):
    session, hold = await held(desk)
    assert (await session.prompt(message="Also.", streamingBehavior="steer"))["disposition"] == "queued"
    hold.release()
    await session.logged("agent_settled")

    assert (await session.prompt(message="Next.", streamingBehavior="steer"))["disposition"] == "started"


@pytest.mark.parametrize(
    ("modes", "turns"),
    [
        ({}, [["S1", "S2"], ["F1"], ["F2"]]),
        ({"steering_mode": "one-at-a-time", "follow_up_mode": "all"}, [["S1"], ["S2"], ["F1", "F2"]]),
    ],
)
async def test_steers_join_before_follow_ups_as_the_modes_say(desk, modes, turns):
    session, hold = await held(desk, **modes)
    for number in (1, 2):
        await session.follow_up(message=f"F{number}")
        await session.steer(message=f"S{number}")
    hold.release()
    await session.logged("agent_settled")

    requests = [seen(request) for request in desk.model.requests]
    assert [after[len(before) + 1 :] for before, after in pairwise(requests)] == turns


async def test_clear_queue_returns_the_texts_and_tells_those_who_wait(desk):
    session, _ = await held(desk)
    waiter = asyncio.create_task(session.run("Later.", streamingBehavior="followUp"))
    await session.logged("queue_update")
    await session.steer(message="Now.")

    assert await session.clear_queue() == {"steering": ["Now."], "followUp": ["Later."]}
    assert (await waiter)["outcome"] == "cleared"


@pytest.mark.parametrize(("queue", "outcome"), [("keep", "deferred"), ("clear", "cleared"), ("continue", "completed")])
async def test_an_abort_stops_the_answer_mid_stream_and_does_with_the_queue_as_told(desk, queue, outcome):
    session, _ = await held(desk)
    waiter = asyncio.create_task(session.run("Later.", streamingBehavior="followUp"))
    await session.logged("queue_update")
    await session.abort(queue=queue, wait=True)

    assert (await session.events("agent_settled"))[0]["aborted"]
    assert (await waiter)["outcome"] == outcome
    assert (await session.texts())[:2] == ["Go.", "Half"]
    await session.run("Next.")
    assert "Half" not in seen(desk.model.requests[-1])
    assert ("Later." in seen(desk.model.requests[-1])) == (queue != "clear")


async def test_an_abort_of_nothing_or_of_another_run_does_nothing(desk):
    session, hold = await held(desk)
    await session.abort(runId="another", queue="clear", wait=True)
    hold.release()
    settled = await session.logged("agent_settled")

    for abort in (session.abort(wait=True), session.abort_retry(), session.abort_bash()):
        assert await abort == {"seq": settled["seq"]}
    assert settled["outcome"] == "completed"


async def test_resume_pending_only_joins_a_healthy_run(desk):
    session, hold = await held(desk)
    joined = await session.resume_pending(thinkingLevel="high", requestId="r")
    await session.steer(message="Also.")
    hold.release()

    finished = await session.resume_pending(thinkingLevel="high", requestId="r", wait=True)
    assert (finished["pending"], finished["runId"], finished["outcome"]) == (True, joined["runId"], "completed")
    assert [request.thinking_level for request in desk.model.requests] == ["off", "off"]
    assert await session.resume_pending(wait=True) == {"pending": False}
