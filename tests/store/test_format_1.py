"""A store that the first release wrote, loaded into a fresh server. If these fail, users' stores would too."""

import json

import pytest

from tests.redaction.conftest import holders_of
from tests.store import raw
from tests.store.format_1.make import FOLDER, NAMESPACE
from tests.store.rig import rigged
from tests.store.test_audit import verify
from tests.support.nats import NatsServer
from tests.support.stack import caller
from turnstream.store.lifecycle.rebuild import rebuild_catalog


def lines_of(name):
    return [json.loads(line) for line in (FOLDER / name).read_text().splitlines()]


EXPECTED = {line["part"]: line for line in lines_of("expected.jsonl")}
IDS = {part: line["sessionId"] for part, line in EXPECTED.items()}


@pytest.fixture(params=["whole", "logs-alone"])
async def sample(request, tmp_path):
    derived = [".catalog.", ".index.", ".registry.", ".snapshot."] if request.param == "logs-alone" else []
    with NatsServer(tmp_path) as server:
        async with caller(server.url, NAMESPACE) as api:
            await raw.load(api.nc, lines_of("store.jsonl"), derived)
        # However old the sample grows, its live sessions are to be read from their streams.
        async with rigged(server.url, NAMESPACE, archive_after_s=10**9) as rig:
            if derived:
                await rebuild_catalog(rig.store, lambda _: None)
            yield rig


async def test_the_sample_reads_as_it_did_and_every_session_goes_on(sample):
    for part, expected in EXPECTED.items():
        assert await sample.events(IDS[part]) == expected["events"], part
        if state := expected.get("state"):
            assert (await sample.state(IDS[part])).items() >= state.items(), part
            assert (await sample.verify(IDS[part])).hash == state["hash"], part
    archived = {info["sessionId"]: info["archived"] for info in await sample.listed()}
    assert archived == {IDS[part]: part in ("archived", "waiting") for part in IDS if part != "deleted"}
    assert await sample.api.create(key="ticket-1") == IDS["live"]

    assert await sample.run(IDS["live"], "More.") == "Heard 5 messages."
    assert await sample.run(IDS["fork"], "More.") == "Heard 3 messages."
    assert await sample.run(IDS["woken"], "After.", requestId="request-1") == "Heard 3 messages."
    await sample.run(IDS["woken"], "More.")
    assert (await sample.settled(IDS["woken"]))["text"] == "Heard 7 messages."
    await sample.run(IDS["archived"], "More.")
    [compaction] = [event for event in EXPECTED["archived"]["events"] if event["type"] == "compaction_end"]
    assert compaction["result"]["summary"] in sample.model.requests[-1].messages[0].text
    [approval] = EXPECTED["waiting"]["state"]["pendingApprovals"]
    await sample.api.call(IDS["waiting"], "approve", approvalId=approval["approvalId"], allow=True)
    await sample.settled(IDS["waiting"])
    assert sample.model.requests[-1].messages[-1].text == "refunded 7"


@pytest.mark.parametrize("sample", ["whole"], indirect=True)
async def test_its_sessions_can_be_redacted_and_still_verify_with_their_old_hashes(sample):
    texts = {"live": "to repeat", "archived": "Hello.", "woken": "Before.", "waiting": "call refund", "fork": "Forked"}
    for part, text in texts.items():
        assert await holders_of(sample.nc, NAMESPACE, text), part

        await sample.api.call(IDS[part], "redact", text=text, wait=True)

        *kept, redacted = await sample.events(IDS[part])
        assert kept == json.loads(json.dumps(EXPECTED[part]["events"]).replace(text, "[redacted]")), part
        assert (redacted["type"], await holders_of(sample.nc, NAMESPACE, text)) == ("redacted", []), part
        assert verify(await sample.export(IDS[part]), EXPECTED[part]["state"]["hash"]).redacted, part

    assert await sample.run(IDS["live"], "More.") == "Heard 5 messages."
    [approval] = EXPECTED["waiting"]["state"]["pendingApprovals"]
    await sample.api.call(IDS["waiting"], "approve", approvalId=approval["approvalId"], allow=True)
    assert (await sample.settled(IDS["waiting"]))["outcome"] == "completed"
