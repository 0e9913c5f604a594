import pytest

from tests.store.rig import rigged


@pytest.fixture
async def rig(nats_url, namespace):
    async with rigged(nats_url, namespace) as started:
        yield started


@pytest.fixture
async def spare(nats_url, namespace):
    """An empty namespace to restore into, with its services running."""
    async with rigged(nats_url, f"{namespace}-spare") as started:
        yield started
