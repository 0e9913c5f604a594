"""Sessions that use something new. The release must refuse them, and the checkout must get their work."""

import re

import pytest

from tests.side_by_side.agents import LARGE_BYTES, agent
from tests.side_by_side.deployment import NEWER_FILES
from tests.support.stack import Refused, replica
from tests.support.waiting import until
from turnstream.cli.commands.doctor import services as doctor
from turnstream.client import Client
from turnstream.runtime import SERVICES

pytestmark = pytest.mark.slow


async def send_newer_file(site, session, command="prompt"):
    await site.api.call(session, command, message="recite", files=NEWER_FILES)


async def last_answer(site, session):
    await site.results(session)
    return [event for event in await site.api.events(session) if event["type"] == "input_finished"][-1]["text"]


async def releases(site, session):
    """Why each claim ended. Only `lost` counts toward `workers_lost`."""
    records = [record for commit in await site.commits(session) for record in commit["records"]]
    return [record.get("reason", "done") for record in records if record["type"] == "_released"]


async def newer_file_reaches_a_new_worker(site, **fields):
    await site.checkout("api", "fanout")
    await site.release("turns")
    session = await site.session(**fields)
    await send_newer_file(site, session)

    async def old_worker_has_looked():
        return "stored in format 3" in site.release_log() or await site.is_idle(session)

    await until(old_worker_has_looked)
    await site.checkout("turns")

    assert "Zoë's notes." in await last_answer(site, session), "The file was misread."
    assert set(await releases(site, session)) == {"done"}
    return session


async def test_an_old_worker_that_holds_the_claim_writes_no_more_and_does_not_count_as_lost(site):
    await site.checkout("api", "fanout")
    await site.release("turns")
    session = await site.session()
    await site.api.call(session, "prompt", message="call gated")
    await site.reached_gate("release")
    await site.checkout("turns")

    await send_newer_file(site, session, "steer")
    site.open_gate()

    assert await site.results(session) == ["checkout: passed"]
    assert await releases(site, session) == ["handover", "done"]
    await site.check(session, format=3)


@pytest.mark.parametrize("fields", [{}, {"tenant": "acme"}], ids=["queue", "line"])
async def test_work_that_an_old_worker_refuses_reaches_a_new_one_and_no_worker_counts_as_lost(site, fields):
    await site.check(await newer_file_reaches_a_new_worker(site, **fields), format=3)


async def test_a_planted_format_that_never_rises_is_noticed(site, monkeypatch):
    monkeypatch.setattr("turnstream.protocol.formats._marks", lambda _: (1, []))

    with pytest.raises(AssertionError, match="misread"):
        await newer_file_reaches_a_new_worker(site)


async def newer_and_plain_sessions(site, **storage):
    """Returns them with no service running."""
    services = await site.checkout(*SERVICES, **storage)
    newer, plain = await site.session(), await site.session("Hello.")
    await send_newer_file(site, newer)
    await site.results(newer)
    await site.run(newer, "z" * LARGE_BYTES)  # This leaves a snapshot past the newer commit.
    if storage:
        await site.archived(newer, plain)
    await services.aclose()
    return newer, plain


@pytest.mark.parametrize("storage", [{}, {"archive_after_s": 0.3}], ids=["live", "archived"])
async def test_after_a_rollback_a_newer_session_is_refused_and_unharmed_and_the_others_work(site, storage):
    newer, plain = await newer_and_plain_sessions(site, **storage)

    old = await site.release(*SERVICES, archive_after_s=0.1)
    for command, body in [("get_state", {}), ("prompt", {"message": "Hi."}), ("fork", {}), ("delete", {})]:
        with pytest.raises(Refused, match="unavailable: This session is stored in format 3"):
            await site.api.call(newer, command, **body)
    listed = (await site.api.request("list", {}))["sessions"]
    assert {info["sessionId"]: "format 3" in str(info) for info in listed} == {newer: True, plain: False}
    assert await site.run(plain, "Hello.") == "release answers"
    await site.archived(plain)  # So the old sweep has been round.
    await old.aclose()

    await site.checkout(*SERVICES)
    assert await site.run(newer, "Hello.") == "checkout answers"
    await site.check(newer, format=3)


async def test_a_fork_from_before_the_newer_commit_opens_in_the_release(site):
    services = await site.checkout(*SERVICES)
    session = await site.session("Hello.")
    before = (await site.api.call(session, "get_state"))["seq"]
    await send_newer_file(site, session)
    await site.results(session)
    early, late = [(await site.api.call(session, "fork", **at))["sessionId"] for at in ({"seq": before}, {})]
    await services.aclose()

    await site.release(*SERVICES)

    assert await site.run(early, "Hello.") == "release answers"
    with pytest.raises(Refused, match="format 3"):
        await site.run(late, "Hello.")


async def test_the_release_refuses_a_session_with_a_workspace_file_and_reads_its_agents_entry(site):
    async with replica(site.url, site.api.namespace, agent(workspace=True)):
        filed, plain = await site.session(), await site.session()
        await site.api.call(filed, "write_file", path="/a", data="YQ==")

    await site.release(*SERVICES)

    assert await site.run(plain, "Hello.") == "release answers"
    with pytest.raises(Refused, match="format 3"):
        await site.run(filed, "Hello.")


async def test_an_old_api_refuses_a_file_that_it_cannot_read_and_stores_nothing(site):
    await site.release(*SERVICES)
    session = await site.session()

    with pytest.raises(Refused, match="invalid_request"):
        await send_newer_file(site, session)

    assert len(await site.api.events(session)) == 1


async def test_the_events_that_an_old_fanout_cannot_read_reach_the_feed_through_a_new_one(site):
    await site.checkout("api", "turns")
    await site.release("fanout")
    session = await site.session()
    await send_newer_file(site, session)
    await site.results(session)
    await until(lambda: "stored in format 3" in site.release_log())

    await site.checkout("fanout")

    await site.check(session, format=3)


async def test_doctor_names_the_old_processes_until_none_is_left(site):
    async def format_finding():
        findings = await doctor.check(Client(site.api.nc, site.api.namespace), None, is_local=False)
        assert [finding.status for finding in findings if finding.check == "agent default"] == ["ok"], findings
        return next(finding for finding in findings if finding.check == "format")

    await site.checkout(*SERVICES)
    old = await site.release("turns", "fanout")
    mixed = await format_finding()
    await old.aclose()
    upgraded = await format_finding()

    assert mixed.status == "warning"
    assert re.findall(r"(\w+) on ", mixed.detail) == ["fanout", "turns"]
    assert upgraded.status == "ok" and "safe to turn on" in upgraded.detail
