"""Shared and hosted NATS has limits. The services work within each, or refuse to start and name the remedy."""

import asyncio
import json

import pytest

from tests.store import raw
from tests.store.rig import hub_and_leaf, rigged
from tests.support.nats import NatsServer
from tests.support.stack import Refused, caller, replica
from turnstream import Agent
from turnstream.bus.core import NoAnswer
from turnstream.bus.streams import Streams
from turnstream.protocol.errors import ConfigError
from turnstream.testing import Hold


def account(limits):
    return f"accounts {{ A {{ jetstream {{ {limits} }}, users: [{{user: a, password: a}}] }} }}\nno_auth_user: a\n"


async def test_sessions_run_within_small_batches_few_unacknowledged_items_and_a_short_duplicate_window(tmp_path):
    limits = "jetstream { limits { max_request_batch: 2, max_ack_pending: 5, duplicate_window: 1s } }\n"
    with NatsServer(tmp_path, limits + account("max_ack_pending: 3")) as server:
        async with rigged(server.url, "hosted") as rig:
            for session in await asyncio.gather(*(rig.session("hello") for _ in range(8))):
                assert raw.first_appearances(await rig.feed(session)) == await rig.events(session)


async def test_more_sessions_than_the_account_has_streams_take_turns(tmp_path):
    with NatsServer(tmp_path, account("max_streams: 20")) as server:
        async with rigged(server.url, "hosted") as rig:
            sessions = await asyncio.gather(*(rig.session("hello") for _ in range(24)))
            await rig.start()

            assert await asyncio.gather(*(rig.run(one, "again") for one in sessions)) == ["Heard 3 messages."] * 24


async def test_when_every_stream_is_at_work_a_newcomer_is_told_the_remedy(tmp_path, monkeypatch):
    monkeypatch.setattr("turnstream.store.lifecycle.live_limit.WAIT_FOR_STREAM_S", 0.3)
    with NatsServer(tmp_path, account("max_streams: 16")) as server:
        async with rigged(server.url, "hosted") as rig:
            holds = []
            with pytest.raises(Refused, match=r"unavailable.*raise the account's max_streams"):
                while len(holds) < 16:
                    session = await rig.session()
                    holds.append(Hold())
                    rig.model.add([holds[-1], "done"])
                    await rig.api.call(session, "prompt", message="wait")
                    await holds[-1].reached()

            for hold in holds:
                hold.release()
            await rig.settled(session)
            await rig.session("now there is room")


@pytest.mark.parametrize(
    ("config", "remedy"),
    [
        (account("max_bytes_required: true"), "Turn max_bytes_required off"),
        (account("max_streams: 5"), "max_streams leaves no stream for sessions. Raise it"),
        ("accounts { A { users: [{user: a, password: a}] }, B { jetstream: enabled } }\nno_auth_user: a", "Enable it"),
    ],
    ids=["max_bytes_required", "max_streams", "no JetStream"],
)
async def test_an_account_that_cannot_hold_a_store_is_refused_at_start(tmp_path, config, remedy):
    with NatsServer(tmp_path, config) as server, pytest.raises(ConfigError, match=remedy):
        async with replica(server.url, "hosted", Agent(name="default")):
            pass


async def test_services_on_a_leaf_node_use_the_jetstream_of_the_domain_that_they_are_given(tmp_path, monkeypatch):
    async with hub_and_leaf(tmp_path) as (hub, leaf):
        async with caller(leaf.url, "hosted") as on_leaf, caller(hub.url, "hosted") as on_hub:
            monkeypatch.setenv("TURNSTREAM_NATS_JETSTREAM_DOMAIN", "hub")
            async with rigged(leaf.url, "hosted") as rig:
                session = await rig.session("hello")
                await rig.archive(session)
                assert await rig.run(session, "again") == "Heard 3 messages."
            assert await raw.streams(on_hub.nc, "hosted") and not await raw.streams(on_leaf.nc, "hosted")

        monkeypatch.setenv("TURNSTREAM_NATS_JETSTREAM_DOMAIN", "misspelt")
        with pytest.raises(ConfigError, match="Check --jetstream-domain"):
            async with replica(leaf.url, "hosted", Agent(name="default")):
                pass


def test_a_write_that_the_server_sheds_is_one_to_try_again():
    shed = {"error": {"code": 429, "err_code": 10167, "description": "too many requests"}}
    with pytest.raises(NoAnswer):
        Streams.acknowledged(json.dumps(shed).encode())


async def test_a_burst_that_overflows_the_servers_buffer_loses_nothing(tmp_path):
    server = NatsServer(tmp_path, "jetstream { max_buffered_msgs: 2 }")
    if server.version < (2, 11):
        pytest.skip("This server has no max_buffered_msgs.")
    with server:
        async with rigged(server.url, "hosted") as rig:
            for session in await asyncio.gather(*(rig.session("hello") for _ in range(20))):
                assert raw.first_appearances(await rig.feed(session)) == await rig.events(session)
        assert "Dropping messages" in server.log.read_text()
