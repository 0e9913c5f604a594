"""Services in this process and a plain NATS caller, for tests of what the services promise."""

import base64
import functools
import json
import logging
from contextlib import AsyncExitStack

import pytest

from tests.support.stack import Caller, Refused, caller, replica
from tests.support.waiting import until
from turnstream import Agent, Workers
from turnstream.runtime import SERVICES
from turnstream.testing import ScriptedModel

UPLOAD_BYTES = 500_000


class Session:
    """Any other attribute is the command of that name: `await session.steer(message="Faster.")`."""

    def __init__(self, api, session_id):
        self.api, self.id = api, session_id

    def __getattr__(self, command):
        return functools.partial(self.api.call, self.id, command)

    async def run(self, message="Go.", **body):
        return await self.prompt(message=message, wait=True, **body)

    async def events(self, kind=None):
        return [event for event in await self.api.events(self.id) if kind in (None, event["type"])]

    async def logged(self, kind, count=1):
        """Wait for this many events of a type, and return the last of them."""

        async def found():
            return (await self.events(kind))[count - 1 : count]

        return (await until(found, what=f"{kind} number {count}"))[0]

    async def texts(self, **body):
        messages = (await self.get_messages(**body))["messages"]
        return [text_of(message) for message in messages]

    async def head(self):
        return (await self.get_state())["seq"]

    async def upload(self, body):
        data, place = json.dumps(body).encode(), {}
        for start in range(0, len(data), UPLOAD_BYTES):
            place = await self.put_blob(data=base64.b64encode(data[start : start + UPLOAD_BYTES]).decode(), **place)
        return place["ref"]

    async def whole(self, stub):
        data = b""
        while len(data) < stub["size"]:
            data += base64.b64decode((await self.get_blob(ref=stub["ref"], offset=len(data)))["data"])
        return json.loads(data)


class Desk(Caller):
    """Starts replicas, and stops them when the test ends."""

    def __init__(self, url, nc, namespace, stack):
        super().__init__(nc, namespace)
        self._url, self._stack = url, stack

    def replica(self, *agents, only=SERVICES, **config):
        return replica(self._url, self.namespace, *agents, only=only, workers=Workers(drain_s=0), **config)

    async def serve(self, *agents, **options):
        await self._stack.enter_async_context(self.replica(*agents, **options))

    async def start(self, *answers, **agent):
        """A session of the default agent, whose `model` gives these answers and then "Done."."""
        self.model = agent.pop("model", None) or ScriptedModel(*answers, then="Done.")
        await self.serve(Agent(name="default", model=self.model, **agent))
        return await self.session()

    async def session(self, **body):
        return Session(self, await self.create(**body))

    async def fork(self, session, **body):
        return Session(self, (await session.fork(**body))["sessionId"])


@pytest.fixture
async def desk(nats_url, namespace, caplog):
    async with caller(nats_url, namespace) as own, AsyncExitStack() as stack:
        yield Desk(nats_url, own.nc, namespace, stack)
    # A worker that raises is replaced and the run goes on, so only its log would show it.
    assert [record.getMessage() for record in caplog.get_records("call") if record.levelno >= logging.ERROR] == []


async def refusal(request):
    """The code and message with which a request is refused."""
    with pytest.raises(Refused) as caught:
        await request
    return str(caught.value)


def text_of(message):
    if "content" not in message:
        return message.get("summary") or message["output"]
    return "".join(block.get("text", "") for block in message["content"])


def seen(request):
    """The texts of the messages that a scripted model was sent."""
    return [message.text for message in request.messages]
