"""Rating an answer."""

import json

from tests.support.desk import refusal
from turnstream.testing import Hold


async def test_a_rating_is_logged_once_in_format_1_even_after_the_session_has_closed(desk):
    session = await desk.start()
    rating = {"inputId": (await session.run())["inputId"], "score": -0.5, "comment": "Curt.", "actor": "ann"}
    await session.close(wait=True)

    assert await session.rate(**rating, requestId="r") == await session.rate(**rating, requestId="r")

    [rated] = await session.events("answer_rated")
    assert rated.items() >= rating.items()
    assert {json.loads(commit)["v"] for commit in (await session.get_commits())["commits"]} == {1}


async def test_a_rating_leaves_a_run_alone_and_no_model_sees_it(desk):
    hold = Hold()
    session = await desk.start("One.", [hold, "Two."])
    first = await session.run()
    await session.prompt(message="Again.")
    await hold.reached()

    await session.rate(inputId=first["inputId"], score=1, comment="Splendid.")
    hold.release()

    assert (await session.logged("input_finished", 2))["text"] == "Two."
    await session.logged("agent_settled", 2)
    await session.run()
    assert len(desk.model.requests) == 3
    assert "Splendid" not in repr(desk.model.requests[-1].messages)


async def test_an_answer_that_has_left_the_context_can_be_rated_also_in_a_fork(desk):
    session = await desk.start()
    input_id = (await session.run())["inputId"]
    await session.rewind(seq=1)
    fork = await desk.fork(session)

    await session.rate(inputId=input_id, score=0)
    await fork.rate(inputId=input_id, score=1)

    assert [event["score"] for event in await session.events("answer_rated")] == [0]


async def test_a_bad_rating_is_refused_with_its_cause(desk):
    session = await desk.start()
    input_id = (await session.run())["inputId"]

    assert "no input 'other'" in await refusal(session.rate(inputId="other", score=1))
    for score in (1.01, -2, "good", True, None):
        assert "score" in await refusal(session.rate(inputId=input_id, score=score))
    assert "too_large" in await refusal(session.rate(inputId=input_id, score=1, comment="x" * 10_001))
    assert not await session.events("answer_rated")
