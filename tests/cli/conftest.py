import uuid

import pytest

import turnstream
from tests.cli.support import SHOP, Cli


@pytest.fixture(scope="module")
def shop_namespace(nats_url, tmp_path_factory):
    """A namespace in which `turnstream serve` hosts the shop's agent."""
    namespace = f"cli-{uuid.uuid4().hex[:12]}"
    with Cli(tmp_path_factory.mktemp("serve"), "--nats", nats_url, "--namespace", namespace) as cli:
        cli.start("serve", "--config", SHOP).wait_for("Serving")
        yield namespace


@pytest.fixture
def cli(tmp_path, nats_url, shop_namespace):
    """Commands that find the shop's service running."""
    with Cli(tmp_path, "--nats", nats_url, "--namespace", shop_namespace) as cli:
        yield cli


@pytest.fixture
async def client(nats_url, shop_namespace):
    async with turnstream.connect(nats_url, namespace=shop_namespace) as client:
        yield client


@pytest.fixture
async def session(client):
    """A session of the shop with one run in it."""
    session = await client.create_session(key=uuid.uuid4().hex)
    await session.run("What is 2 + 3?")
    return session


@pytest.fixture
def alone(tmp_path):
    """Commands with no service and no server but the local one."""
    with Cli(tmp_path) as cli:
        yield cli
