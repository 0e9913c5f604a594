from contextlib import AsyncExitStack

import pytest

from tests.gateway.front_ends.clients import HERE, Node
from tests.gateway.front_ends.site import Clients, agents, token
from tests.gateway.support import SECRET, gateway_replica
from tests.support import npm
from tests.support.stack import caller, replica
from turnstream.testing import ScriptedModel


@pytest.fixture(scope="session")
def node():
    npm.install(HERE, "The clients of the AI SDK and of AG-UI")
    node = Node()
    with node.process:
        yield node
        node.process.kill()
        node.reader.join()


@pytest.fixture(autouse=True)
def secret(monkeypatch):
    monkeypatch.setenv("TURNSTREAM_HTTP_TOKEN", SECRET)


@pytest.fixture
def model():
    return ScriptedModel()


@pytest.fixture
def helper_model():
    return ScriptedModel()


@pytest.fixture
def refunds():
    return []


@pytest.fixture
async def bus(nats_url, namespace, model, helper_model, refunds):
    async with replica(nats_url, namespace, *agents(model, helper_model, refunds)), caller(nats_url, namespace) as bus:
        yield bus


@pytest.fixture
async def http(bus, nats_url, namespace):
    """It holds the token of the user ann."""
    async with gateway_replica(nats_url, namespace) as http:
        http.headers.update(token())
        yield http


@pytest.fixture
async def clients(http, request):
    async with AsyncExitStack() as stack:
        yield Clients(http.base_url, stack, lambda: request.getfixturevalue("node"))


@pytest.fixture
def session_of(bus):
    async def session_of(chat="c", user="ann"):
        [session] = (await bus.request("list", {"key": f"chat/default/{user}/{chat}"}))["sessions"]
        return session["sessionId"]

    return session_of
