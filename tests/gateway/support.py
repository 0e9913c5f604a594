"""A gateway behind a real uvicorn, and a reader of its event streams."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager

import httpx
import uvicorn

from tests.support.stack import caller
from tests.support.waiting import until
from turnstream.gateway import gateway
from turnstream.telemetry.http import Peers

SECRET = "a-main-token-for-tests-0123456789abcdef"


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


@asynccontextmanager
async def serving(app):
    """An HTTP client of this application."""
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    peers = Peers(app)
    server = uvicorn.Server(
        uvicorn.Config(peers, http=peers.protocol, log_config=None, access_log=False, lifespan="off")
    )
    server.config.load()
    server.lifespan = server.config.lifespan_class(server.config)
    await server.startup([listener])
    try:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        async with httpx.AsyncClient(base_url=url, timeout=20, trust_env=False, verify=False) as http:
            yield http
    finally:
        server.servers[0].close()
        for connection in list(server.server_state.connections):
            connection.transport.abort()
        if tasks := server.server_state.tasks:
            await asyncio.wait(tasks, timeout=5)


@asynccontextmanager
async def gateway_replica(nats_url, namespace):
    """A client of a gateway that has its own NATS connection, `http.nc`."""
    async with (
        caller(nats_url, namespace) as own,
        gateway(own.nc, namespace, "127.0.0.1", 0) as app,
        serving(app) as http,
    ):
        http.nc = own.nc
        yield http


async def post(http, path, headers=None, /, **body):
    response = await http.post(f"/v1/sessions{path}", json=body, headers=headers)
    assert response.status_code == 200, response.text
    return response.json()


def refusal(response):
    return response.status_code, response.json()["error"]["code"]


class Watcher:
    """What an EventSource would have seen so far."""

    def __init__(self):
        self.events, self.ids, self.comments = [], [], 0

    async def read(self, response):
        fields, pending = {}, b""
        async for chunk in response.aiter_bytes():
            *lines, pending = (pending + chunk).split(b"\n")
            for line in lines:
                name, _, value = line.decode().partition(": ")
                self.comments += line.startswith(b":")
                if line:
                    fields[name] = value
                    continue
                assert "event" not in fields
                if "data" in fields:
                    self.events.append(json.loads(fields["data"]))
                    self.ids.append(int(fields["id"]) if "id" in fields else None)
                fields = {}

    @property
    def logged(self):
        return [event for event in self.events if "seq" in event]

    def of_type(self, kind):
        return [event for event in self.events if event["type"] == kind]

    async def sees(self, kind):
        return (await until(lambda: self.of_type(kind), what=kind))[0]

    @property
    def streamed_text(self):
        """The last answer, as a page would build it from partials and deltas alone."""
        text = ""
        for event in self.events:
            if event["type"] == "message_start":
                text = ""
            elif event["type"] == "message_partial":
                text = "".join(block["text"] for block in event["message"]["content"])
            elif event["type"] == "message_update":
                text += event["assistantMessageEvent"].get("delta", "")
        return text

    async def shows(self, text):
        await until(lambda: self.streamed_text == text, what=repr(text))


@asynccontextmanager
async def watching(http, session, headers=None, **params):
    async with http.stream("GET", f"/v1/sessions/{session}/events", params=params, headers=headers) as response:
        assert response.status_code == 200, await response.aread()
        assert response.headers["content-type"].startswith("text/event-stream")
        assert response.headers["cache-control"] == "no-store, no-transform"
        watcher = Watcher()
        watcher.ended = asyncio.create_task(watcher.read(response))
        try:
            yield watcher
        finally:
            watcher.ended.cancel()
            await asyncio.wait([watcher.ended])
