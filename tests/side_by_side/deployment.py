"""One namespace, in which a test runs services of either version."""

import json
import uuid
from contextlib import AsyncExitStack, suppress

import httpx
import nats.errors

from tests.side_by_side import programs
from tests.side_by_side.agents import agent
from tests.store import raw
from tests.support.nats import free_port
from tests.support.stack import replica
from tests.support.waiting import until
from turnstream import File, Storage, Workers
from turnstream.testing import MovableClock

PATIENCE_S = 60

NEWER_FILES = [File.of("notes.txt", "Zoë's notes.".encode("utf-16")).raw]
"""The release could not read this file, so an input that has it moves its session to the checkout's format."""


class ReleaseFailed(AssertionError):
    """Something raised in the release's process."""


class Site:
    def __init__(self, url, api, folder, stack, release_log):
        self.url, self.api, self.folder, self._stack = url, api, folder, stack
        self.release_log = release_log
        """Gives what the release's process has logged during this test."""

    async def release(self, *services, agents=("default",), http=None, ahead_s=0, **storage):
        """Start services of the release. They run until the test ends, or until `aclose()` on the result.

        `agents` are names from `agents.py`, and `ahead_s` sets the services' clock ahead.
        """
        name, running = uuid.uuid4().hex, await self._stack.enter_async_context(AsyncExitStack())
        settings = {"services": services, "agents": agents, "http": http, "ahead_s": ahead_s, "storage": storage}
        await self._ask("start", name=name, namespace=self.api.namespace, **settings)
        running.push_async_callback(self._ask, "stop", name=name)
        return running

    async def checkout(self, *services, agents=("default",), ahead_s=0, **storage):
        """As `release`, for the checkout. An agent may also be an `Agent`."""
        running, clock = await self._stack.enter_async_context(AsyncExitStack()), MovableClock()
        clock.advance(ahead_s)
        hosted = [agent(one) if isinstance(one, str) else one for one in agents]
        config = {"only": services, "clock": clock, "storage": Storage(**storage), "workers": Workers(drain_s=0)}
        await running.enter_async_context(replica(self.url, self.api.namespace, *hosted, **config))
        return running

    async def old_gateway(self):
        """Start the release's fanout service, and return an HTTP client of its gateway."""
        address = f"127.0.0.1:{free_port()}"
        await self.release("fanout", http=address)
        http = httpx.AsyncClient(base_url=f"http://{address}", timeout=PATIENCE_S, trust_env=False)
        return await self._stack.enter_async_context(http)

    async def old_client(self, program, *args):
        """Run a function of `programs` on the release's client."""
        return await self._ask("run", namespace=self.api.namespace, program=program.__name__, args=args)

    async def release_location(self):
        """The file that the release's process has imported as `turnstream`. None until that process listens."""
        with suppress(nats.errors.NoRespondersError):
            return await self._ask("location")

    async def session(self, *prompts, **fields):
        session = await self.api.create(metadata={"folder": str(self.folder)}, **fields)
        for prompt in prompts:
            await self.run(session, prompt)
        return session

    async def run(self, session, prompt, **fields):
        finished = await self.api.call(session, "prompt", message=prompt, wait=True, **fields)
        assert finished["outcome"] == "completed", finished
        return finished["text"]

    async def event(self, session, event_type):
        """Wait for the first event of this type."""

        async def logged():
            return next((event for event in await self.api.events(session) if event["type"] == event_type), None)

        return await until(logged, what=event_type, timeout_s=PATIENCE_S)

    async def started(self, prompt, event_type, **fields):
        """A new session, and the first event of this type that the prompt leads to."""
        session = await self.session(**fields)
        await self.api.call(session, "prompt", message=prompt)
        return session, await self.event(session, event_type)

    async def ask_for_approval(self, session, prompt="call refund"):
        await self.api.call(session, "prompt", message=prompt)
        return (await self.event(session, "approval_requested"))["approvalId"]

    async def reached_gate(self, version):
        """Wait until the tool `gated` runs on a worker of this version."""
        await until((self.folder / f"reached by {version}").exists, what="the tool to start", timeout_s=PATIENCE_S)

    def open_gate(self):
        (self.folder / "gate").touch()

    async def is_idle(self, session):
        return (await self.api.call(session, "get_state"))["status"] == "idle"

    async def results(self, session):
        """The text of each tool's result, once the session is idle."""
        await until(lambda: self.is_idle(session), what="the run to settle", timeout_s=PATIENCE_S)
        ends = [event for event in await self.api.events(session) if event["type"] == "tool_execution_end"]
        return [end["result"]["content"][0]["text"] for end in ends]

    async def archived(self, *sessions):
        async def have_no_stream():
            streams = await raw.streams(self.api.nc, self.api.namespace, "LOG")
            return not any(session in stream for stream in streams for session in sessions)

        await until(have_no_stream, what="the sessions to be archived", timeout_s=PATIENCE_S)

    async def commits(self, session):
        found = []
        while True:
            page = await self.api.call(session, "get_commits", after=len(found))
            found += map(json.loads, page["commits"])
            if len(found) >= page["total"]:
                return found

    async def check(self, session, *, format=1):
        """A session at rest has reached just this format, and the release's readers get each of its events.

        It needs an api and a fanout service that can read the session.
        """
        found = max(commit["v"] for commit in await self.commits(session))
        assert found == format, f"The session is in format {found}."
        logged = await self.api.events(session)
        assert await self.old_client(programs.read_session, session) == [event["seq"] for event in logged]
        own = [event["seq"] for event in logged if event["sessionId"] == session]  # A fork's prefix is not fed again.
        assert set(own) <= set(await self.old_client(programs.read_feed, session, own[-1]))

    async def _ask(self, action, /, **arguments):
        message = await self.api.nc.request(f"release-host.{action}", json.dumps(arguments).encode(), PATIENCE_S)
        if "traceback" in (reply := json.loads(message.data)):
            raise ReleaseFailed(reply["traceback"])
        return reply["result"]
