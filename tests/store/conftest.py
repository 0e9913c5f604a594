import pytest

from tests.store.rig import rigged


@pytest.fixture
async def rig(nats_url, namespace):
    async with rigged(nats_url, namespace) as started:
        yield started
