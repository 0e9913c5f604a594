import pytest

from tests.providers.helpers import Caller
from tests.support.model_server import APIS, ModelServer
from turnstream.providers import Providers


@pytest.fixture(params=APIS)
def api(request):
    return request.param


@pytest.fixture
async def server():
    async with ModelServer() as server:
        yield server


@pytest.fixture
async def caller(server):
    async with Providers() as providers:
        yield Caller(server, providers)
