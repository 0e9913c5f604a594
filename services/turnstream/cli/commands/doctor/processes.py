"""The processes that answer NATS service discovery, and what they say of themselves."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from turnstream.bus import discovery
from turnstream.bus.discovery import Replica
from turnstream.cli.commands.doctor.findings import Finding
from turnstream.client import Client
from turnstream.protocol.formats import FORMAT
from turnstream.runtime import AGENT_KEY_PREFIX, SERVICES

_DISCOVERY_S = 2.0
_QUIET_S = 1.0
"""Once each service has answered, its other replicas get this long after the latest answer."""
_MAX_NAMED = 20


async def discover(client: Client) -> list[Replica]:
    return await discovery.discover(
        client.nc, client.namespace, _DISCOVERY_S, lambda found: None if missing_services(found) else _QUIET_S
    )


def missing_services(replicas: Iterable[Replica]) -> list[str]:
    answering = {replica.service for replica in replicas}
    return [service for service in SERVICES if service not in answering]


def check_formats(replicas: Collection[Replica]) -> Finding:
    if old := [replica for replica in replicas if replica.format < FORMAT]:
        detail = f"These do not understand format {FORMAT}, and refuse a session that uses it: {_named(old)}."
        return Finding("format", "warning", detail, "Upgrade or stop them before you use new features.")
    if missing := missing_services(replicas):
        detail = f"The format that these understand is not known, as they do not answer: {', '.join(missing)}."
        return Finding("format", "unknown", detail, "Start them, and run this again before you use new features.")
    detail = f"Every process that answers understands format {FORMAT}, so new features are safe to turn on."
    return Finding("format", "ok", detail)


def definitions(replicas: Iterable[Replica], agent: str) -> dict[str, str]:
    """Each digest of the agent's definition that a worker has, with the workers that have it."""
    workers = defaultdict(list)
    for replica in replicas:
        if digest := replica.metadata.get(AGENT_KEY_PREFIX + agent):
            workers[digest].append(replica)
    return {digest: _named(workers[digest]) for digest in sorted(workers)}


def _named(replicas: Collection[Replica]) -> str:
    more = f" and {len(replicas) - _MAX_NAMED:,} more" if len(replicas) > _MAX_NAMED else ""
    return ", ".join(sorted(map(str, replicas))[:_MAX_NAMED]) + more
