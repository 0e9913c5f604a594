"""Keeps other web sites out: one that a browser has open could otherwise reach a gateway on loopback."""

import ipaddress
import os
import re
from collections.abc import Collection

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from turnstream.gateway.access.tokens import SECRET_REMEDY
from turnstream.gateway.responses import refusal
from turnstream.protocol.errors import CommandError, ConfigError

_HOSTS_VARIABLE = "TURNSTREAM_HTTP_HOSTS"
_ORIGINS_VARIABLE = "TURNSTREAM_HTTP_ORIGINS"

_ADDRESS = r"(?P<name>[a-z0-9_.-]+|\[[0-9a-f:.]+\])(?::(?P<port>[0-9]{1,5}))?"
_HOST = re.compile(_ADDRESS)
_ORIGIN = re.compile(rf"(?P<scheme>[a-z][a-z0-9+.-]*)://{_ADDRESS}/?")
_DEFAULT_PORTS = {"http": "80", "https": "443"}

_SAFETY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; object-src 'none'; base-uri 'none'; "
        "form-action 'self'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",  # A page's address may hold a token.
}


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host.strip("[]"))
        return (getattr(address, "ipv4_mapped", None) or address).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def allowed_hosts(bound_host: str) -> set[str]:
    listed = [match["name"] for match in _listed(_HOSTS_VARIABLE, _HOST, "agents.example.com")]
    return {name.strip("[]") for name in ("localhost", "127.0.0.1", "::1", bound_host.lower(), *listed)}


def allowed_origins() -> set[str]:
    """As browsers spell them: with no path and no default port."""
    origins = set()
    for match in _listed(_ORIGINS_VARIABLE, _ORIGIN, "https://app.example.com"):
        scheme, name, port = match.group("scheme", "name", "port")
        usual = port in (None, _DEFAULT_PORTS.get(scheme))
        origins.add(f"{scheme}://{name}" if usual else f"{scheme}://{name}:{port}")
    return origins


def _listed(variable: str, pattern: re.Pattern[str], example: str) -> list[re.Match[str]]:
    matches = []
    for position, entry in enumerate(os.environ.get(variable, "").lower().replace(",", " ").split(), start=1):
        if not (match := pattern.fullmatch(entry)):
            raise ConfigError(
                f"Entry {position} of {variable} is not valid. "
                f"List entries such as {example}, with commas between and no wildcard."
            )
        matches.append(match)
    return matches


class OriginCheck:
    """Refuses a foreign `Host` or `Origin`, and puts the safety headers on every response."""

    def __init__(self, app: ASGIApp, hosts: Collection[str], origins: Collection[str], has_token: bool) -> None:
        self._app, self._hosts, self._origins, self._has_token = app, hosts, origins, has_token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_safely(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _SAFETY_HEADERS.items():
                    headers.setdefault(name, value)
                # Or a browser guesses how long the inspector's files last, and mixes two versions after an upgrade.
                headers.setdefault("Cache-Control", "no-cache")
            await send(message)

        objection = self._objection(Headers(scope=scope))
        app = refusal(CommandError("forbidden", objection)) if objection else self._app
        await app(scope, receive, send_safely)

    def _objection(self, headers: Headers) -> str | None:
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if not (match := _HOST.fullmatch(host)) or match["name"].strip("[]") not in self._hosts:
            return f"The host {host[:100]!r} is not allowed. Add its name to {_HOSTS_VARIABLE}."
        if origin not in (None, f"http://{host}", f"https://{host}", *self._origins):
            return f"The origin {str(origin)[:100]!r} is not allowed. Add it to {_ORIGINS_VARIABLE}."
        if not self._has_token and not all(map(is_loopback, _forwarded_for(headers))):
            return f"A proxy lets other machines reach this gateway, so it needs a token. {SECRET_REMEDY}"
        return None


def _forwarded_for(headers: Headers) -> list[str]:
    """The addresses, with no ports, that proxies say a request came from."""
    listed = ",".join([*headers.getlist("x-forwarded-for"), *headers.getlist("x-real-ip")]).replace(",", " ").split()
    listed += re.findall(r'for="?([^";, ]+)', ",".join(headers.getlist("forwarded")), re.IGNORECASE)
    return [match["name"] if (match := _HOST.fullmatch(address.lower())) else address for address in listed]
