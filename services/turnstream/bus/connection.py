"""Opening a NATS connection: it fails fast at first, and afterwards reconnects for ever."""

import asyncio
import logging
import os
import re
import ssl
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path

import nats.errors
from nats.aio.client import Client as Nats
from nats.aio.client import RawCredentials

from turnstream.bus.nats_py import RecoveringNats
from turnstream.protocol.errors import CommandError, ConfigError
from turnstream.secrecy import SECRETS, Secret, in_url

_FIRST_CONNECT_S = 8
_RECONNECT_WAIT_S = 0.2
_PING_INTERVAL_S = 3
_MISSED_PINGS = 3
_JETSTREAM_API_OPTION = "turnstream_jetstream_api"

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class NatsOptions:
    """How to use a NATS server. `credentials`, `ca`, `cert` and `key` are paths of files.

    `jetstream_domain` names the JetStream to use, where that is not the server's own, as on a leaf node.
    """

    credentials: str | Path | None = None
    token: str | None = field(default=None, repr=False)
    user: str | None = None
    password: str | None = field(default=None, repr=False)
    ca: str | Path | None = None
    cert: str | Path | None = None
    key: str | Path | None = None
    inbox_prefix: str | None = None
    jetstream_domain: str | None = None

    @classmethod
    def from_env(cls) -> "NatsOptions":
        """Read each field from TURNSTREAM_NATS_ and its name in capitals. That of `credentials` ends in CREDS."""

        def read(name: str) -> str | None:
            return os.environ.get(f"TURNSTREAM_NATS_{name}") or None

        return cls(
            credentials=read("CREDS"),
            token=read("TOKEN"),
            user=read("USER"),
            password=read("PASSWORD"),
            ca=read("CA"),
            cert=read("CERT"),
            key=read("KEY"),
            inbox_prefix=read("INBOX_PREFIX"),
            jetstream_domain=read("JETSTREAM_DOMAIN"),
        )


def jetstream_api(nc: Nats) -> str:
    """The prefix of JetStream's API subjects, for the domain that the connection was opened with."""
    prefix: str = nc.options.get(_JETSTREAM_API_OPTION, "$JS.API")
    return prefix


def domain_api(domain: str | None) -> str:
    if domain and not re.fullmatch(r"[^\s.*>]+", domain):
        raise ConfigError(f"{domain[:80]!r} cannot be a JetStream domain. Give its name, with no dot, space, * or >.")
    return f"$JS.{domain}.API" if domain else "$JS.API"


def redact(url: str) -> str:
    """A URL, or several with commas between, without credentials."""
    # A comma begins the next URL only before a scheme, since a password may hold a comma too.
    return ",".join(map(_redact_one, re.split(r",\s*(?=(?:nats|tls|wss?)://)", url)))


def _redact_one(url: str) -> str:
    # Everything up to the last @ goes, since a password may itself hold a slash or an @.
    head, at, hosts = url.rpartition("@")
    scheme, separator, _ = head.partition("://")
    return f"{scheme}://{hosts}" if at and separator and scheme.isalpha() else hosts


async def open_connection(
    url: str,
    *,
    name: str,
    options: NatsOptions | None = None,
    on_reconnect: Callable[[], Awaitable[None]] | None = None,
    on_closed: Callable[[], Awaitable[None]] | None = None,
) -> Nats:
    """Connect to one of the comma-separated servers. Without `options`, they come from the environment.

    A closed connection never opens again, so a service should exit from `on_closed`.
    """
    options = options or NatsOptions.from_env()
    SECRETS.add([Secret(options.token or ""), Secret(options.password or "")])
    SECRETS.add(secret for one in url.split(",") for secret in in_url(one if "://" in one else f"nats://{one}"))
    credentials, tls = _read_credentials(options), _tls_context(options)
    nc = RecoveringNats()
    # The domain goes with the connection, so that whatever is given the connection finds the same JetStream.
    nc.options[_JETSTREAM_API_OPTION] = domain_api(options.jetstream_domain)
    established = False
    first_errors: list[Exception] = []

    async def report(error: Exception) -> None:
        if not established:
            first_errors.append(error)
        else:
            # Each failed attempt to reconnect comes here, five times a second.
            quiet = isinstance(error, OSError | nats.errors.StaleConnectionError) or not nc.is_connected
            _log.log(logging.DEBUG if quiet else logging.WARNING, "NATS: %s", _describe(error))

    async def disconnected() -> None:
        if not nc.is_closed:
            _log.warning("Lost the connection to NATS at %s. Reconnecting.", redact(url))

    async def reconnected() -> None:
        _log.info("Reconnected to NATS.")
        if on_reconnect:
            await on_reconnect()

    async def closed() -> None:
        if established and on_closed:
            await on_closed()

    try:
        async with asyncio.timeout(_FIRST_CONNECT_S):
            await nc.connect(
                [server.strip() for server in url.split(",")],
                name=name,
                user_credentials=credentials,
                token=options.token,
                user=options.user,
                password=options.password,
                tls=tls,
                inbox_prefix=options.inbox_prefix or "_INBOX",
                max_reconnect_attempts=1,
                reconnect_time_wait=0,
                ping_interval=_PING_INTERVAL_S,
                max_outstanding_pings=_MISSED_PINGS,
                error_cb=report,
                disconnected_cb=disconnected,
                reconnected_cb=reconnected,
                closed_cb=closed,
            )
    except (OSError, ValueError, nats.errors.Error) as error:
        await nc.close()
        raise _refusal(url, first_errors or [error]) from None
    # nats-py has one setting for the first connection and for all later ones.
    nc.options.update(max_reconnect_attempts=-1, reconnect_time_wait=_RECONNECT_WAIT_S)
    established = True
    return nc


def _read_credentials(options: NatsOptions) -> RawCredentials | None:
    if not options.credentials:
        return None
    try:
        text = Path(options.credentials).read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise ConfigError(f"Cannot read the NATS credentials file: {error.strerror}. Check its path.") from None
    # nats-py loops for ever on a file without the first marker.
    if "BEGIN NATS USER JWT" not in text or "BEGIN USER NKEY SEED" not in text:
        raise ConfigError(f"{options.credentials} is not a NATS credentials file. Make one with `nsc generate creds`.")
    return RawCredentials(text)


def _tls_context(options: NatsOptions) -> ssl.SSLContext | None:
    if not (options.ca or options.cert):
        return None
    try:
        context = ssl.create_default_context(cafile=options.ca)
        if options.cert:
            context.load_cert_chain(options.cert, options.key)
    except OSError as error:
        files = ", ".join(str(path) for path in (options.ca, options.cert, options.key) if path)
        raise ConfigError(f"Cannot load the TLS files {files}: {error.strerror}. They must be PEM files.") from None
    return context


def _refusal(url: str, errors: list[Exception]) -> CommandError:
    if any("authorization violation" in str(error).lower() for error in errors):
        return CommandError(
            "forbidden",
            f"NATS at {redact(url)} refused the credentials. "
            "Set TURNSTREAM_NATS_CREDS, TURNSTREAM_NATS_TOKEN, or TURNSTREAM_NATS_USER and TURNSTREAM_NATS_PASSWORD.",
        )
    return CommandError(
        "unavailable",
        f"Cannot connect to NATS at {redact(url)}: {_describe(errors[-1])}. "
        "Check the URL, which TURNSTREAM_NATS can set, and that the server runs.",
    )


def _describe(error: Exception) -> str:
    if isinstance(error, ConnectionRefusedError):
        return "connection refused"
    return str(error).removeprefix("nats: ") or ("no answer" if isinstance(error, TimeoutError) else repr(error))
