"""Workers as real processes, and what their tools have done."""

import json
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from tests.chaos.load import insist
from tests.store import raw
from tests.support.stack import ServiceProcess, caller, replica
from tests.support.waiting import until

PATIENCE_S = 60


class Deployment:
    def __init__(self, url, api, folder, stack, replicas):
        self.url, self.api, self.folder, self._stack, self._replicas = url, api, folder, stack, replicas
        self.processes = {}
        (folder / "journal").touch()

    async def start(self, *services, drain_s=20):
        """One process for each name, or list of names. Returns them when they are serving."""
        config = self.folder / f"{len(self.processes)}.toml"
        config.write_text(
            "[agents.default]\n"
            'tools = ["tests.recovery.tools:TOOLS"]\nshell = true\ncompaction.keep_recent_tokens = 1\n'
            f"[workers]\ndrain_s = {drain_s}\n[storage]\nreplicas = {self._replicas}\n"
        )
        started = [
            self._stack.enter_context(ServiceProcess(self.url, self.api.namespace, config, "--only", only))
            for only in services
        ]
        for one in started:
            self.processes[one.process.pid] = one
            await until(lambda one=one: "Serving" in one.log.read_text(), what=f"{one.log}", timeout_s=PATIENCE_S)
        return started

    async def run_here(self, *services):
        """Services that the test will not harm, which start faster in its own process."""
        await self._stack.enter_async_context(replica(self.url, self.api.namespace, only=services))

    async def send(self, subject, **body):
        return await insist(partial(self.api.request, subject, body, 3), subject)

    async def session(self, *prompts):
        session = (await self.send("create", metadata={"folder": str(self.folder)}, key="the-session"))["sessionId"]
        for prompt in prompts:
            await self.run(session, prompt)
        return session

    async def run(self, session, prompt):
        finished = await self.send(f"{session}.prompt", message=prompt, requestId=prompt, wait=True)
        assert finished["outcome"] == "completed", finished

    async def begin(self, session, tool):
        """Have the model call the tool. Returns the process in which it is running."""
        await self.send(f"{session}.prompt", message=f"call {tool}", requestId=f"call {tool}")
        return self.processes[(await self.executed(tool))[0]["pid"]]

    def executions(self, tool):
        entries = map(json.loads, (self.folder / "journal").read_text().split("\n")[:-1])
        return [entry for entry in entries if entry["tool"] == tool]

    async def executed(self, tool, times=1):
        await until(lambda: len(self.executions(tool)) >= times, what=f"{tool} to run", timeout_s=PATIENCE_S)
        return self.executions(tool)

    def open_gate(self):
        (self.folder / "gate").touch()

    async def events(self, session, event_type=None):
        events = (await self.send(f"{session}.get_events"))["events"]
        return [event for event in events if event_type in (None, event["type"])]

    async def settled(self, session):
        """The outcome of each input, once the session is idle and the feed equals its log."""

        async def idle():
            return (await self.send(f"{session}.get_state"))["status"] == "idle"

        async def fed():
            feed = await insist(partial(raw.feed, self.api.nc, self.api.namespace, session), "the feed")
            return raw.first_appearances(feed) == await self.events(session)

        await until(idle, what="the run to settle", timeout_s=PATIENCE_S)
        await until(fed, what="the feed to equal the log", timeout_s=PATIENCE_S)
        return [end["outcome"] for end in await self.events(session, "input_finished") for _ in end["inputIds"]]

    async def results(self, session):
        return [end["result"]["content"][0]["text"] for end in await self.events(session, "tool_execution_end")]


@asynccontextmanager
async def deployed(url, namespace, folder, replicas=1):
    async with caller(url, namespace) as api, AsyncExitStack() as stack:
        deployment = Deployment(url, api, folder, stack, replicas)
        try:
            yield deployment
        finally:
            deployment.open_gate()
    for process in deployment.processes.values():
        assert "Traceback" not in (log := process.log.read_text()), log


def done_by(worker):
    return f"done by {worker.process.pid}"
