import subprocess
from contextlib import AsyncExitStack

import pytest

from tests.side_by_side.deployment import PATIENCE_S, Site
from tests.side_by_side.release import Release
from tests.support.stack import caller
from tests.support.waiting import until


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    return Release(tmp_path_factory.mktemp("release")).build()


@pytest.fixture(scope="module")
def release_log(release, nats_url, tmp_path_factory):
    """Runs the release's process for this module, and gives the file that it logs to."""
    log = tmp_path_factory.mktemp("host") / "release.log"
    with (
        log.open("wb") as output,
        release.python("-m", "tests.side_by_side.host", nats_url, stdin=subprocess.PIPE, stderr=output) as process,
    ):
        yield log
        process.kill()


@pytest.fixture
async def site(release, release_log, nats_url, namespace, tmp_path):
    earlier = len(release_log.read_text())

    def logged():
        return release_log.read_text()[earlier:]

    try:
        async with caller(nats_url, namespace) as api, AsyncExitStack() as stack:
            site = Site(nats_url, api, tmp_path, stack, logged)
            location = await until(site.release_location, what="the release's process", timeout_s=PATIENCE_S)
            assert location == str(release.package / "__init__.py")
            yield site
    finally:
        print(logged())  # pytest shows it if the test fails.
