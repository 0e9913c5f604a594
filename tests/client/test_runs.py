import asyncio

import pytest

from tests.client.stand_in import SESSION, USAGE, error
from tests.support.waiting import until
from turnstream import Agent, CancellationToken, CommandError, RunCancelled


@pytest.fixture
async def session(api, client):
    api.commit("input_accepted", runId="r1")
    api.replies["prompt"] = [{"inputId": "i1", "runId": "r1", "seq": 1, "disposition": "started"}]
    return await client.open_session(SESSION)


def finish(api, input_id="i1", outcome="completed"):
    return api.commit("input_finished", runId="r1", inputIds=[input_id], outcome=outcome, usage=USAGE, text=input_id)


def settle(api, outcome="completed"):
    return api.commit("agent_settled", runId="r1", aborted=outcome == "aborted", outcome=outcome)


async def start(api, session, **options):
    run = asyncio.create_task(session.run("hi", **options))
    await until(lambda: api.bodies("prompt"))
    return run


@pytest.mark.parametrize("heard", [(0, 1, 2), (2,), (0,), ()])
async def test_a_run_gives_its_own_answer_whatever_part_of_its_ending_is_heard(api, session, short_silence, heard):
    api.state["runId"] = "r1"
    run = await start(api, session)

    ending = [finish(api), finish(api, "a-follow-up"), settle(api)]
    api.state.clear()
    await api.announce(*[ending[position] for position in heard])

    result = await run
    assert (result.text, result.point.seq) == ("i1", 4)


async def test_a_run_that_is_heard_to_its_end_costs_one_request(api, session):
    api.requests.clear()
    run = await start(api, session)

    await api.announce(finish(api), settle(api))
    await run

    assert [command for command, _ in api.requests] == ["prompt"]


async def test_a_token_cancelled_beforehand_sends_nothing(api, session):
    token = CancellationToken()
    token.cancel()

    with pytest.raises(RunCancelled):
        await session.run("hi", cancel=token)
    with pytest.raises(RunCancelled):
        await anext(session.stream("hi", cancel=token))

    assert api.bodies("prompt") == []


async def test_a_token_aborts_its_own_run_by_id(api, session):
    token = CancellationToken()
    api.replies["abort"] = [{"seq": 1}]
    run = await start(api, session, cancel=token)

    token.cancel()
    [abort] = await until(lambda: api.bodies("abort"))
    await api.announce(finish(api, outcome="aborted"), settle(api, "aborted"))

    assert abort["runId"] == "r1"
    with pytest.raises(RunCancelled):
        await run


async def test_an_abort_that_was_refused_is_not_passed_over(api, session):
    token = CancellationToken()
    api.replies["abort"] = [error("forbidden")]
    run = await start(api, session, cancel=token)

    token.cancel()
    await until(lambda: api.bodies("abort"))
    await session.get_state()  # Its reply comes behind the refusal.
    await api.announce(finish(api), settle(api))

    with pytest.raises(CommandError, match="Refused"):
        await run


async def test_a_guest_is_supplied_again_when_the_worker_has_lost_it(api, session, monkeypatch):
    monkeypatch.setattr("turnstream.client.runs.SILENCE_S", 0.01)
    api.replies["resume_pending"] = [{"pending": True}] * 1000
    api.state = {"runId": "r1", "status": "awaiting_guest"}
    run = await start(api, session, agent=Agent(name="visitor"))

    resume, *_ = await until(lambda: api.bodies("resume_pending"))
    await api.announce(finish(api), settle(api))

    assert resume["guest"] == api.bodies("prompt")[0]["guest"]
    assert (await run).text == "i1"


async def test_a_hosted_agent_takes_over_a_joined_run_once_its_guest_is_found_gone(api, session, monkeypatch):
    monkeypatch.setattr("turnstream.client.runs.SILENCE_S", 0.01)
    api.replies["resume_pending"] = [api.replies["prompt"][0] | {"pending": True}] * 1000
    api.state = {"runId": "r1", "status": "awaiting_guest"}
    run = asyncio.create_task(session.resume_pending(agent="critic"))

    again, *_ = await until(lambda: api.bodies("resume_pending")[1:])
    await api.announce(finish(api), settle(api))

    assert (again["agent"], (await run).text) == ("critic", "i1")
