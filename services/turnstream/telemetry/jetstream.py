"""What JetStream says of itself. Each question is asked once: a scrape or a check cannot wait for retries."""

import asyncio
from datetime import datetime
from typing import TypeVar

from msgspec import Struct
from nats.aio.client import Client as Connection

from turnstream.bus.api import Account as Account
from turnstream.bus.api import Api, Refused
from turnstream.bus.core import NoAnswer
from turnstream.protocol.wire import JsonObject

TIMEOUT_S = 2


class Unanswered(Exception):
    """JetStream is away, refused, or may not be asked by this user."""


class Peer(Struct):
    name: str
    current: bool = False


class Placement(Struct):
    replicas: list[Peer] = []


class StreamConfig(Struct):
    name: str
    num_replicas: int


class StreamState(Struct):
    messages: int
    first_ts: datetime
    subjects: dict[str, int] = {}


class Stream(Struct):
    config: StreamConfig
    state: StreamState
    cluster: Placement | None = None


class Consumer(Struct):
    name: str
    num_pending: int
    num_ack_pending: int
    num_waiting: int


class _Names(Struct):
    total: int
    streams: list[str] | None = None
    consumers: list[str] | None = None


T = TypeVar("T")


class JetStream:
    def __init__(self, nc: Connection) -> None:
        self._api = Api.on_connection(nc)

    async def account(self) -> Account:
        return await self._ask("INFO", Account)

    async def stream(self, name: str) -> Stream:
        return await self._ask(f"STREAM.INFO.{name}", Stream)

    async def subjects(self, stream: str, pattern: str) -> list[str]:
        """The first page of the stream's subjects that match."""
        return list((await self._ask(f"STREAM.INFO.{stream}", Stream, {"subjects_filter": pattern})).state.subjects)

    async def stream_names(self, subject: str) -> tuple[list[str], int]:
        """The first 1,024 streams that hold this subject, and how many there are."""
        names = await self._ask("STREAM.NAMES", _Names, {"subject": subject})
        return names.streams or [], names.total

    async def consumers(self, stream: str) -> list[Consumer]:
        # CONSUMER.LIST would wait for every server of a cluster, even one that is down.
        names = (await self._ask(f"CONSUMER.NAMES.{stream}", _Names)).consumers or []
        return await asyncio.gather(*(self._ask(f"CONSUMER.INFO.{stream}.{name}", Consumer) for name in names))

    async def _ask(self, call: str, kind: type[T], body: JsonObject | None = None) -> T:
        try:
            return await self._api.ask(call, kind, body, TIMEOUT_S)
        except (NoAnswer, Refused) as error:
            raise Unanswered(str(error)) from None
