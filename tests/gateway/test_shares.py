"""What one customer holds of the gateway leaves room for the others."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from tests.gateway.support import SECRET, bearer, post
from tests.support.waiting import until
from turnstream import user_token
from turnstream.gateway import open_requests
from turnstream.gateway.streams import channels


@pytest.fixture(autouse=True)
def small_pools(monkeypatch):
    monkeypatch.setenv("TURNSTREAM_HTTP_TOKEN", SECRET)
    monkeypatch.setattr(open_requests, "MAX_HELD_BYTES", 10_000)
    monkeypatch.setattr(channels, "MAX_WATCHERS", 10)


async def test_a_users_stalled_upload_takes_only_that_users_share(http):
    async def stalled():
        yield b" " * 2_500
        await asyncio.Future()

    def send(user, content):
        headers = bearer(user_token(user, ["default"], tenant="acme", secret=SECRET))
        return http.post("/v1/agents/default/ai-sdk", content=content, headers=headers)

    async def is_refused():
        return "This token has its share of uploads" in (await send("ann", b"{}")).text

    upload = asyncio.create_task(send("ann", stalled()))
    await until(is_refused)

    assert "share" not in (await send("bob", b"{}")).text
    assert (await http.post("/v1/sessions", json={}, headers=bearer(SECRET))).status_code == 200
    upload.cancel()


async def test_the_session_tokens_of_one_tenant_share_half_of_the_watchers(http):
    async with AsyncExitStack() as streams:

        async def watch(tenant, times):
            session = (await post(http, "", bearer(SECRET), tenant=tenant))["sessionId"]
            url = f"/v1/sessions/{session}/events"
            token = bearer((await post(http, f"/{session}/tokens", bearer(SECRET)))["token"])
            opened = [await streams.enter_async_context(http.stream("GET", url, headers=token)) for _ in range(times)]
            return [response.status_code for response in opened].count(200)

        assert [await watch("noisy", 3) for _ in range(4)] == [2, 2, 1, 0]
        assert await watch("quiet", 1) == 1
