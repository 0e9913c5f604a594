"""How many more bytes JetStream will store."""

from turnstream.bus.api import Account, Refused
from turnstream.bus.core import NoAnswer
from turnstream.bus.streams import Streams

_INSUFFICIENT_STORAGE, _NO_LEADER = 10047, 10008
_SMALLEST, _LARGEST = 2**16, 2**60
_PRECISION = 1.01


class Capacity:
    def __init__(self, streams: Streams, namespace: str) -> None:
        self._streams, self._probe_name = streams, f"{namespace.upper()}_PROBE"
        self._expendable = f"{namespace.upper()}_TRANSFERS"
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
        # An account counts every replica, and each server holds one. A store may also be spread over more servers.
        used = tier.storage // self._streams.replicas
        is_spread = self._streams.bus.clustered and used > (self._server_size or 0)
        return used, None if is_spread else self._server_size

    async def _find_server_size(self) -> int | None:
        """A server tells its max_file_store only to its operator, but it tells anyone whether a stream would fit."""
        if await self._would_fit(_LARGEST):
            return None
        fits, too_large = _SMALLEST, _LARGEST
        while too_large > fits * _PRECISION:
            middle = int((fits * too_large) ** 0.5)
            fits, too_large = (middle, too_large) if await self._would_fit(middle) else (fits, middle)
        return fits

    async def _would_fit(self, size_bytes: int) -> bool:
        """The request is one that the server refuses in any case, but only after it has checked the size."""
        if self._streams.bus.clustered:  # No stream can be moved and scaled at once.
            call, config = f"STREAM.UPDATE.{self._expendable}", await self._streams.config(self._expendable)
            config |= {"placement": {"tags": [self._probe_name]}, "num_replicas": config["num_replicas"] % 3 + 1}
        else:  # No stream can have so short a `max_age`.
            call, config = (
                f"STREAM.CREATE.{self._probe_name}",
                {"name": self._probe_name, "storage": "file", "max_age": 1},
            )
        try:
            await self._streams.api.ask(call, object, config | {"max_bytes": size_bytes})
        except Refused as refusal:
            if refusal.error.err_code == _NO_LEADER:
                raise NoAnswer(refusal.error.description) from None
            return refusal.error.err_code != _INSUFFICIENT_STORAGE
        return True
