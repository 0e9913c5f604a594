"""Tenants, and tokens that are confined."""

import pytest

from tests.side_by_side import programs
from turnstream.gateway.tokens import mint
from turnstream.protocol.http import MintToken
from turnstream.runtime import SERVICES

pytestmark = pytest.mark.slow


async def test_the_releases_workers_are_never_given_a_tenants_work_and_serve_the_rest(site):
    await site.checkout("api", "fanout")
    await site.release("turns")
    await site.api.request("set_tenant", {"tenant": "acme", "maxRuns": 1})
    session = await site.api.create(tenant="acme", key="order")
    await site.api.call(session, "prompt", message="Hello.")

    await site.check(await site.session("Hello.", key="order"))
    assert not await site.is_idle(session) and site.release_log() == ""
    await site.checkout(*SERVICES)

    assert (await site.event(session, "input_finished"))["tenant"] == "acme"
    await site.results(session)
    await site.check(session, formats={1, 2})


@pytest.mark.parametrize("claim", [{"allow": ["prompt"]}, {"actor": "ann"}, {"view": "chat"}])
async def test_the_releases_gateway_refuses_a_confined_token(site, claim):
    secret = "a-main-token-for-tests-0123456789abcdef"
    plain, confined = (mint(secret, "s", MintToken(**fields)).token for fields in ({}, claim))

    assert await site.old_client(programs.accepts_token, secret, plain)
    assert not await site.old_client(programs.accepts_token, secret, confined)
