"""Whether the server can hold a store at all."""

from turnstream.bus.api import Account, Api, Refused
from turnstream.bus.connection import domain_api, jetstream_api
from turnstream.bus.core import Bus, NoAnswer, NoResponders
from turnstream.bus.nats_py import server_info
from turnstream.protocol.errors import ConfigError

OLDEST_SERVER = (2, 10, 0)
"""Older servers cannot sync each write."""
OLDEST_CLUSTERED_SERVER = (2, 10, 27)
"""Older clusters let two racing compare-and-sets both win."""
_NOT_FOR_THIS_ACCOUNT = 10039


def check_server_version(bus: Bus, replicas: int) -> None:
    server = bus.nc.connected_server_version
    found = (server.major, server.minor, server.patch)
    clustered = replicas > 1 or bus.clustered
    if found < (oldest := OLDEST_CLUSTERED_SERVER if clustered else OLDEST_SERVER):
        raise ConfigError(
            f"nats-server {'.'.join(map(str, found))} is too old{' for a cluster' if clustered else ''}. "
            f"Upgrade it to {'.'.join(map(str, oldest))} or later."
        )


def may_cross_a_leaf_link(bus: Bus) -> bool:
    """Whether the JetStream in use may be another than that of the server we are connected to."""
    server = server_info(bus.nc)
    return not server.get("jetstream") or jetstream_api(bus.nc) not in (
        domain_api(None),
        domain_api(server.get("domain")),
    )


async def check_jetstream(bus: Bus, replicas: int) -> int | None:
    """Refuse an account that cannot hold a store. Returns how many more streams it may make, if that is limited."""
    prefix = jetstream_api(bus.nc)
    try:
        account = await Api.on_bus(bus).ask("INFO", Account)
    except NoResponders:
        server = server_info(bus.nc)
        if prefix not in (domain_api(None), domain_api(server.get("domain"))):
            raise ConfigError(
                f"No JetStream answers at {prefix}. Check --jetstream-domain, and that the leaf node is connected."
            ) from None
        if not server.get("jetstream"):
            raise ConfigError(
                "The NATS server has no JetStream. Start it with `-js`, or name another's with --jetstream-domain."
            ) from None
        return None
    except NoAnswer:
        return None  # A cluster may still be electing its leader, which the next calls wait for.
    except Refused as refusal:
        if refusal.error.err_code == _NOT_FOR_THIS_ACCOUNT:
            raise ConfigError(
                "This NATS account may not use JetStream. Enable it for the account, or use another."
            ) from None
        return None
    tier = account.tiers.get(f"R{replicas}", account)
    if tier.limits.max_bytes_required:
        raise ConfigError(
            "This NATS account has max_bytes_required, but a session's stream has no size that could be reserved. "
            "Turn max_bytes_required off, and bound the account with max_file instead."
        )
    return tier.limits.max_streams - tier.streams if tier.limits.max_streams > 0 else None
