"""Search finds what the release has stored, and what its processes write beside ours."""

import pytest

from tests.api.test_search import ids
from tests.support.waiting import until
from turnstream.runtime import SERVICES

pytestmark = pytest.mark.slow


async def test_sessions_that_the_release_stored_are_found(site):
    services = await site.release(*SERVICES, archive_after_s=0.3)
    done = await site.session("Hello.", name="Late parcel")
    waiting = await site.session()
    await site.ask_for_approval(waiting)
    await site.archived(done, waiting)
    await services.aclose()

    await site.checkout("api")

    assert await ids(site.api, lastOutcome="completed", metadata={"folder": str(site.folder)}, search="PARCEL") == [
        done
    ]
    assert await ids(site.api, lastOutcome="failed") == []
    assert await ids(site.api, waiting="approval") == [waiting]
    assert await ids(site.api, order="updated") == [waiting, done]
    await site.check(done)


async def test_what_the_releases_workers_write_is_found_and_what_we_archive_is_theirs_to_wake(site):
    await site.release("turns", "fanout")
    services = await site.checkout("api", archive_after_s=0.3)
    assert await ids(site.api, lastOutcome="completed") == []

    session = await site.session("Hello.")
    assert await ids(site.api, lastOutcome="completed") == [session]
    await until(lambda: ids(site.api, lastOutcome="completed", archived=True))
    await services.aclose()

    await site.release("api")
    assert await ids(site.api) == [session]
    assert await site.run(session, "Again.") == "release answers"
    await site.check(session)
