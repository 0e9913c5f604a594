"""How many more bytes JetStream will store."""

import msgspec
from msgspec import Struct, field

from turnstream.bus.streams import Streams
from turnstream.protocol.wire import encode

_INSUFFICIENT_STORAGE = 10047
_SMALLEST, _LARGEST = 2**16, 2**60
_PRECISION = 1.01


class _Limits(Struct):
    max_storage: int = -1


class _Tier(Struct):
    storage: int | None = None
    limits: _Limits = field(default_factory=_Limits)


class _Error(Struct):
    err_code: int = 0


class _Reply(_Tier):
    """An account has either one set of limits, or a tier of them for each number of replicas."""

    tiers: dict[str, _Tier] = {}
    error: _Error = field(default_factory=_Error)


class Capacity:
    def __init__(self, streams: Streams, namespace: str) -> None:
        self._streams, self._probe_name = streams, f"{namespace.upper()}_PROBE"
        self._server_size: int | None = None
        self._probed_in: int | None = None

    async def used_and_size(self) -> tuple[int, int | None]:
        """In bytes. The size is None if neither the account nor the server tells it."""
        account = await self._ask("INFO", b"")
        tiers = [tier for tier in (*account.tiers.values(), account) if tier.storage is not None]
        if not tiers:
            return 0, None
        tier = max(tiers, key=lambda tier: (tier.limits.max_storage > 0, tier.storage))
        if tier.limits.max_storage > 0:
            return tier.storage or 0, tier.limits.max_storage
        if self._probed_in != (epoch := self._streams.bus.continuity.epoch):  # A restarted server may have another.
            self._server_size, self._probed_in = await self._find_server_size(), epoch
        return tier.storage or 0, self._server_size

    async def _find_server_size(self) -> int | None:
        """A server tells its max_file_store only to its operator, but it tells anyone whether a stream would fit."""
        if self._streams.bus.clustered or await self._would_fit(_LARGEST):
            return None
        fits, too_large = _SMALLEST, _LARGEST
        while too_large > fits * _PRECISION:
            middle = int((fits * too_large) ** 0.5)
            fits, too_large = (middle, too_large) if await self._would_fit(middle) else (fits, middle)
        return fits

    async def _would_fit(self, size_bytes: int) -> bool:
        """No stream is made: a single server checks the size first, and then refuses so short a `max_age`."""
        config = {"name": self._probe_name, "storage": "file", "max_bytes": size_bytes, "max_age": 1}
        reply = await self._ask(f"STREAM.CREATE.{self._probe_name}", encode(config))
        return reply.error.err_code != _INSUFFICIENT_STORAGE

    async def _ask(self, call: str, body: bytes) -> _Reply:
        answer = await self._streams.bus.request(f"{self._streams.api_prefix}.{call}", body)
        return msgspec.json.decode(answer, type=_Reply)
