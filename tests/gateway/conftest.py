import pytest

from tests.gateway.support import gateway_replica
from tests.support.stack import caller, replica
from turnstream import Agent
from turnstream.testing import ScriptedModel


@pytest.fixture
def model():
    return ScriptedModel(then="Done.")


@pytest.fixture
async def bus(nats_url, namespace, model):
    """The services, and a caller that reaches them over NATS."""
    async with (
        replica(nats_url, namespace, Agent(name="default", model=model, shell=True)),
        caller(nats_url, namespace) as bus,
    ):
        yield bus


@pytest.fixture
async def http(bus, nats_url, namespace):
    async with gateway_replica(nats_url, namespace) as http:
        yield http


@pytest.fixture
async def session(bus):
    return await bus.create()
