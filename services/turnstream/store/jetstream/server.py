"""Whether the server can hold a store at all."""

from turnstream.protocol.errors import ConfigError
from turnstream.store.jetstream.bus import Bus, NoAnswer, NoResponders

OLDEST_SERVER = (2, 9, 10)
OLDEST_CLUSTERED_SERVER = (2, 10, 27)
"""Older clusters let two racing compare-and-sets both win."""


def check_server_version(bus: Bus, replicas: int) -> None:
    server = bus.nc.connected_server_version
    found = (server.major, server.minor, server.patch)
    clustered = replicas > 1 or bus.clustered
    if found < (oldest := OLDEST_CLUSTERED_SERVER if clustered else OLDEST_SERVER):
        raise ConfigError(
            f"nats-server {'.'.join(map(str, found))} is too old{' for a cluster' if clustered else ''}. "
            f"Upgrade it to {'.'.join(map(str, oldest))} or later."
        )


async def check_jetstream(bus: Bus) -> None:
    try:
        await bus.request("$JS.API.INFO", b"")
    except NoResponders:
        if not bus.nc._server_info.get("jetstream"):
            raise ConfigError("The NATS server has no JetStream. Start it with `-js`.") from None
    except NoAnswer:
        pass  # A cluster may still be electing its leader, which the next calls wait for.
