"""What one version notes about a session outside its log, the other acts on."""

import asyncio

import pytest

from tests.side_by_side.deployment import PATIENCE_S
from tests.support.waiting import until
from turnstream.runtime import SERVICES

pytestmark = pytest.mark.slow

EITHER_WAY = pytest.mark.parametrize(("first", "second"), [("release", "checkout"), ("checkout", "release")])


@EITHER_WAY
async def test_archived_sessions_that_wait_are_listed_and_their_timers_fire(site, first, second):
    services = await getattr(site, first)(*SERVICES, agents=["default", "lead"], archive_after_s=0.1)
    approval, _ = await site.started("call refund", "approval_requested")
    job, _ = await site.started("call job", "wait_started", agent="lead")
    timed = await site.session()
    await site.api.call(timed, "schedule", timerId="t", message="Hello again.", afterS=3_600)
    await site.archived(approval, job, timed)
    await services.aclose()

    await getattr(site, second)(*SERVICES, agents=["default", "lead"], ahead_s=3_601)

    await site.event(timed, "input_finished")
    for status, session in (("awaiting_approval", approval), ("running", job)):
        listed = await site.api.request("list", {"status": status})
        assert {info["sessionId"] for info in listed["sessions"]} - {timed} == {session}


async def test_both_versions_count_a_tenants_spend_once_under_one_limit(site, monkeypatch):
    monkeypatch.setattr("turnstream.store.tables.spend.RECENT_SESSIONS", 3)
    await site.release(*SERVICES)
    await site.checkout(*SERVICES)
    await site.api.request("set_tenant", {"tenant": "acme", "maxRuns": 2})
    sessions, answers = [await site.session(tenant="acme") for _ in range(5)], []

    while len(answers) < 20 or len(set(answers)) < 2:
        answers += await asyncio.gather(*(site.run(session, "Hello.") for session in sessions))

    assert (await site.api.request("get_tenant", {"tenant": "acme"}))["usage"]["totalTokens"] == 100 * len(answers)

    async def line_is_empty():
        info = await site.api.nc.jetstream().stream_info(f"{site.api.namespace.upper()}_LINE")
        return not info.state.messages

    await until(line_is_empty, what="the line to be empty", timeout_s=PATIENCE_S)
