"""An upgrade and a rollback: each version goes on with what the other stored."""

import pytest

from tests.side_by_side.agents import LARGE_BYTES
from tests.store import raw
from turnstream import Client
from turnstream.runtime import SERVICES

pytestmark = pytest.mark.slow


async def fill_store(site, start):
    """Leave a session of each kind, with no service running. Returns their ids and their events, by kind."""
    services = await start(*SERVICES, archive_after_s=0.3)
    sessions = {
        "archived": await site.session("call echo", key="ticket-1"),
        "archived with blobs": await site.session("x" * LARGE_BYTES),
        "archived and waiting": await site.session(),
    }
    await site.ask_for_approval(sessions["archived and waiting"])
    await site.archived(*sessions.values())
    await services.aclose()

    services = await start(*SERVICES)
    sessions |= {
        "live": await site.session("Hello.", "call echo"),
        "live with blobs": await site.session("y" * LARGE_BYTES),
        "live and waiting": await site.session(),
        "forked": (await site.api.call(sessions["archived"], "fork"))["sessionId"],
    }
    await site.api.call(sessions["live"], "compact", wait=True)
    await site.ask_for_approval(sessions["live and waiting"])
    logs = {kind: await site.api.events(session) for kind, session in sessions.items()}
    await services.aclose()

    blob_kinds = {blob.subject.split(".")[3] for blob in await raw.messages(site.api.nc, blobs_stream(site))}
    assert len(blob_kinds) == 3, f"The store should have segments, large commits and snapshots: {blob_kinds}"
    return sessions, logs


def blobs_stream(site):
    return f"{site.api.namespace.upper()}_BLOBS"


async def go_on(site, version, sessions, logs):
    """Check that each session is whole, and continue it. Returns the events that they then have."""
    listed = (await site.api.request("list", {}))["sessions"]
    assert {info["sessionId"] for info in listed} == set(sessions.values())
    assert await site.api.create(key="ticket-1") == sessions["archived"]
    for kind, session in sessions.items():
        assert await site.api.events(session) == logs[kind], kind
        if (await site.api.call(session, "get_state"))["status"] == "awaiting_approval":
            approval = (await site.event(session, "approval_requested"))["approvalId"]
            await site.api.call(session, "approve", approvalId=approval, allow=True)
            assert await site.results(session) == [f"{version}: refunded 100"]
        assert await site.run(session, "call echo") == f"{version} answers"
        await site.results(session)
        await site.check(session)
    return {kind: await site.api.events(session) for kind, session in sessions.items()}


@pytest.mark.parametrize(("writer", "other"), [("release", "checkout"), ("checkout", "release")])
async def test_a_store_is_continued_by_the_other_version_and_then_by_its_writer_again(site, writer, other):
    sessions, logs = await fill_store(site, getattr(site, writer))

    services = await getattr(site, other)(*SERVICES)
    logs = await go_on(site, other, sessions, logs)
    await services.aclose()
    services = await getattr(site, other)("api", "fanout", archive_after_s=0.3)
    await site.archived(*(session for kind, session in sessions.items() if "archived" in kind))
    await services.aclose()

    await getattr(site, writer)(*SERVICES)
    await go_on(site, writer, sessions, logs)


async def test_the_release_finds_wakes_and_deletes_a_session_whose_catalog_entry_has_no_text(site):
    services = await site.checkout(*SERVICES, archive_after_s=0.1, overwrite_deleted=True)
    woken, deleted = [await site.session("Hello.", name=name) for name in ("Late parcel", "Other")]
    await site.archived(woken, deleted)
    await services.aclose()

    await site.release(*SERVICES, overwrite_deleted=True)

    found = await site.api.request("list", {"search": "parcel", "lastOutcome": "completed"})
    assert [info["sessionId"] for info in found["sessions"]] == [woken]
    assert await site.run(woken, "Hello.") == "release answers"
    await site.api.call(deleted, "delete", wait=True)
    assert [info["sessionId"] for info in (await site.api.request("list", {}))["sessions"]] == [woken]


async def test_the_release_deletes_a_session_that_was_made_from_an_upload(site):
    services = await site.checkout("api")
    history = [{"role": "user", "content": "x" * LARGE_BYTES}] * 4
    session = await Client(site.api.nc, site.api.namespace).create_session(messages=history)
    await services.aclose()
    transfers = f"{site.api.namespace.upper()}_TRANSFERS"
    assert any(session.id in stored.subject for stored in await raw.messages(site.api.nc, transfers))

    await site.release(*SERVICES)
    await site.api.call(session.id, "delete", wait=True)

    assert not any(session.id in stored.subject for stored in await raw.messages(site.api.nc, transfers))
