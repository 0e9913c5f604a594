"""Peers that keep the HTTP server waiting."""

import asyncio
import socket
from contextlib import asynccontextmanager

import pytest
from starlette.requests import Request
from starlette.responses import Response

from tests.support.waiting import until
from turnstream.telemetry import http

LARGE = b"x" * 20_000_000


async def app(scope, receive, send):
    body = await Request(scope, receive).body()
    if scope["path"] == "/late":
        await asyncio.sleep(4 * http.KEEP_ALIVE_S)
    await Response(LARGE if scope["path"] == "/large" else body)(scope, receive, send)


@pytest.fixture
def lost(monkeypatch):
    """The connections that the server has let go of."""
    lost, original = [], http.Connection.connection_lost
    monkeypatch.setattr(http.Connection, "connection_lost", lambda *call: lost.append(original(*call)))
    return lost


@asynccontextmanager
async def sent(*requests):
    """A reader for each. The server stops before their connections close."""
    peers = []
    try:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            async with http.serve_http(app, listener):
                for request in requests:
                    peers.append(await asyncio.open_connection(*listener.getsockname()))
                    peers[-1][1].write(request)
                yield [reader for reader, _ in peers]
    finally:
        for _, writer in peers:
            writer.close()


def get(path):
    return b"GET %b HTTP/1.1\r\nHost: localhost\r\n\r\n" % path


async def test_a_peer_that_asks_or_reads_nothing_is_cut_off_but_not_one_that_waits(lost, monkeypatch, caplog):
    monkeypatch.setattr(http, "KEEP_ALIVE_S", 0.05)
    async with sent(get(b"/late"), b"", b"GET / HTTP/1.1\r\nHo", get(b"/large")) as [waiting, *_]:
        assert await waiting.readline() == b"HTTP/1.1 200 OK\r\n"
        await until(lambda: len(lost) == 4)
    assert not caplog.records


async def test_a_peer_that_reads_nothing_does_not_outlast_the_server(lost, monkeypatch, caplog):
    monkeypatch.setattr(http, "GRACE_S", 0.05)
    async with sent(get(b"/large")) as [stalled]:
        await stalled.readline()
    assert len(lost) == 1 and not caplog.records


async def test_an_offer_of_http2_is_declined_quietly_and_the_body_is_kept(caplog):
    offer = b"POST / HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade\r\nUpgrade: h2c\r\nContent-Length: 2\r\n\r\n{}"
    async with sent(offer) as [reader]:
        await reader.readuntil(b"content-length: 2\r\n")
    assert not caplog.records
