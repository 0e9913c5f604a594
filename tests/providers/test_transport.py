"""Proxies, and what the transport makes of a connection that fails."""

import asyncio
import ssl
from contextlib import asynccontextmanager
from types import SimpleNamespace

import aiohttp
import httpx
import pytest

from tests.providers.helpers import CHAT
from turnstream.providers.http.endpoint import _proxy_for
from turnstream.providers.http.transport import _as_httpx_errors


@asynccontextmanager
async def proxy_that_answers(status):
    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 %d No\r\ncontent-length: 0\r\n\r\n" % status)
        await reader.read()
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        yield f"http://me:hush@127.0.0.1:{server.sockets[0].getsockname()[1]}"


@pytest.mark.parametrize(
    ("scheme", "status", "kind"),
    [("https", 407, "final"), ("http", 407, "final"), ("https", 403, "final"), ("https", 502, "transient")],
)
async def test_a_proxys_refusal_is_final_and_its_outage_is_not(caller, server, monkeypatch, scheme, status, kind):
    monkeypatch.setattr("turnstream.providers.http.endpoint._is_loopback", lambda host: False)
    async with proxy_that_answers(status) as proxy:
        monkeypatch.setenv(f"{scheme}_proxy", proxy)
        monkeypatch.setenv("no_proxy", "")
        error = await caller.fail(CHAT, base_url=server.url.replace("http", scheme))

    assert (error.kind, "HTTPS_PROXY" in str(error), "hush" in str(error)) == (kind, kind == "final", False)


@pytest.mark.parametrize(
    ("no_proxy", "exempt", "other"),
    [
        ("10.0.0.0/8", "10.1.2.3:8000", "110.1.2.3"),
        ("fd00::/8", "[fd00::1]", "[fe00::1]"),
        ("[fd00::1]", "[fd00:0::1]:8000", "[fd00::2]"),
        ("a.test, *.svc", "vllm.models.svc:8000", "notsvc"),
        ("a.test .SVC", "vllm.svc.", "svc.test"),
        ("vllm.test:443", "vllm.test", "vllm.test:8443"),
    ],
)
def test_no_proxy_takes_ranges_and_domains(monkeypatch, no_proxy, exempt, other):
    monkeypatch.setenv("https_proxy", "http://proxy.test")
    monkeypatch.setenv("no_proxy", no_proxy)

    assert [_proxy_for(httpx.URL(f"https://{host}")) for host in (exempt, other)] == [None, "http://proxy.test"]


def test_a_bad_certificate_is_reported_as_older_aiohttp_raises_it():
    cause = ssl.SSLCertVerificationError("CERTIFICATE_VERIFY_FAILED")
    error = aiohttp.ClientConnectorCertificateError(SimpleNamespace(host="h", port=1, is_ssl=True), cause)
    vars(error).pop("_os_error", None)

    with pytest.raises(httpx.ConnectError, match="CERTIFICATE_VERIFY_FAILED"), _as_httpx_errors():
        raise error
