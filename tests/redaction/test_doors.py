"""`redact` through each way in, and on each kind of log."""

import asyncio
import json

import pytest

from tests.gateway.support import SECRET, bearer, gateway_replica, post
from tests.redaction.conftest import CARD, holders_of, redact
from tests.store.test_audit import verify
from tests.store.test_format_2 import sample  # noqa: F401
from tests.support.nats import NatsServer
from tests.support.server_files import blocks_with, has_dropped_logs
from tests.support.stack import caller, replica
from tests.support.waiting import until
from turnstream import Agent, Client, Storage, ToolContext, tool
from turnstream.testing import Call, ScriptedModel


async def test_over_http_only_the_main_token_may_redact_and_a_customer_is_told_of_it(rig, nats_url, monkeypatch):
    session = await rig.session(CARD)
    monkeypatch.setenv("TURNSTREAM_HTTP_TOKEN", SECRET)
    async with gateway_replica(nats_url, rig.namespace) as http:
        token = (await post(http, f"/{session}/tokens", bearer(SECRET)))["token"]
        url, body = f"/v1/sessions/{session}", {"text": CARD, "reason": "Ticket 9", "wait": True}
        refused = await http.post(f"{url}/redact", json=body, headers=bearer(token))
        done = await http.post(f"{url}/redact", json=body, headers=bearer(SECRET))
        seen = await http.post(f"{url}/get_events", json={}, headers=bearer(token))

    assert (refused.status_code, done.json()["sessions"][0]["sessionId"]) == (403, session)
    assert seen.json()["events"][-1]["seqs"]
    assert CARD not in seen.text


async def test_a_watcher_is_told_and_a_memory_can_be_redacted(office):
    await office.open()
    memory = await office.client.open_memory("anna")
    written = await memory.files.write("/MEMORY.md", f"Pays with {CARD}.")

    await memory.redact(CARD)

    event = await anext(aiter(memory.watch(after=written.seq)))
    assert (event.type, event.seqs) == ("redacted", [written.seq])
    assert await memory.files.read("/MEMORY.md") == b"Pays with [redacted]."
    assert await holders_of(office.client.nc, office.namespace) == []


async def test_a_durable_tool_is_replayed_from_the_redacted_log(rig, holders):
    async def look_up() -> str:
        """Find the card."""
        return CARD

    @tool(approval=True)
    async def charge(card: str) -> str:
        """Charge a card."""
        return f"Charged {card}"

    @tool(durable=True)
    async def settle(ctx: ToolContext) -> str:
        """Charge the card on file."""
        return (await ctx.call("charge", card=(await ctx.call("look_up")).text)).text

    async def pending():
        return (await rig.state(session))["pendingApprovals"]

    await rig.start(tools=[look_up, charge, settle])
    session = await rig.session()
    rig.model.add(Call("settle"))
    await rig.api.call(session, "prompt", message="go")
    await until(pending, what="an approval")

    await redact(rig, session)
    await rig.api.call(session, "approve", approvalId=(await pending())[0]["approvalId"], allow=True)

    assert (await rig.settled(session))["outcome"] == "completed"
    assert rig.model.requests[-1].messages[-1].text == "Charged [redacted]"
    await rig.feed(session)
    assert await holders() == []


@pytest.mark.slow
@pytest.mark.parametrize("sample", ["whole"], indirect=True)
async def test_what_the_last_release_stored_verifies_with_a_hash_from_before(sample):  # noqa: F811
    await sample.start(only=["api", "fanout"], archive_after_s=10**9)
    hashes = {}
    for session in [one["sessionId"] for one in await sample.listed()]:
        hashes[session] = (await sample.state(session))["hash"]
    for session in hashes:
        await redact(sample, session, text="release", replacement="#")

    logs = [verify(await sample.export(session), anchor) for session, anchor in hashes.items()]
    assert sum(bool(log.redacted) for log in logs) >= 10
    for session in hashes:
        assert "release answers" not in json.dumps(await sample.events(session))


@pytest.mark.slow
async def test_with_overwrite_deleted_it_is_in_none_of_the_servers_files(tmp_path):
    def files_with_the_text():
        return blocks_with(tmp_path, CARD)

    async def is_archived():
        return all([one.archived async for one in client.sessions()])

    model = ScriptedModel(then="Noted.", context_window=10**7)
    storage = Storage(overwrite_deleted=True, archive_after_s=0)
    with NatsServer(tmp_path) as server:
        agent = Agent(name="default", model=model, workspace=True)
        async with replica(server.url, "erased", agent, storage=storage), caller(server.url, "erased") as api:
            client = Client(api.nc, "erased")
            session = await client.create_session(name=CARD, metadata={"card": CARD})
            await session.files.write("/card.txt", CARD)
            for text in (f"{CARD} " * 60_000, CARD, CARD):
                await session.run(text)
                await until(is_archived, timeout_s=60)
            assert files_with_the_text()

            await session.redact(CARD)

            await until(lambda: not has_dropped_logs(tmp_path), what="the server to remove the dropped streams")
            assert await asyncio.to_thread(files_with_the_text) == []
