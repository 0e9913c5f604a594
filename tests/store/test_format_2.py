"""A store and a backup that release 0.2 wrote, in a fresh server. If these fail, users' stores would too."""

import gzip
import json
from datetime import UTC, datetime

import pytest

from tests.side_by_side.agents import agent
from tests.store import raw
from tests.store.format_2.make import AGENTS, FOLDER, NAMESPACE
from tests.store.rig import Rig, rigged
from tests.support.nats import NatsServer
from tests.support.stack import Refused, caller
from tests.support.waiting import until
from turnstream.store.lifecycle.rebuild import rebuild_catalog
from turnstream.testing import MovableClock

pytestmark = pytest.mark.slow

ANSWER = "checkout answers"


def unpacked(name):
    return gzip.decompress((FOLDER / f"{name}.gz").read_bytes())


EXPECTED = json.loads(unpacked("expected.json"))
SESSIONS = EXPECTED["sessions"]
IDS = {part: session["sessionId"] for part, session in SESSIONS.items()}


class Sample(Rig):
    def agents(self, tools):
        return map(agent, AGENTS)

    async def answered(self, part):
        """Wait for an answer that this version has given."""

        async def has_answer():
            return any(event.get("text") == ANSWER for event in await self.events(IDS[part]))

        await until(has_answer, what=f"an answer in {part}", timeout_s=60)

    async def open_wait(self, part):
        """The id of what the session waits for a person or a backend to end."""
        events = [
            event for event in await self.events(IDS[part]) if event["type"] in ("wait_started", "approval_requested")
        ]
        return events[-1].get("waitId") or events[-1]["approvalId"]


@pytest.fixture(params=["whole", "logs-alone", "backup"])
async def sample(request, tmp_path):
    """Only the api service runs, so nothing has moved yet."""
    derived = [".catalog.", ".index.", ".mark.", ".snapshot.", ".reminders.", ".line.", ".turns.", ".due."]
    clock = MovableClock(datetime.fromtimestamp(EXPECTED["madeAt"], UTC))
    with NatsServer(tmp_path) as server:
        async with caller(server.url, NAMESPACE) as api:
            if request.param == "backup":
                await Rig(api, clock).restore(unpacked("backup.jsonl"))
            else:
                lines = map(json.loads, unpacked("store.jsonl").splitlines())
                await raw.load(api.nc, lines, derived if request.param == "logs-alone" else [])
        async with rigged(server.url, NAMESPACE, kind=Sample, clock=clock, only=["api"], archive_after_s=10**9) as rig:
            if request.param == "logs-alone":
                await rebuild_catalog(rig.store, lambda _: None)
            yield rig


async def test_the_sample_reads_as_it_did_and_all_that_it_waits_for_goes_on(sample):
    await check_reading(sample)
    await check_finding(sample)
    await sample.start(archive_after_s=10**9)
    await check_going_on(sample)


async def check_reading(sample):
    for part, expected in SESSIONS.items():
        assert await sample.events(IDS[part]) == expected["events"], part
        if state := expected.get("state"):
            assert (await sample.state(IDS[part])).items() >= state.items(), part
            assert (await sample.api.call(IDS[part], "get_messages"))["messages"] == expected["messages"], part
            assert (await sample.verify(IDS[part])).hash == state["hash"], part
    tour = SESSIONS["tour"]
    assert await sample.api.call(IDS["tour"], "get_request", seq=tour["messages"][-1]["seq"]) == tour["request"]


async def check_finding(sample):
    async def found(**filters):
        ids = {info["sessionId"] for info in await sample.listed(**filters)}
        return {part for part in IDS if IDS[part] in ids}

    assert await found() == IDS.keys() - {"deleted"}
    assert await found(search="parcel", metadata={"tier": "gold"}, lastOutcome="completed") == {"tenant's"}
    assert await found(waiting="result") == {"archived job", "live job"}
    assert await found(status="awaiting_approval") >= {"archived approval", "live approval", "archived parent"}
    assert await sample.api.create(tenant="acme", key="order") == IDS["tenant's"]
    tenant = await sample.api.request("get_tenant", {"tenant": "acme"})
    assert (tenant["maxRuns"], tenant["monthlyCost"]) == (2, 50)
    assert 0 < tenant["cost"] <= EXPECTED["tenant"]["cost"]  # Only the catalog knew what a deleted session had spent.
    with pytest.raises(Refused, match="unknown_agent"):
        await sample.api.create(agent="screened")


async def check_going_on(sample):
    assert await sample.run(IDS["tenant's"], "Hello.", requestId="request-1") == "release answers"
    for part in ("tenant's", "retried", "large", "fork"):
        assert await sample.run(IDS[part], "More.") == ANSWER, part
    assert "poison" not in await sample.run(IDS["withheld"], "recite")
    recited = await sample.run(IDS["tour"], "recite")
    assert all(text in recited for text in ("I am Ann.", "The file's text.", "Corrected.", "refunded 5"))
    for part in ("queued", "tenant's queued"):
        await sample.answered(part)

    for where in ("archived", "live"):
        for part in (f"{where} {kind}" for kind in ("job", "question", "page's tool")):
            await sample.api.call(IDS[part], "resolve", waitId=await sample.open_wait(part), content="That.")
            await sample.answered(part)
        for part in (f"{where} {kind}" for kind in ("approval", "parent", "background parent")):
            await sample.api.call(IDS[part], "approve", approvalId=await sample.open_wait(part), allow=True)
            await sample.answered(part)

    await sample.stop()
    sample.clock.advance(days=32)
    await sample.start(archive_after_s=10**9)
    for part in ("archived cron", "archived tool's timer", "live cron", "live tool's timer"):
        await sample.answered(part)
