"""Tokens of one version, at the gateway of the other."""

import pytest

from tests.gateway.support import SECRET, bearer, gateway_replica, post

pytestmark = pytest.mark.slow


@pytest.fixture
async def gateways(site, monkeypatch):
    monkeypatch.setenv("TURNSTREAM_HTTP_TOKEN", SECRET)
    await site.checkout("api", "turns")
    async with gateway_replica(site.url, site.api.namespace) as new:
        yield await site.old_gateway(), new


async def status(gateway, token, session, command, **body):
    return (await gateway.post(f"/v1/sessions/{session}/{command}", json=body, headers=bearer(token))).status_code


async def test_the_releases_gateway_refuses_a_new_session_token_since_it_would_allow_more(site, gateways):
    (old, new), session = gateways, await site.session()

    for claims in [{}, {"readOnly": True}, {"allow": ["prompt", "get_state"]}, {"actor": "ann", "view": "chat"}]:
        token = (await post(new, f"/{session}/tokens", bearer(SECRET), **claims))["token"]
        assert await status(new, token, session, "get_state") == 200
        assert await status(old, token, session, "prompt", message="Hello.", thinkingLevel="high") == 401
        assert await status(old, token, session, "delete") == 401


async def test_a_token_of_the_release_works_at_a_new_gateway_by_the_new_rules(site, gateways):
    (old, new), session = gateways, await site.session()

    for claims in [{}, {"allow": ["prompt"], "actor": "ann", "view": "chat"}]:
        token = (await post(old, f"/{session}/tokens", bearer(SECRET), **claims))["token"]
        assert await status(new, token, session, "prompt", message="Hello.", wait=True) == 200
        assert await status(new, token, session, "delete") == 403
