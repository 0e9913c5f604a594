"""A site for a browser, what a user does on the page, and a connection that can fail."""

import asyncio
import re
import shutil
import socket
import struct
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from urllib.parse import urlencode

from playwright.async_api import expect

from tests.support.waiting import until
from turnstream import Agent
from turnstream.agents import Config
from turnstream.runtime import running
from turnstream.testing import ScriptedModel

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
TIMEOUT_MS = 20_000


def find_browser():
    return next(filter(None, map(shutil.which, BROWSERS)), None)


class Site:
    def __init__(self, context, api):
        self.context, self.api = context, api
        self.model = ScriptedModel()
        self.services = AsyncExitStack()
        self.address = "127.0.0.1:0"
        self.faults = []
        context.set_default_timeout(TIMEOUT_MS)
        context.on("weberror", lambda error: self.faults.append(error.error.stack))
        context.on("console", lambda line: "Content Security Policy" in line.text and self.faults.append(line.text))

    async def serve(self, *answers, others=(), name="default", **settings):
        """Start the services, or start them again on the same port."""
        await self.services.aclose()
        self.model.add(*answers)
        config = Config.of([Agent(name=name, model=self.model, **settings), *others])
        services = running(config, self.api.nc, namespace=self.api.namespace, http=self.address)
        self.address = (await self.services.enter_async_context(services)).http

    async def open(self, session=None, *, through=None, **place):
        page = await self.context.new_page()
        fragment = urlencode({"session": session, **place} if session else place)
        await page.goto(f"http://{through.address if through else self.address}/#{fragment}")
        return page

    async def state_with(self, session, condition):
        async def state():
            return condition(found := await self.api.call(session, "get_state")) and found

        return await until(state)

    async def logged(self, session, kind):
        return [event for event in await self.api.events(session) if event["type"] == kind]


def waits_for_a_person(state):
    return state["pendingApprovals"] or any(wait["kind"] != "agent" for wait in state["waits"])


def answers(page):
    return page.locator(".answer .blocks > .text")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def composer(page):
    return page.get_by_label("Message", exact=True)


def fact(page, name):
    return page.locator(f"[data-fact='{name}']")


def shown_session(page):
    return re.search(r"session=([\w-]+)", page.url)[1]


async def say(page, text, pressing=None):
    await composer(page).fill(text)
    await (button(page, pressing).click() if pressing else composer(page).press("Enter"))
    await expect(composer(page)).to_have_value("")


class Wire:
    """Between a page and its gateway. While `losing` is in a request, the gateway gets it and its reply is lost."""

    def __init__(self, target):
        self.losing, self.lost, self.limit = None, 0, float("inf")
        self.flowing = asyncio.Event()
        self.flowing.set()
        self._target, self._tasks = target, set()

    @classmethod
    @asynccontextmanager
    async def to(cls, site):
        wire = cls(site.address.split(":"))
        server = await asyncio.start_server(wire._connect, "127.0.0.1", 0)
        wire.address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        try:
            yield wire
        finally:
            server.close()
            for task in wire._tasks:
                task.cancel()

    async def _connect(self, from_page, to_page):
        from_gateway, to_gateway = await asyncio.open_connection(*self._target)
        doomed = False

        async def requests():
            nonlocal doomed
            while data := await from_page.read(65_536):
                doomed |= bool(self.losing and self.losing in data and self.lost < self.limit)
                to_gateway.write(data)

        async def replies():
            while data := await from_gateway.read(65_536):
                await self.flowing.wait()
                if doomed:
                    self.lost += 1
                    reset_on_close = struct.pack("ii", 1, 0)
                    to_page.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, reset_on_close)
                    return
                to_page.write(data)

        async def carry(direction):
            with suppress(ConnectionError):
                try:
                    await direction()
                finally:
                    to_page.transport.abort()
                    to_gateway.transport.abort()

        self._tasks |= {asyncio.create_task(carry(requests)), asyncio.create_task(carry(replies))}
