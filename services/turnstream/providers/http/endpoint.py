"""Where a model is served: its address, the route to it, and the connections kept open to it."""

import base64
import ipaddress
import ssl
import urllib.request
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar

import httpx

from turnstream.providers.errors import ModelError

_TIMEOUTS = httpx.Timeout(None, connect=15).as_dict()  # The caller keeps the deadline on progress.
_HEADERS = {
    "accept": "text/event-stream",
    "accept-encoding": "identity",
    "content-type": "application/json",
    "user-agent": "turnstream",
}


class Endpoint:
    """It uses a transport and not an httpx client, which would keep cookies across sessions and log each URL."""

    def __init__(self, base_url: str, path: str, tls: ssl.SSLContext) -> None:
        base = httpx.URL(base_url)
        self._url = base.copy_with(path=base.path.rstrip("/") + path, userinfo=b"")
        self.name = str(self._url.copy_with(query=None, fragment=None))
        self._tls = tls
        self._proxy = _proxy_for(base)
        self._transport: httpx.AsyncBaseTransport | None = None
        self._headers = dict(_HEADERS)
        if base.userinfo:
            token = base64.b64encode(f"{base.username}:{base.password}".encode()).decode()
            self._headers["authorization"] = f"Basic {token}"

    @asynccontextmanager
    async def post(self, headers: dict[str, str], body: bytes) -> AsyncIterator[httpx.Response]:
        request = httpx.Request(
            "POST", self._url, headers=self._headers | headers, content=body, extensions={"timeout": _TIMEOUTS}
        )
        self._transport = self._transport or self._new_transport()
        response = await self._transport.handle_async_request(request)
        try:
            yield response
        finally:
            await response.aclose()

    async def close(self) -> None:
        if self._transport:
            await self._transport.aclose()

    def _new_transport(self) -> httpx.AsyncBaseTransport:
        from turnstream.providers.http.transport import (
            AiohttpTransport,  # It is slow to import, and few commands need it.
        )

        try:
            if not self._proxy or self._proxy.startswith(("http://", "https://")):
                return AiohttpTransport(self._tls, self._proxy)
            # aiohttp does not speak SOCKS.
            return httpx.AsyncHTTPTransport(verify=self._tls, proxy=self._proxy, limits=httpx.Limits())
        except (ValueError, ImportError, httpx.InvalidURL):
            raise ModelError(
                "final",
                "The proxy in HTTPS_PROXY, HTTP_PROXY or ALL_PROXY cannot be used. "
                "Give an http:// URL, or install httpx[socks] for a socks5:// one.",
            ) from None


class Endpoints:
    """One `Endpoint` for each address, so that the models of one server share its connections."""

    def __init__(self) -> None:
        self._tls: ssl.SSLContext | None = None
        self._endpoints: dict[tuple[str, str], Endpoint] = {}

    def at(self, base_url: str, path: str) -> Endpoint:
        if (base_url, path) not in self._endpoints:
            self._tls = self._tls or httpx.create_ssl_context()
            self._endpoints[base_url, path] = Endpoint(base_url, path, self._tls)
        return self._endpoints[base_url, path]

    async def close(self) -> None:
        while self._endpoints:
            await self._endpoints.popitem()[1].close()


SERVICE_ENDPOINTS: ContextVar[Endpoints] = ContextVar("service_endpoints")
"""During a service's model call: its connections, which it closes when it stops, also for a user's `HttpProvider`."""


def _proxy_for(url: httpx.URL) -> str | None:
    proxies = urllib.request.getproxies()
    exempt = proxies.get("no", "").replace(",", " ").split()
    if _is_loopback(url.host) or any(_covers(entry, url) for entry in exempt):
        return None
    if urllib.request.proxy_bypass(url.netloc.decode()):  # macOS and Windows have settings of their own.
        return None
    proxy = proxies.get(url.scheme) or proxies.get("all")
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


def _covers(entry: str, url: httpx.URL) -> bool:
    """Whether an entry of NO_PROXY names this host: as an address, a range, or a domain with or without a port."""
    with suppress(ValueError):
        return ipaddress.ip_address(url.host) in ipaddress.ip_network(entry.strip("[]"), strict=False)
    domain, host = entry.lower().lstrip("*.").rstrip("."), url.host.rstrip(".")
    port = url.port or (443 if url.scheme == "https" else 80)
    return entry == "*" or any(f".{name}".endswith(f".{domain}") for name in (host, f"{host}:{port}"))


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
