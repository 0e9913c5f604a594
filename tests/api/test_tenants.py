"""Whose a session is."""

import math
from urllib.parse import quote

import pytest

from tests.gateway.support import gateway_replica
from tests.support.desk import refusal
from tests.support.waiting import until
from turnstream import Agent, Capability, Hooks, RemoteTool, SyncToolContext, ToolContext, command, connect, tool
from turnstream.agents import Config
from turnstream.protocol.errors import CommandError
from turnstream.telemetry.metrics import Metrics
from turnstream.testing import Call, Hold, ScriptedModel

ODD = "Ünï * > co.\n/../"


async def test_the_tenant_is_in_events_state_lists_and_contexts_and_is_inherited(desk):
    told = {}

    @tool
    async def peek(ctx: ToolContext) -> str:
        """Peek."""
        told["tool"] = ctx.tenant
        return "Seen."

    @command
    async def whose(args, ctx):
        """Whose."""
        return ctx.tenant

    model = ScriptedModel([Call("peek"), Call("helper", task="Help.")], then="Done.")
    hooks = Hooks(pre_tool_use=lambda ctx, call: told.update(hook=ctx.tenant))
    await desk.serve(
        Agent(
            name="default",
            model=model,
            tools=[peek],
            hooks=hooks,
            capabilities=[Capability(commands=[whose])],
            subagents=["helper"],
        ),
        Agent(name="helper", description="Helps.", model=ScriptedModel(then="Helped.")),
    )
    await desk.session()
    session = await desk.session(tenant=ODD)

    finished = await session.run()
    fork = await desk.fork(session)

    assert told == {"tool": ODD, "hook": ODD} and await session.execute_command(name="whose") == {"output": ODD}
    carriers = [finished, await session.logged("session_created"), await session.logged("input_finished")]
    assert [one["tenant"] for one in [*carriers, await session.get_state(), await fork.get_state()]] == [ODD] * 5
    listed = (await desk.request("list", {"tenant": ODD}))["sessions"]
    assert [(one["agent"], one["tenant"]) for one in listed] == [("default", ODD), ("helper", ODD), ("default", ODD)]


async def test_keys_and_request_ids_are_unique_within_a_tenant(desk):
    await desk.start()
    owners = [{}, {"tenant": "a"}, {"tenant": "b"}]

    made = [await desk.session(key="k", requestId="1", **owner) for owner in owners]

    assert len({session.id for session in made}) == 3
    for session, owner in zip(made, owners, strict=True):
        assert await desk.request("create", {"key": "k", **owner}) == {"sessionId": session.id, "created": False}
        assert [one["sessionId"] for one in (await desk.request("list", {"key": "k", **owner}))["sessions"]] == [
            session.id
        ]
    await made[1].delete(wait=True)
    assert [(await desk.request("create", {"key": "k", **owner}))["created"] for owner in owners] == [
        False,
        True,
        False,
    ]
    assert (await refusal(desk.create(tenant=""))).startswith("invalid_request")
    assert (await refusal(desk.create(tenant="x" * 513))).startswith("too_large")


async def test_the_client_makes_and_lists_a_tenants_sessions(desk, nats_url):
    await desk.start()
    async with connect(nats_url, namespace=desk.namespace) as client:
        session = await client.create_session(tenant="acme")

        assert [(one.session_id, one.tenant) async for one in client.sessions(tenant="acme")] == [(session.id, "acme")]


async def test_a_limit_that_is_not_finite_does_not_remove_the_cap(desk, nats_url):
    await desk.start()
    async with connect(nats_url, namespace=desk.namespace) as client:
        await client.set_tenant("acme", monthly_cost=5)
        for amount in (math.nan, math.inf):
            with pytest.raises(CommandError, match="must be finite"):
                await client.set_tenant("acme", monthly_cost=amount)

        assert (await client.get_tenant("acme")).monthly_cost == 5


async def test_a_remote_tool_is_told_the_tenant(desk, nats_url):
    @tool
    def whose(ctx: SyncToolContext) -> str:
        """Whose."""
        return ctx.tenant

    await desk.start(Call("whose"), tools=[RemoteTool(name="whose", description="Whose.")])
    async with connect(nats_url, namespace=desk.namespace) as client, client.serve_tools([whose]):
        session = await desk.session(tenant=ODD)
        await session.run()

    assert (await session.texts())[2] == ODD


async def test_any_name_stays_text_in_the_route_and_out_of_the_metrics(desk, nats_url):
    async with (
        desk.replica(Agent(name="default", model=ScriptedModel(then=Hold()))) as services,
        gateway_replica(nats_url, desk.namespace) as http,
    ):
        metrics = Metrics(services.store, services.claims, services.shares, Config.of([]))
        url = f"/v1/tenants/{quote(ODD, safe='')}"
        changed = (await http.post(url, json={"maxRuns": 1})).json()
        assert (changed["tenant"], changed["maxRuns"]) == (ODD, 1) and (await http.get(url)).json() == changed

        for _ in range(3):
            await (await desk.session(tenant=ODD)).prompt(message="Go.")
        await until(lambda: [len(share.waiting) for share in services.shares] == [2])

        async def has_three_tickets():
            return len(await services.store.queues.line.keys()) == 3

        await until(has_three_tickets)
        lines = [line for line in (await metrics.scrape()).decode().splitlines() if "turnstream_tenant" in line]

    assert [line for line in lines if not line.startswith("#")] == [
        'turnstream_tenant_work_waiting{reason="slots"} 0.0',
        'turnstream_tenant_work_waiting{reason="max_runs"} 2.0',
        'turnstream_tenant_work{agent="default"} 3.0',
    ]
