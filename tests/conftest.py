import os
import uuid

import pytest

from tests.support.nats import NatsServer
from turnstream.secrecy import SECRETS

NATS_IMAGE = "nats:2.10.27"


def pytest_addoption(parser):
    parser.addoption(
        "--nats-container",
        action="store_true",
        help="run the shared NATS server in a container (needs Docker) instead of as a local process",
    )
    parser.addoption(
        "--compose-override",
        action="append",
        default=[],
        type=os.path.abspath,
        metavar="FILE",
        help="a further Compose file for the test of deploy/compose.yaml, with what your container engine needs",
    )


@pytest.fixture(scope="module")
def nats_url(request, tmp_path_factory):
    """A JetStream server that the tests of one module share. Keep apart on it with `namespace`."""
    if request.config.getoption("--nats-container"):
        from testcontainers.community.nats import NatsContainer

        with NatsContainer(NATS_IMAGE).with_command("--jetstream") as container:
            yield container.nats_uri()
    else:
        with NatsServer(tmp_path_factory.mktemp("nats")) as server:
            yield server.url


@pytest.fixture
def namespace():
    return f"test-{uuid.uuid4().hex[:12]}"


@pytest.fixture(scope="session", autouse=True)
def _away_from_the_users_own_setup(tmp_path_factory):
    """No test, fixture or child process sees the user's data folder or their turnstream settings."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("TURNSTREAM_")]:
            patch.delenv(name)
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("user-data")))
        yield


@pytest.fixture(autouse=True)
def _a_data_folder_per_test(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path_factory.getbasetemp() / f"user-data-{uuid.uuid4().hex}"))


@pytest.fixture(autouse=True)
def _no_secrets_of_earlier_tests():
    SECRETS.clear()
