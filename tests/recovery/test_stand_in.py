"""The thread that answers for a worker whose event loop is blocked."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import nats
import pytest

from tests.support.nats import NatsServer
from tests.support.waiting import until
from turnstream.scheduling import stand_in as module
from turnstream.scheduling.stand_in import stand_in


async def ask(url, question=b"held"):
    async with await nats.connect(url) as nc:
        try:
            return (await nc.request("worker", question, timeout=0.5)).data
        except nats.errors.Error:
            return None


def ask_with_this_loop_blocked(url):
    with ThreadPoolExecutor() as pool:
        return pool.submit(asyncio.run, ask(url)).result()


def standing_in(nc):
    return stand_in(nc, "worker", {b"held": b"yes"}.get)


def threads():
    return [thread for thread in threading.enumerate() if "stand-in" in thread.name]


@pytest.fixture
def server(tmp_path):
    with NatsServer(tmp_path, "authorization {user: ada, password: secret}") as server:
        yield server


async def test_it_signs_in_as_its_worker_and_answers_for_a_bounded_time(server, monkeypatch, caplog):
    url = server.url.replace("//", "//ada:secret@")
    async with await nats.connect(server.url, user="ada", password="secret") as nc, standing_in(nc):
        await until(lambda: ask(url), what="the stand-in")
        assert ask_with_this_loop_blocked(url) == b"yes"
        assert await ask(url, b"not held") is None

        monkeypatch.setattr(module, "MAX_BLOCKED_S", 0)
        assert ask_with_this_loop_blocked(url) is None
        assert "ask_with_this_loop_blocked" in caplog.text
    assert threads() == []


async def test_it_stops_even_if_it_never_got_a_connection(server):
    async with await nats.connect(server.url.replace("//", "//ada:secret@"), allow_reconnect=False) as nc:
        async with standing_in(nc):
            pass
        server.stop()
        async with standing_in(nc):
            await until(lambda: nc.is_closed)
    assert threads() == []
