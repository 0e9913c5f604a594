"""The processes that answer NATS service discovery, and what they say of themselves."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import msgspec
from nats.aio.client import Client as Nats

_PREFIX = "turnstream-"


class Replica(msgspec.Struct):
    """One service in one process."""

    name: str
    metadata: dict[str, str]

    @property
    def service(self) -> str:
        return self.name.removeprefix(_PREFIX)

    @property
    def format(self) -> int:
        return int(self.metadata.get("format", 1))

    def __str__(self) -> str:
        return f"{self.service} on {self.metadata.get('host', 'an unknown host')}"


async def discover(
    nc: Nats, namespace: str, wait_s: float, quiet_s: Callable[[list[Replica]], float | None] = lambda _: None
) -> list[Replica]:
    """The processes that answer within `wait_s`. `quiet_s` may cut that short: it says how long to await another."""
    found, loop = list[Replica](), asyncio.get_running_loop()
    replies = await nc.subscribe(inbox := nc.new_inbox())
    await nc.publish("$SRV.STATS", reply=inbox)
    deadline = loop.time() + wait_s
    with suppress(TimeoutError):
        async with asyncio.timeout_at(deadline) as timeout:
            while data := (await replies.next_msg(None)).data:  # It is empty if nobody listens.
                with suppress(msgspec.DecodeError):  # Any service in the account may answer.
                    replica = msgspec.json.decode(data, type=Replica)
                    if replica.name.startswith(_PREFIX) and replica.metadata.get("namespace") == namespace:
                        found.append(replica)
                if (more_s := quiet_s(found)) and not timeout.expired():
                    timeout.reschedule(min(deadline, loop.time() + more_s))
    await replies.unsubscribe()
    return found
