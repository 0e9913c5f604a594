"""How many more bytes JetStream will store."""

from turnstream.bus.api import Account, Refused
from turnstream.bus.streams import Streams

_INSUFFICIENT_STORAGE = 10047
_SMALLEST, _LARGEST = 2**16, 2**60
_PRECISION = 1.01


class Capacity:
    def __init__(self, streams: Streams, namespace: str) -> None:
        self._streams, self._probe_name = streams, f"{namespace.upper()}_PROBE"
        self._server_size: int | None = None
        self._probed_in: int | None = None

    async def used_and_size(self) -> tuple[int, int | None]:
        """In bytes. The size is None if neither the account nor the server tells it."""
        try:
            account = await self._streams.api.ask("INFO", Account)
        except Refused:
            return 0, None
        tier = max((*account.tiers.values(), account), key=lambda tier: (tier.limits.max_storage > 0, tier.storage))
        if tier.limits.max_storage > 0:
            return tier.storage, tier.limits.max_storage
        if self._probed_in != (epoch := self._streams.bus.continuity.epoch):  # A restarted server may have another.
            self._server_size, self._probed_in = await self._find_server_size(), epoch
        return tier.storage, self._server_size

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
        try:
            await self._streams.api.ask(f"STREAM.CREATE.{self._probe_name}", object, config)
        except Refused as refusal:
            return refusal.error.err_code != _INSUFFICIENT_STORAGE
        return True
