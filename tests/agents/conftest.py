import nats
import pytest

from turnstream.protocol.subjects import Subjects


@pytest.fixture
def subjects(namespace):
    return Subjects(namespace)


@pytest.fixture
async def nc(nats_url):
    async with await nats.connect(nats_url) as connection:
        yield connection
