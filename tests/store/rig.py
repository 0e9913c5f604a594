"""One namespace with its services in this process, and the ways in which the tests of the store look at it."""

import asyncio
import io
import json
from contextlib import AsyncExitStack, asynccontextmanager
from hashlib import sha256

from tests.store import raw
from tests.support.nats import NatsServer, free_port
from tests.support.stack import caller, replica
from tests.support.waiting import until
from turnstream import Agent, Client, tool
from turnstream.agents import Compaction, Storage
from turnstream.clock import system_clock
from turnstream.runtime import SERVICES
from turnstream.store import Store
from turnstream.store.backup import restoring, saving
from turnstream.store.format.audit import Verifier, export_line, read_export
from turnstream.store.lifecycle.importing import import_session
from turnstream.testing import Call, ScriptedModel


async def repeat(text: str, times: int = 1) -> str:
    """Repeat a text."""
    return text * times


@tool(approval=True)
async def refund(order: int) -> str:
    """Refund an order."""
    return f"refunded {order}"


def call(name, **args):
    """The prompt that makes the model call a tool."""
    return f"call {name} {json.dumps(args)}"


def _obey(request):
    last = request.messages[-1]
    if last.role == "user" and last.text.startswith("call "):
        _, name, args = last.text.split(" ", 2)
        return Call(name, **json.loads(args))
    return f"Heard {len(request.messages)} messages."


class Rig:
    def __init__(self, api, clock=system_clock):
        self.clock = clock
        self.api, self.nc, self.namespace = api, api.nc, api.namespace
        self.client = Client(api.nc, api.namespace, retry_for_s=0)
        self.model = ScriptedModel(then=_obey, context_window=10**8)
        self._running = AsyncExitStack()

    def agents(self, tools):
        compaction = Compaction(keep_recent_tokens=1)
        return [Agent(name="default", model=self.model, tools=[repeat, refund, *tools], compaction=compaction)]

    async def start(self, *, only=SERVICES, tools=(), **storage):
        """Start the services, or replace them with ones that have cached nothing."""
        await self.stop()
        url = self.nc.connected_url.geturl()
        services = replica(
            url, self.namespace, *self.agents(tools), only=only, clock=self.clock, storage=Storage(**storage)
        )
        self.store = (await self._running.enter_async_context(services)).store

    async def stop(self):
        await self._running.aclose()

    async def session(self, *prompts, **fields):
        session_id = await self.api.create(**fields)
        for prompt in prompts:
            await self.run(session_id, prompt)
        return session_id

    async def run(self, session_id, message, **fields):
        finished = await self.client.request("prompt", {"message": message, "wait": True, **fields}, session_id)
        assert finished["outcome"] == "completed", finished
        return finished["text"]

    async def state(self, session_id):
        return await self.api.call(session_id, "get_state")

    async def ask_for_refund(self, session_id):
        """Returns the id of the pending approval."""

        async def pending():
            return (await self.state(session_id))["pendingApprovals"]

        await self.api.call(session_id, "prompt", message=call("refund", order=7))
        return (await until(pending, what="an approval"))[0]["approvalId"]

    async def settled(self, session_id):
        """The last `input_finished`, once the session is idle."""

        async def idle():
            return (await self.state(session_id))["status"] == "idle"

        await until(idle, what="the run to settle")
        return [event for event in await self.events(session_id) if event["type"] == "input_finished"][-1]

    async def fork(self, session_id, **fields):
        return (await self.api.call(session_id, "fork", **fields))["sessionId"]

    async def events(self, session_id):
        return [event async for event in self.client.read_events(session_id)]

    async def commits(self, session_id):
        found = []
        while page := (await self.client.request("get_commits", {"after": len(found)}, session_id))["commits"]:
            found += [commit.encode() for commit in page]
        return found

    async def verify(self, session_id):
        verifier = Verifier()
        for commit in await self.commits(session_id):
            verifier.add(commit)
        return verifier.finish()

    async def export(self, session_id):
        return [export_line(commit) for commit in await self.commits(session_id)]

    async def import_(self, lines):
        return await import_session(self.store, read_export(lines), lambda _: None)

    @asynccontextmanager
    async def own_store(self):
        """As a command has: it shares no cache with the services."""
        async with caller(self.nc.connected_url.geturl(), self.namespace) as own:
            store = await Store.open(own.nc, self.namespace, clock=self.clock)
            try:
                yield store
            finally:
                await store.close()

    async def back_up(self, *, before=(), after=()):
        """`before` and `after` have, by session, what is to happen just as the backup first reads its head."""
        before, after = dict(before), dict(after)
        async with self.own_store() as store:
            new_log = store.logs.new

            def with_interludes(session_id):
                log = new_log(session_id)

                async def refresh(plain=log.refresh):
                    if interlude := before.pop(session_id, None):
                        await interlude()
                    state = await plain()
                    if interlude := after.pop(session_id, None):
                        await interlude()
                    return state

                log.refresh = refresh
                return log

            store.logs.new = with_interludes
            await saving.back_up(store, output := io.BytesIO(), lambda _: None)
        assert not before and not after
        return output.getvalue()

    async def restore(self, backup, **options):
        async with self.own_store() as store:
            return await restoring.restore(store, io.BytesIO(backup), lambda _: None, **options)

    async def listed(self, **filters):
        found, cursor = [], {}
        while True:
            page = await self.api.request("list", filters | cursor)
            found += page["sessions"]
            if "cursor" not in page:
                return found
            cursor = {"cursor": page["cursor"]}

    async def archive(self, *session_ids):
        for session_id in session_ids:
            await until(lambda one=session_id: self.store.archive(one), what="the session to be archived")

    async def live_streams(self, session_id=""):
        return await raw.streams(self.nc, self.namespace, f"LOG_{session_id}")

    async def stored(self, shared):
        return await raw.messages(self.nc, f"{self.namespace.upper()}_{shared}")

    async def drop_stream(self, shared):
        await raw.api(self.nc, f"STREAM.DELETE.{self.namespace.upper()}_{shared}")

    async def feed(self, session_id):
        """The session's messages on the feed, once its head is among them."""
        head = (await self.api.call(session_id, "get_events", limit=1))["head"]

        async def caught_up():
            messages = await raw.feed(self.nc, self.namespace, session_id)
            return messages if any(message.json["seq"] == head for message in messages) else None

        return await until(caught_up, what=f"event {head} on the feed")

    async def write_as_another_version(self, session_id, records, **fields):
        """Append a commit by hand, as the stored format describes it."""
        await self.write_after((await self.commits(session_id))[-1], session_id, records, **fields)

    async def write_after(self, last, session_id, records, **fields):
        seq = json.loads(last)["seq"] + sum(not record["type"].startswith("_") for record in records)
        commit = {"v": 1, "id": "by-hand", "prev": sha256(last).hexdigest(), "seq": seq, "time": 1, "records": records}
        [stream] = await self.live_streams(session_id)
        [subject] = (await raw.api(self.nc, f"STREAM.INFO.{stream}"))["config"]["subjects"]
        await self.nc.jetstream().publish(subject, json.dumps(commit | fields).encode())


@asynccontextmanager
async def rigged(url, namespace, *, kind=Rig, clock=system_clock, **settings):
    async with caller(url, namespace) as api:
        rig = kind(api, clock)
        try:
            await rig.start(**settings)
            yield rig
        finally:
            await rig.stop()


@asynccontextmanager
async def hub_and_leaf(folder):
    """Two linked servers, whose JetStream domains are `hub` and `leaf`."""
    port = free_port()
    hub = NatsServer(folder / "hub", f"jetstream {{ domain: hub }}\nleafnodes {{ listen: 127.0.0.1:{port} }}")
    remote = f"leafnodes {{ remotes: [{{ url: 'nats://127.0.0.1:{port}' }}] }}"
    with hub, NatsServer(folder / "leaf", f"jetstream {{ domain: leaf }}\n{remote}") as leaf:
        async with caller(leaf.url, "any") as on_leaf:

            async def linked():
                [answer] = await asyncio.gather(on_leaf.nc.request("$JS.hub.API.INFO"), return_exceptions=True)
                return not isinstance(answer, Exception)

            await until(linked, what="the leaf node's connection")
        yield hub, leaf
