from contextlib import AsyncExitStack

import pytest

import turnstream
from tests.support.stack import replica
from turnstream import Agent
from turnstream.testing import MovableClock, ScriptedModel


class Office:
    """Services whose agent has a workspace, a client, and a look into the store."""

    def __init__(self, url, namespace, stack):
        self.url, self.namespace, self._stack = url, namespace, stack
        self.model, self.clock = ScriptedModel(then="Done."), MovableClock()

    async def open(self, *tools, tenant=None, config=None, **settings):
        agent = Agent(**{"name": "default", "model": self.model, "tools": tools, "workspace": True} | settings)
        services = replica(self.url, self.namespace, agent, clock=self.clock, **config or {})
        self.store = (await self._stack.enter_async_context(services)).store
        self.client = await self._stack.enter_async_context(turnstream.connect(self.url, namespace=self.namespace))
        return await self.client.create_session(tenant=tenant)

    async def results(self, session, *calls):
        """Have the model make these calls in one answer, and give what it is told of each."""
        self.model.add(list(calls))
        await session.run("Go.")
        return self.model.requests[-1].messages[-len(calls) :]

    async def events(self, session, *types):
        page = await self.client.request("get_events", {"types": list(types)}, session.id)
        return page["events"]

    async def blobs(self, session_id):
        names = self.store.names
        pieces = await self.store.streams.subjects(names.stream("blobs"), names.subject("blobs", session_id, "file.>"))
        return {subject.split(".")[4] for subject in pieces}

    async def has_blobs(self, session_id, count):
        return len(await self.blobs(session_id)) == count and not await self.store.contents.staged.keys()


@pytest.fixture
async def office(nats_url, namespace):
    async with AsyncExitStack() as stack:
        yield Office(nats_url, namespace, stack)


async def contents(files, **point):
    return {file.path: await files.read(file.path, **point) for file in await files.list(**point)}


async def refusal(action):
    with pytest.raises(turnstream.CommandError) as raised:
        await action
    return raised.value.code
