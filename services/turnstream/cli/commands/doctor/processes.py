"""The processes that answer NATS service discovery, and what they say of themselves."""

import asyncio
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress

import msgspec

from turnstream.cli.commands.doctor.findings import Finding
from turnstream.client import Client
from turnstream.protocol.formats import FORMAT
from turnstream.runtime import AGENT_KEY_PREFIX, SERVICES

_DISCOVERY_S = 2.0
_QUIET_S = 1.0
"""Once each service has answered, its other replicas get this long after the latest answer."""
_MAX_NAMED = 20


class Replica(msgspec.Struct):
    """One service in one process."""

    name: str
    metadata: dict[str, str]

    @property
    def service(self) -> str:
        return self.name.removeprefix("turnstream-")

    @property
    def format(self) -> int:
        return int(self.metadata.get("format", 1))

    def __str__(self) -> str:
        return f"{self.service} on {self.metadata.get('host', 'an unknown host')}"


async def discover(client: Client) -> list[Replica]:
    found: list[Replica] = []
    ours, loop = {f"turnstream-{service}" for service in SERVICES}, asyncio.get_running_loop()
    replies = await client.nc.subscribe(inbox := client.nc.new_inbox())
    await client.nc.publish("$SRV.STATS", reply=inbox)
    deadline = loop.time() + _DISCOVERY_S
    with suppress(TimeoutError):
        async with asyncio.timeout_at(deadline) as timeout:
            while data := (await replies.next_msg(None)).data:  # It is empty if nobody listens.
                with suppress(msgspec.DecodeError):  # Any service in the account may answer.
                    replica = msgspec.json.decode(data, type=Replica)
                    if replica.name in ours and replica.metadata.get("namespace") == client.namespace:
                        found.append(replica)
                if not missing_services(found) and not timeout.expired():
                    timeout.reschedule(min(deadline, loop.time() + _QUIET_S))
    return found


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
