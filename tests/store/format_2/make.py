"""Made the sample store beside it. It ran on release 0.2, commit fae01c8, as `python -m tests.store.format_2.make`.

The sample stands for the stores that users have, so it is never made again. A later format gets a folder of its own.
"""

import asyncio
import gzip
import json
import sys
import tempfile
import time
from pathlib import Path

import turnstream
from tests.side_by_side.agents import LARGE_BYTES, agent
from tests.store import raw
from tests.support.nats import NatsServer
from tests.support.waiting import until
from turnstream import File, Storage, Workers
from turnstream.protocol.formats import FORMAT

FOLDER = Path(__file__).parent
NAMESPACE = "sample"
AGENTS = ("default", "lead", "helper", "thrifty")
_SETTINGS = ("name", "subjects", "retention", "storage", "max_age", "max_msgs_per_subject", "duplicate_window")
_SETTINGS += ("deny_delete", "deny_purge")


class Maker:
    def __init__(self, url, client, scratch):
        self.url, self.client, self.scratch = url, client, scratch
        self.ids = {}
        """Each session's id, by its part in the sample."""

    def serving(self, *more_agents, only=("api", "turns", "compaction", "fanout"), **storage):
        agents, settings = map(agent, AGENTS + more_agents), {"storage": Storage(**storage), "only": only}
        return turnstream.serve(agents, nats=self.url, namespace=NAMESPACE, workers=Workers(drain_s=0), **settings)

    async def cli(self, *arguments):
        command = [sys.executable, "-m", "turnstream", *map(str, arguments), "--nats", self.url]
        process = await asyncio.create_subprocess_exec(*command, "--namespace", NAMESPACE, stdout=-1)
        output, _ = await process.communicate()
        assert process.returncode == 0, arguments
        return output

    async def create(self, part, **fields):
        self.ids[part] = (await self.client.request("create", fields))["sessionId"]

    async def call(self, part, command, /, **body):
        return await self.client.request(command, body, self.ids[part])

    async def run(self, part, message, **fields):
        return await self.call(part, "prompt", message=message, wait=True, **fields)

    async def events(self, part):
        return [event async for event in self.client.read_events(self.ids[part])]

    async def until(self, part, event_type, message=None, **fields):
        async def logged():
            return next((event for event in await self.events(part) if event["type"] == event_type), None)

        if message:
            await self.call(part, "prompt", message=message, **fields)
        return await until(logged, what=f"{event_type} in {part}", timeout_s=60)

    async def waiting(self, where):
        """Sessions in which something is still to come."""
        for part, prompt, fields in [
            ("job", "call job", {}),
            ("question", "ask", {}),
            ("page's tool", "call locate", {"tools": [{"name": "locate"}]}),
        ]:
            await self.create(f"{where} {part}", agent="lead")
            await self.until(f"{where} {part}", "wait_started", prompt, **fields)
        await self.create(f"{where} approval")
        await self.until(f"{where} approval", "approval_requested", "call refund")
        for part, name, verb in [("parent", "thrifty", "delegate"), ("background parent", "lead", "dispatch")]:
            await self.create(part := f"{where} {part}", agent=name)
            self.ids[f"child of {part}"] = (await self.until(part, "approval_requested", f"{verb} call refund"))[
                "childId"
            ]
        await self.until(part, "agent_settled")
        await self.create(f"{where} tool's timer")
        await self.run(f"{where} tool's timer", "call remind")
        await self.create(f"{where} cron", tenant="acme")
        await self.call(
            f"{where} cron", "schedule", timerId="t", message="Hello.", cron="0 9 1 * *", timezone="Europe/Oslo"
        )

    async def finished(self):
        """Sessions that have used each feature, and are at rest."""
        history = [{"role": "user", "content": "I am Ann."}, {"role": "assistant", "content": "Hello."}]
        await self.create("tenant's", tenant="acme", key="order", name="Late parcel", metadata={"tier": "basic"})
        await self.run("tenant's", "Hello.", requestId="request-1")
        await self.call("tenant's", "set_metadata", metadata={"tier": "gold"})

        await self.create("tour", messages=history, instructions="Be brief.")
        await self.run("tour", "Read it.", files=[File.of("a.txt", "The file's text.").raw], instructions="Be kind.")
        await self.run("tour", "As data.", outputSchema={"type": "object"})
        await self.call("tour", "set_instructions", instructions="Be exact.")
        await self.call("tour", "set_agent", agent="lead")
        await self.run("tour", "delegate Hello.")
        self.ids["child of tour"] = (await self.until("tour", "wait_started"))["childId"]
        approval = (await self.until("tour", "approval_requested", "call refund"))["approvalId"]
        queued = (await self.call("tour", "follow_up", message="A typo."))["inputId"]
        await self.call("tour", "edit_input", inputId=queued, message="Corrected.")
        await self.call("tour", "approve", approvalId=approval, allow=True, args={"amount": 5})

        await self.create("withheld")
        for message in ("Hello.", "poison", "Hello."):
            await self.run("withheld", message)
        await self.create("retried")
        await self.run("retried", "fail")
        await self.until("retried", "agent_settled")
        await self.call("retried", "retry", wait=True)
        await self.create("large")
        await self.run("large", "x" * LARGE_BYTES)
        await self.run("large", "Hello.")
        await self.call("large", "compact", wait=True)

        await self.create("deleted", tenant="acme")
        await self.run("deleted", "Forked from.")
        self.ids["fork"] = (await self.call("deleted", "fork"))["sessionId"]
        await self.call("deleted", "delete", wait=True)
        await self.create("closed", agent="screened")
        await self.call("closed", "close", wait=True)

    async def populate(self):
        async with self.serving("screened", archive_after_s=0.5):
            await self.client.set_tenant("acme", max_runs=2, monthly_cost=50)
            await self.finished()
            await self.waiting("archived")

            async def all_archived():
                return not await raw.streams(self.client.nc, NAMESPACE, "LOG")

            await until(all_archived, timeout_s=120)
        async with self.serving():
            await self.cli("retire", "screened")
            await self.waiting("live")
            await self.run("tour", "Woken.")
            async with self.client.feed(durable="audit") as feed:
                async for _ in feed:
                    break
        async with self.serving(
            only=["api", "fanout"]
        ):  # With no worker, these prompts stay in the queue and the line.
            for part, fields in [("queued", {}), ("tenant's queued", {"tenant": "acme"})]:
                await self.create(part, **fields)
                await self.call(part, "prompt", message="Hello.")
            expected = {"madeAt": time.time(), "tenant": await self.client.request("get_tenant", {"tenant": "acme"})}
            expected["sessions"] = {part: await self.expected(part) for part in self.ids}
            await self.cli("backup", self.scratch / "backup.jsonl")
        _write("backup.jsonl", (self.scratch / "backup.jsonl").read_text())
        _write("expected.json", json.dumps(expected))
        _write("store.jsonl", "".join([json.dumps(line) + "\n" async for line in self.dump()]))

    async def expected(self, part):
        found = {"sessionId": self.ids[part], "events": await self.events(part)}
        if part != "deleted":
            found["state"] = await self.call(part, "get_state")
            found["messages"] = (await self.call(part, "get_messages"))["messages"]
        if part == "tour":
            found["request"] = await self.call(part, "get_request", seq=found["messages"][-1]["seq"])
        return found

    async def dump(self):
        """A line for each stream's configuration, followed by a line for each of its messages."""
        nc = self.client.nc
        for stream in await raw.streams(nc, NAMESPACE):
            config = (await raw.api(nc, f"STREAM.INFO.{stream}"))["config"]
            yield {"stream": {name: config[name] for name in _SETTINGS}}
            # The feed is a copy that expires, and the backup has it.
            for subject, headers, data in [] if stream.endswith("_EVENTS") else await raw.messages(nc, stream):
                yield {"subject": subject, "headers": headers, "data": data.decode()}


def _write(name, text):
    with gzip.open(FOLDER / f"{name}.gz", "xt") as file:
        file.write(text)


async def main(url, scratch):
    assert FORMAT == 2
    async with turnstream.connect(url, namespace=NAMESPACE) as client:
        await Maker(url, client, scratch).populate()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, NatsServer(scratch) as server:
        asyncio.run(main(server.url, Path(scratch)))
