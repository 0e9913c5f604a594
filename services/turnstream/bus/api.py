"""One call to JetStream's API. Whether to ask again is for the caller to say."""

from collections.abc import Awaitable, Callable
from typing import Self, TypeVar

import msgspec
import nats.errors
from msgspec import Struct, field
from nats.aio.client import Client as Connection

from turnstream.bus.connection import jetstream_api
from turnstream.bus.core import REQUEST_TIMEOUT_S, Bus, NoAnswer
from turnstream.protocol.wire import JsonObject, encode

NO_STREAM, NO_CONSUMER = 10059, 10014

T = TypeVar("T")


class ApiError(Struct):
    code: int = 0
    """As in HTTP."""
    err_code: int = 0
    description: str = ""


class Refused(Exception):
    def __init__(self, error: ApiError) -> None:
        super().__init__(error.description)
        self.error = error


class Limits(Struct):
    """A negative one is not set."""

    max_storage: int = -1
    max_streams: int = -1
    max_bytes_required: bool = False


class Tier(Struct):
    storage: int = 0
    streams: int = 0
    limits: Limits = field(default_factory=Limits)


class Account(Tier):
    """An account has either one set of limits, or a tier of them for each number of replicas."""

    tiers: dict[str, Tier] = {}


class _Outcome(Struct):
    error: ApiError | None = None


_decode_outcome = msgspec.json.Decoder(_Outcome).decode


class Api:
    def __init__(self, prefix: str, request: Callable[[str, bytes, float], Awaitable[bytes]]) -> None:
        self.prefix, self._request = prefix, request

    @classmethod
    def on_bus(cls, bus: Bus) -> Self:
        """For the store, whose calls must keep their order among its writes."""
        return cls(jetstream_api(bus.nc), lambda subject, data, timeout_s: bus.request(subject, data, None, timeout_s))

    @classmethod
    def on_connection(cls, nc: Connection, prefix: str | None = None) -> Self:
        """For a program that has no store, and so runs none of a `Bus`'s tasks."""

        async def request(subject: str, data: bytes, timeout_s: float) -> bytes:
            if not nc.is_connected:  # nats-py would keep the request, and send it after the outage.
                raise NoAnswer("the connection to NATS is lost")
            try:
                return (await nc.request(subject, data, timeout_s)).data
            except (nats.errors.Error, TimeoutError) as error:
                raise NoAnswer(str(error).removeprefix("nats: ")) from None

        return cls(prefix or jetstream_api(nc), request)

    async def ask(
        self, call: str, kind: type[T], body: JsonObject | None = None, timeout_s: float = REQUEST_TIMEOUT_S
    ) -> T:
        """The reply, as a `kind`. Raises `NoAnswer` or `Refused`."""
        answer = await self._request(f"{self.prefix}.{call}", encode(body) if body else b"", timeout_s)
        if error := _decode_outcome(answer).error:
            raise Refused(error)
        return msgspec.json.decode(answer, type=kind)
