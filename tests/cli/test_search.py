"""The filters of `sessions`, and `erase-tenant`."""

import pytest

from tests.support.stack import replica
from tests.support.waiting import until
from turnstream import Agent, connect
from turnstream.cli.commands import erase_tenant
from turnstream.protocol.errors import CommandError
from turnstream.testing import Call, ScriptedModel

TENANT = "Ünï * > co."


async def ids(client, tenant):
    return [info.session_id async for info in client.sessions(tenant=tenant)]


@pytest.mark.slow
async def test_a_tenants_sessions_are_found_counted_and_erased(cli, client):
    other = await client.create_session(tenant="other", metadata={"order": 4711})
    order = await client.create_session(tenant=TENANT, name="Late parcel", metadata={"order": 4711})
    await order.run("Hello.")
    await (await client.create_session(tenant=TENANT)).fork()
    filters = ["--metadata", '{"order": 4711}', "--search", "PARCEL", "--last-outcome", "completed"]

    found = cli("sessions", "--json", *filters, "--updated-after", "2020-01-01", "--order", "updated")
    assert [one["sessionId"] for one in found.json_lines] == [order.id]
    assert "No sessions found." in cli("sessions", "--tenant", TENANT, "--waiting").err
    assert f"Sessions of {TENANT}: 3. Add --yes" in cli("erase-tenant", TENANT, status=1).err
    assert cli("erase-tenant", TENANT, "--yes", "--json").json == {"tenant": TENANT, "erased": 3}
    assert (await ids(client, TENANT), await ids(client, "other")) == ([], [other.id])


async def test_an_erasure_passes_over_a_failure_and_is_finished_by_the_next(client, monkeypatch):
    stuck, *_ = [await client.create_session(tenant="leaving") for _ in range(6)]
    request, shown = client.request, []

    async def failing(command, body, session_id):
        if session_id == stuck.id:
            raise CommandError("unavailable", "Try again.")
        return await request(command, body, session_id)

    with monkeypatch.context() as patched, pytest.raises(CommandError, match=f"5 of 6. {stuck.id} is left"):
        patched.setattr(client, "request", failing)
        await erase_tenant.Erasure(client, "leaving", lambda *count: shown.append(count)).run()
    assert await ids(client, "leaving") == [stuck.id] and shown == [(done, 6) for done in range(1, 6)]

    await erase_tenant.Erasure(client, "leaving", lambda *_: None).run()
    assert await ids(client, "leaving") == []


async def test_an_erasure_does_not_set_a_waiting_parent_to_work(nats_url, namespace):
    model = ScriptedModel(Call("helper", task="Help."), then="I will do it myself.")
    helper = Agent(
        name="helper", description="Helps.", model=ScriptedModel(Call("ask_user", question="How?")), ask_user=True
    )
    async with (
        replica(nats_url, namespace, Agent(name="default", model=model, subagents=["helper"]), helper),
        connect(nats_url, namespace=namespace) as client,
    ):
        boss = await client.create_session(tenant="leaving")
        await client.request("prompt", {"message": "Go."}, boss.id)

        async def both_wait():
            return len([info async for info in client.sessions(waiting="question")]) == 2

        await until(both_wait)
        left = []

        async def noting(command, body, session_id, request=client.request):
            reply = await request(command, body, session_id)
            left.append(await ids(client, "leaving"))
            return reply

        client.request = noting
        await erase_tenant.Erasure(client, "leaving", lambda *_: None).run()

    assert left[0] == [] and len(model.requests) == 1
