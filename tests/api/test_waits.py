"""Callers who wait, give up and ask again. NATS never says that one has left."""

import asyncio
import json

import pytest

from tests.support.desk import refusal
from tests.support.waiting import until
from turnstream.api.commands import in_flight, waiting
from turnstream.pools import Holder, on_behalf_of
from turnstream.testing import Hold


@pytest.fixture
def waits(monkeypatch):
    """The commands whose outcome the api is waiting for."""
    under_way, outcome = [], waiting.outcome

    async def counted(claims, log, command, reply):
        under_way.append(command)
        try:
            return await outcome(claims, log, command, reply)
        finally:
            under_way.remove(command)

    monkeypatch.setattr(waiting, "outcome", counted)
    return under_way


async def held(desk):
    """A session in the middle of an answer."""
    session = await desk.start([hold := Hold(), "At last."])
    await session.prompt(message="Go.")
    await hold.reached()
    return session, hold


def wait_behind(session, request_id):
    return asyncio.create_task(session.run("Next.", streamingBehavior="followUp", requestId=request_id))


async def test_resends_share_one_wait_and_only_the_latest_callers_are_kept(desk, waits, monkeypatch):
    monkeypatch.setattr(in_flight, "MAX_IN_FLIGHT", 5)
    monkeypatch.setattr(in_flight, "MAX_CALLERS", 3)
    session, hold = await held(desk)
    replies = await desk.nc.subscribe(inbox := desk.nc.new_inbox())
    body = json.dumps({"message": "Next.", "streamingBehavior": "followUp", "wait": True, "requestId": "r"}).encode()

    for _ in range(20):
        await desk.nc.publish(f"{desk.namespace}.api.{session.id}.prompt", body, reply=inbox)
        await session.get_state()
    await until(lambda: waits)
    assert len(waits) == 1
    hold.release()

    answers = [json.loads((await replies.next_msg(10)).data) for _ in range(20)]
    assert [answer.get("outcome") or answer["error"]["code"] for answer in answers] == (
        ["unavailable"] * 17 + ["completed"] * 3
    )
    assert len(await session.events("input_accepted")) == 2


@pytest.fixture
def two_waits(monkeypatch):
    monkeypatch.setattr(in_flight, "MAX_WAITS", 2)


async def test_a_tenant_past_its_share_of_the_waits_loses_its_own_oldest_and_not_anothers(two_waits):
    flight, sent_away = in_flight.InFlight(lambda callers, _: sent_away.extend(callers)), []

    async def wait(job):
        flight.count_as_wait(job)
        await asyncio.Future()

    for caller in ("noisy 1", "noisy 2", "quiet 1"):
        with on_behalf_of(Holder.of(caller.split()[0])):
            flight.start(caller, wait)
        await asyncio.sleep(0)

    assert sent_away == ["noisy 1"]
    await flight.drain()


async def test_past_the_limit_the_wait_that_was_asked_for_longest_ago_makes_way(two_waits, desk, waits):
    session, hold = await held(desk)
    wanted, abandoned = wait_behind(session, "wanted"), wait_behind(session, "abandoned")
    await until(lambda: len(waits) == 2)

    resent, newcomer = wait_behind(session, "wanted"), wait_behind(session, "new")

    assert (await refusal(abandoned)).startswith("unavailable: This api replica has too many newer waits.")
    hold.release()
    assert [reply["outcome"] for reply in await asyncio.gather(wanted, resent, newcomer)] == ["completed"] * 3
    assert (await wait_behind(session, "abandoned"))["outcome"] == "completed"
    assert len(await session.events("input_accepted")) == 4


async def test_another_request_with_the_id_of_one_that_waits_is_a_conflict(desk, waits):
    session, hold = await held(desk)
    first = wait_behind(session, "r")
    await until(lambda: waits)

    assert (await refusal(session.run("Other.", streamingBehavior="followUp", requestId="r"))).startswith("conflict")
    hold.release()
    await first
