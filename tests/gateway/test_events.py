import asyncio
import json
import logging
import socket

import httpx
import pytest

from tests.client.stand_in import SESSION, StandIn
from tests.gateway.support import Watcher, gateway_replica, post, refusal, serving, watching
from tests.support.waiting import until
from turnstream.client.following.live import Listener
from turnstream.gateway import gateway
from turnstream.gateway.streams import channels
from turnstream.testing import Hold


def live_subscriptions(http):
    return [each for each in http.nc._subs.values() if ".live." in each.subject]


async def test_a_watcher_that_joins_mid_answer_gets_the_text_so_far_and_then_the_rest(http, bus, session, model):
    middle, end = Hold(), Hold()
    model.add(["One ", "two ", middle, "three", end])
    async with watching(http, session) as early:
        await post(http, f"/{session}/prompt", message="Count.")
        await early.shows("One two ")
        async with watching(http, session) as late:
            await late.shows("One two ")
            state = await bus.call(session, "get_state")
            assert [event["type"] for event in late.events[-2:]] == ["message_start", "message_partial"]
            assert late.events[-1] == {
                "type": "message_partial",
                "sessionId": session,
                "after": late.events[-2]["seq"],
                "message": state["partial"],
            }
            middle.release()
            await late.shows("One two three")
            await early.shows("One two three")
            end.release()
            await late.sees("agent_settled")
            await early.sees("agent_settled")
    assert early.logged == late.logged == await bus.events(session)
    assert late.ids == [event.get("seq") for event in late.events]


async def test_lost_deltas_are_made_up_for_with_a_partial(http, session, model, monkeypatch):
    hear = Listener.hear

    async def lossy(listener, message):
        if json.loads(message.data).get("assistantMessageEvent", {}).get("delta") != "lost ":
            await hear(listener, message)

    monkeypatch.setattr(Listener, "hear", lossy)
    before, after, end = Hold(), Hold(), Hold()
    model.add(["One ", before, "lost ", after, "three", end])
    async with watching(http, session) as first, watching(http, session) as second:
        await post(http, f"/{session}/prompt", message="Count.")
        await first.shows("One ")
        before.release()
        await after.reached()
        after.release()
        await first.shows("One lost three")
        await second.shows("One lost three")
        end.release()


async def test_watchers_that_join_at_any_moment_build_the_right_text(http, bus, session, model):
    holds = [Hold() for _ in range(20)]
    model.add([step for number, hold in enumerate(holds) for step in (f"{number} ", hold)])
    text = "".join(f"{number} " for number in range(20))

    async def watch():
        async with watching(http, session) as watcher:
            await watcher.shows(text)
            ready.append(watcher)
            await watcher.sees("agent_settled")

    ready = []
    async with asyncio.TaskGroup() as group:
        group.create_task(watch())
        await bus.call(session, "prompt", message="Count.")
        for hold in holds[:-1]:
            group.create_task(watch())
            await hold.reached()
            hold.release()
            await bus.call(session, "append_entry", customType="tick")
        await until(lambda: len(ready) == len(holds))
        holds[-1].release()
    log = await bus.events(session)
    assert all(watcher.logged == log for watcher in ready)


async def test_last_event_id_outranks_after_and_resumes_on_another_replica(http, bus, session, nats_url, namespace):
    await post(http, f"/{session}/prompt", message="Hi.", wait=True)
    async with watching(http, session, after=2) as first:
        await first.sees("agent_settled")
    await post(http, f"/{session}/prompt", message="Again.", wait=True)

    async with (
        gateway_replica(nats_url, namespace) as other,
        watching(other, session, {"Last-Event-ID": str(first.ids[-1])}, after=2) as second,
    ):
        await second.sees("agent_settled")

    assert first.logged + second.logged == (await bus.events(session))[2:]


async def test_a_watcher_that_is_ahead_of_the_replica_gets_nothing_twice(http, bus, session, monkeypatch):
    hear, caught_up = Listener.hear, asyncio.Event()

    async def late(listener, message):
        await caught_up.wait()
        await hear(listener, message)

    monkeypatch.setattr(Listener, "hear", late)
    async with watching(http, session):
        await post(http, f"/{session}/prompt", message="Hi.", wait=True)
        async with watching(http, session, after=len(await bus.events(session))) as ahead:
            caught_up.set()
            await bus.call(session, "close")
            await ahead.sees("session_closed")
    assert [event["type"] for event in ahead.events] == ["session_closed"]


async def test_an_event_above_max_payload_arrives_whole_live_and_from_the_log(http, session):
    data = "line\n\ndata: \u2028\r" * 80_000
    async with watching(http, session) as live:
        await post(http, f"/{session}/append_entry", customType="large", data=data)
        async with watching(http, session) as later:
            for watcher in (live, later):
                assert (await watcher.sees("entry_appended"))["entry"]["data"] == data


async def test_watchers_share_a_subscription_and_leaving_does_not_stop_the_run(http, bus, session, model):
    model.add(["One ", hold := Hold(), "two"])
    async with watching(http, session) as first, watching(http, session) as second:
        await post(http, f"/{session}/prompt", message="Count.", requestId="r")
        await first.shows("One ")
        await second.shows("One ")
        assert len(live_subscriptions(http)) == 1
    await until(lambda: not live_subscriptions(http))

    hold.release()

    assert (await bus.call(session, "prompt", message="Count.", requestId="r", wait=True))["text"] == "One two"


async def test_a_watcher_that_does_not_read_is_dropped_slows_no_one_and_resumes(http, bus, session, caplog):
    caplog.set_level(logging.INFO, "turnstream.gateway")
    transport = httpx.AsyncHTTPTransport(verify=False, socket_options=[(socket.SOL_SOCKET, socket.SO_RCVBUF, 65_536)])
    async with (
        httpx.AsyncClient(base_url=http.base_url, transport=transport) as own,
        own.stream("GET", f"/v1/sessions/{session}/events") as unread,
        watching(http, session) as prompt,
    ):
        for _ in range(100):
            head = (await bus.call(session, "append_entry", customType="large", data="x" * 500_000))["seq"]
            await until(lambda head=head: prompt.ids[-1:] == [head])
            if "Dropped a slow watcher" in caplog.text:
                break
        assert caplog.text.count("Dropped a slow watcher") == 1
        await (slow := Watcher()).read(unread)
    assert slow.ids[-1] < head

    async with watching(http, session, {"Last-Event-ID": str(slow.ids[-1])}) as resumed:
        await until(lambda: resumed.ids[-1:] == [head])
    assert slow.ids + resumed.ids == prompt.ids == list(range(1, head + 1))


async def test_a_watcher_that_never_reads_again_loses_its_place(http, bus, session, monkeypatch):
    monkeypatch.setattr("turnstream.telemetry.http.KEEP_ALIVE_S", 0.1)
    async with http.stream("GET", f"/v1/sessions/{session}/events"):
        await until(lambda: live_subscriptions(http))

        async def abandoned():
            await bus.call(session, "append_entry", customType="large", data="x" * 500_000)
            return not live_subscriptions(http)

        await until(abandoned)


@pytest.fixture
def two_watchers(monkeypatch):
    monkeypatch.setattr(channels, "MAX_WATCHERS_PER_SESSION", 1)
    monkeypatch.setattr(channels, "MAX_WATCHERS", 2)


async def test_watchers_past_the_limits_are_refused_until_one_leaves(two_watchers, http, bus, session):
    second, third = await bus.create(), await bus.create()
    async with watching(http, session):
        assert refusal(await http.get(f"/v1/sessions/{session}/events")) == (503, "unavailable")
        async with watching(http, second):
            assert refusal(await http.get(f"/v1/sessions/{third}/events")) == (503, "unavailable")
        await until(lambda: len(live_subscriptions(http)) == 1)
        async with watching(http, third) as watcher:
            await watcher.sees("session_created")


async def test_a_quiet_stream_has_heartbeats(http, session, monkeypatch):
    for module in ("watching", "response"):
        monkeypatch.setattr(f"turnstream.gateway.streams.{module}.HEARTBEAT_S", 0.01)
    async with watching(http, session, after=1) as watcher:
        await until(lambda: watcher.comments >= 2)
    assert watcher.events == []


async def test_deleting_ends_the_stream_and_tells_a_watcher_that_was_away(http, session):
    async with watching(http, session) as present:
        await present.sees("session_created")
        await post(http, f"/{session}/delete", wait=True)
        await asyncio.wait_for(present.ended, 10)
    async with watching(http, session, after=1) as away:
        await asyncio.wait_for(away.ended, 10)

    assert [event["type"] for event in away.events] == ["session_deleted"]
    assert away.events == present.events[-1:]
    assert refusal(await http.get(f"/v1/sessions/{session}/events?after={away.ids[-1]}")) == (404, "not_found")


async def test_leaving_the_gateway_ends_its_streams_and_waits(bus, namespace, session, model):
    model.add([hold := Hold(), "Done."])
    block = gateway(bus.nc, namespace, "127.0.0.1", 0)
    async with serving(await block.__aenter__()) as http, watching(http, session) as watcher:
        waiting = asyncio.create_task(http.post(f"/v1/sessions/{session}/prompt", json={"message": "Hi", "wait": True}))
        await hold.reached()

        await block.__aexit__(None, None, None)

        await asyncio.wait_for(watcher.ended, 10)
        assert refusal(await waiting) == (503, "unavailable")
        assert refusal(await http.get(f"/v1/sessions/{session}/events")) == (503, "unavailable")
        hold.release()


async def test_a_watcher_whose_log_goes_back_is_told_to_start_again(nats_url, namespace):
    async with gateway_replica(nats_url, namespace) as http:
        api = await StandIn(http.nc, namespace).start()
        api.commit(), api.commit("timer_set", dueAt=5)
        async with watching(http, SESSION) as watcher:
            await watcher.sees("timer_set")
            await api.announce(api.commit("session_closed"))
            await watcher.sees("session_closed")
            sent = api.log[:]

            del api.log[1:]
            await api.announce(api.commit(time=2))
            await asyncio.wait_for(watcher.ended, 10)

    assert watcher.events == [*sent, {"type": "log_restored", "sessionId": SESSION}]
    assert watcher.ids == [1, 2, 3, 0]
