"""Another connection to the same servers as the same user, for a thread that cannot share the first."""

import logging

from nats.aio.client import Client as Connection

logger = logging.getLogger(__name__)

_SHARED_OPTIONS = (
    *("user", "password", "token", "tls", "tls_hostname", "tls_handshake_first", "ws_connection_headers"),
    *("connect_timeout", "ping_interval", "max_outstanding_pings"),
)


async def connect_like(first: Connection, second: Connection, purpose: str) -> None:
    """Connect `second`. It tries for as long as it takes, and reconnects for ever."""
    has_warned = False

    async def report(error: Exception) -> None:
        nonlocal has_warned
        # An outage is reported by the first connection. What is new is a server that takes only that one.
        if not has_warned and not isinstance(error, OSError) and first.is_connected and not second.stats["reconnects"]:
            has_warned = True
            logger.warning("NATS: the connection for the %s failed, and will be tried again: %s", purpose, error)

    await second.connect(
        [server.uri.geturl() for server in first._server_pool if not server.discovered],
        name=f"{first.options['name'] or 'turnstream'} {purpose}",
        user_credentials=first._user_credentials,
        nkeys_seed=first._nkeys_seed,
        nkeys_seed_str=first._nkeys_seed_str,
        signature_cb=first._signature_cb,
        user_jwt_cb=first._user_jwt_cb,
        max_reconnect_attempts=-1,
        reconnect_time_wait=1,
        error_cb=report,
        **{name: first.options[name] for name in _SHARED_OPTIONS if name in first.options},
    )
