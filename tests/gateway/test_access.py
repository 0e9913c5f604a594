import asyncio
import logging
import time

import jwt
import pytest

from tests.cli.support import Cli
from tests.gateway.support import SECRET, bearer, gateway_replica, post, refusal, watching
from turnstream.gateway import gateway
from turnstream.protocol.commands import SESSION_COMMANDS
from turnstream.protocol.errors import ConfigError

UNAUTHENTICATED, FORBIDDEN = (401, "forbidden"), (403, "forbidden")
APP = "https://app.example.com"


@pytest.fixture(autouse=True)
def _settings(monkeypatch):
    monkeypatch.setenv("TURNSTREAM_HTTP_TOKEN", f"{SECRET}\n")
    monkeypatch.setenv("TURNSTREAM_HTTP_HOSTS", "Agents.example.com, other.example.com:8443")
    monkeypatch.setenv("TURNSTREAM_HTTP_ORIGINS", f"{APP}:443/,http://localhost:3000")


def signed(session, key=SECRET, algorithm="HS256", **changes):
    claims = {"sub": session, "exp": time.time() + 60, "readOnly": False} | changes
    return jwt.encode({name: value for name, value in claims.items() if value is not None}, key, algorithm)


async def minted(http, session, **body):
    return (await post(http, f"/{session}/tokens", bearer(SECRET), **body))["token"]


def routes(session):
    of_session = [("POST", f"/v1/sessions/{session}/{name}") for name in [*SESSION_COMMANDS, "tokens"]]
    others = [("GET", "/v1/agents"), ("GET", "/v1/sessions"), ("POST", "/v1/sessions")]
    return [*others, ("GET", f"/v1/sessions/{session}/events"), *of_session]


async def refusals(http, session, headers):
    return {refusal(await http.request(method, url, headers=headers)) for method, url in routes(session)}


async def test_every_route_refuses_no_token_an_expired_one_another_sessions_and_a_foreign_origin(http, bus, session):
    assert await refusals(http, session, {}) == {UNAUTHENTICATED}
    assert await refusals(http, session, bearer(signed(session, exp=time.time() - 1))) == {UNAUTHENTICATED}
    assert await refusals(http, session, bearer(await minted(http, await bus.create()))) == {FORBIDDEN}
    assert await refusals(http, session, bearer(SECRET) | {"Origin": "https://foreign.example"}) == {FORBIDDEN}
    assert await refusals(http, session, bearer(SECRET) | {"Host": "foreign.example"}) == {FORBIDDEN}
    assert len(await bus.events(session)) == 1


async def test_a_token_that_is_not_as_documented_is_refused_and_never_logged(http, session, caplog):
    caplog.set_level(logging.DEBUG, "turnstream")
    url = f"/v1/sessions/{session}/get_state"
    assert (await http.post(url, params={"token": signed(session, iat=time.time() + 30)})).status_code == 200
    for token in [
        "é",
        SECRET[:-1],
        signed(session, key="another-secret-0123456789abcdefghijk"),
        signed(session, key=None, algorithm="none"),
        signed(session, exp=None),
        signed(session, readOnly=None, read_only=True),
        signed(session, readOnly="true"),
        signed(None),
    ]:
        response = await http.post(url, params={"token": token})
        assert refusal(response) == UNAUTHENTICATED
        assert response.headers["www-authenticate"] == "Bearer"
        assert token not in response.text + caplog.text


async def test_a_session_token_drives_its_session_and_reaches_nothing_beyond(http, session):
    token = await minted(http, session, allow=["prompt", "resume_pending", "delete"])

    for name, body in [
        ("delete", {"includeForks": True}),
        ("delete", {"ref": "uploaded"}),
        ("prompt", {"message": "Hi.", "agent": "default"}),
        ("resume_pending", {"guest": {"name": "guest", "token": "t"}}),
    ]:
        assert refusal(await http.post(f"/v1/sessions/{session}/{name}", json=body, headers=bearer(token))) == FORBIDDEN
    async with watching(http, session, token=token) as watcher:
        await post(http, f"/{session}/prompt", bearer(token), message="Hi.")
        assert (await watcher.sees("input_finished"))["text"] == "Done."
    await post(http, f"/{session}/delete", bearer(token), includeForks=False)


async def test_a_stream_ends_when_its_token_expires(http, session):
    reply = await post(http, f"/{session}/tokens", bearer(SECRET), ttlS=2)

    async with watching(http, session, token=reply["token"]) as watcher:
        await asyncio.wait_for(watcher.ended, 10)

    assert watcher.logged
    assert time.time() * 1000 >= reply["expiresAt"] - 50


async def test_minting_checks_the_session_and_the_lifetime(http, session):
    for target, body, status in [("missing", {}, 404), (session, {"ttlS": 0}, 400), (session, {"ttlS": 10**9}, 400)]:
        assert (
            await http.post(f"/v1/sessions/{target}/tokens", json=body, headers=bearer(SECRET))
        ).status_code == status


async def test_the_command_line_mints_a_token_with_no_server(http, session, tmp_path):
    with Cli(tmp_path) as cli:
        reply = (await asyncio.to_thread(cli, "token", session, "--ttl", "60", "--read-only", "--json")).json
        unset = await asyncio.to_thread(cli, "token", session, status=1, env={"TURNSTREAM_HTTP_TOKEN": ""})

    assert 0 < reply["expiresAt"] / 1000 - time.time() <= 60
    assert (await post(http, f"/{session}/get_state", bearer(reply["token"])))["sessionId"] == session
    assert refusal(await http.post(f"/v1/sessions/{session}/close", headers=bearer(reply["token"]))) == FORBIDDEN
    assert "TURNSTREAM_HTTP_TOKEN" in unset.err


async def test_with_no_settings_only_the_gateways_own_pages_may_call(bus, nats_url, namespace, monkeypatch):
    for name in ("TOKEN", "HOSTS", "ORIGINS"):
        monkeypatch.delenv(f"TURNSTREAM_HTTP_{name}")
    async with gateway_replica(nats_url, namespace) as http:
        port = http.base_url.port
        for headers, status in [
            ({}, 200),
            ({"Origin": f"http://127.0.0.1:{port}"}, 200),
            ({"Host": f"localhost:{port}", "Origin": f"http://localhost:{port}"}, 200),
            ({"Host": f"[::1]:{port}"}, 200),
            ({"Origin": "http://127.0.0.1:1"}, 403),
            ({"X-Forwarded-For": "::ffff:127.0.0.1, ::1", "Forwarded": 'for="[::1]:5173";proto=http'}, 200),
            ({"X-Forwarded-For": "127.0.0.1, 192.0.2.1"}, 403),
            ({"X-Real-IP": "192.0.2.1"}, 403),
            ({"Forwarded": "for=192.0.2.1"}, 403),
            ({"Origin": "null"}, 403),
            ({"Origin": APP}, 403),
            ({"Host": "localhost.foreign.example"}, 403),
            ({"Host": "foreign.example", "Origin": "http://foreign.example"}, 403),
        ]:
            assert (await http.get("/v1/agents", headers=headers)).status_code == status, headers


async def test_listed_hosts_are_served_and_listed_origins_get_cors(http):
    for host in ("agents.example.com", "other.example.com"):
        assert (await http.get("/v1/agents", headers=bearer(SECRET) | {"Host": host})).status_code == 200
    asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,content-type"}

    preflight = await http.options("/v1/sessions", headers={"Origin": APP, **asks})
    refused = await http.post("/v1/sessions", headers={"Origin": APP})
    foreign = await http.options("/v1/sessions", headers={"Origin": f"{APP}.foreign.example", **asks})

    assert (preflight.status_code, preflight.headers["access-control-allow-origin"]) == (200, APP)
    assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (401, APP)
    assert foreign.status_code == 403 and "access-control-allow-origin" not in foreign.headers


async def test_the_inspector_needs_no_token_and_may_load_nothing_from_elsewhere(http):
    for path in ("/", "/inspector/index.html"):
        page = await http.get(path)
        assert (page.status_code, page.headers["content-type"]) == (200, "text/html; charset=utf-8")
        assert page.headers["x-content-type-options"] == "nosniff"
        assert page.headers["cache-control"] == "no-cache"
        policy = page.headers["content-security-policy"]
        assert policy.startswith("default-src 'self'; img-src 'self' data:;") and "unsafe" not in policy
    assert refusal(await http.get("/inspector/%2e%2e/app.py")) == (404, "not_found")


@pytest.mark.parametrize(
    ("host", "variable", "value"),
    [
        ("0.0.0.0", "TURNSTREAM_HTTP_TOKEN", ""),
        ("::", "TURNSTREAM_HTTP_TOKEN", " "),
        ("agents.example.com", "TURNSTREAM_HTTP_TOKEN", ""),
        ("127.0.0.1", "TURNSTREAM_HTTP_TOKEN", "short"),
        ("127.0.0.1", "TURNSTREAM_HTTP_ORIGINS", "*"),
        ("127.0.0.1", "TURNSTREAM_HTTP_ORIGINS", "app.example.com"),
        ("127.0.0.1", "TURNSTREAM_HTTP_HOSTS", "https://agents.example.com"),
    ],
)
async def test_unsafe_or_mistaken_settings_are_refused_by_name(host, variable, value, monkeypatch):
    monkeypatch.setenv(variable, value)

    with pytest.raises(ConfigError, match=variable):
        async with gateway(None, "turnstream", host, 8080):  # It opens no socket itself.
            pass


async def test_a_shell_does_not_get_the_main_token(bus, session):
    reply = await bus.call(session, "bash", command="echo [$TURNSTREAM_HTTP_TOKEN] $TURNSTREAM_HTTP_ORIGINS", wait=True)

    assert reply["output"].startswith(f"[] {APP}")
